"""The base of everything that is validated on its way in from a socket or a file."""

from pydantic import BaseModel, ConfigDict, ValidationError

_MOST_LISTED = 2000


class Model(BaseModel):
    # Unknown fields are ignored, so that a later release can add some. Validators are built on first use, which
    # keeps a short command from paying for the messages that it never sends.
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


def first_problem(error: ValidationError) -> str:
    if (count := error.error_count()) > _MOST_LISTED:
        # pydantic gives all or none, and a million take seconds and a gigabyte.
        return f"{count:,} of its values are wrong or missing"
    problem = error.errors(include_url=False)[0]
    place = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    text = "it must be a table" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
    return (f"{place}: {text}" if place else text)[:500]


def is_unicode(text: str) -> bool:
    """False for what Python makes of bytes that are not UTF-8, which cannot be sent."""
    return not any("\ud800" <= character <= "\udfff" for character in text)


def clip(text: str, most: int) -> str:
    """Text that is fit to send: valid Unicode, and cut in the middle, since both ends of a traceback matter."""
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= most else f"{text[: most // 2]}\n...\n{text[-most // 2 :]}"
