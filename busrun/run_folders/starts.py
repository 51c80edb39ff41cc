"""How each worker of a bus was started: a line of JSON for each start, with no secret."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from pydantic import ValidationError

from busrun.checkpoint.manifest import FORMAT
from busrun.protocol.model import Model
from busrun.protocol.names import is_secret
from busrun.transport.directory import BusDirectory

HIDDEN = "***"
_IN_A_URL = re.compile(
    r"(?<=://)[^/\s]*(?=@)|(?<=[?&])([^=&\s]*(sig|signature|token|key|secret|password)=)[^&\s]*", re.I
)
_OPTION = re.compile(r"--?[^\W\d][^=\s]*")
_ASSIGNMENT = re.compile(r"([+~@/\w.-]+)=(.*)", re.DOTALL)


class Commit(Model):
    hash: str
    branch: str | None = None
    has_changes: bool | None = None
    """To tracked files. None if git took too long to tell."""


class Start(Model):
    format: int = FORMAT
    time: float
    program: list[str]
    arguments: list[str]
    directory: str
    host: str
    ranks: int
    settings: dict[str, str]
    versions: dict[str, str]
    commit: Commit | None


def add_start(directory: BusDirectory, worker: str, start: Start) -> None:
    directory.make()
    directory.starts(worker).parent.mkdir(exist_ok=True)
    with directory.starts(worker).open("ab") as file:
        # A line of its own, also after one that a full disk has cut short.
        file.write(b"\n" * bool(file.tell()) + start.model_dump_json().encode())


def read_starts(directory: BusDirectory, worker: str) -> list[Start]:
    starts = []
    with contextlib.suppress(OSError):
        for line in directory.starts(worker).read_bytes().splitlines():
            with contextlib.suppress(ValidationError):
                starts.append(Start.model_validate_json(line))
    return starts


def names_a_secret(name: str) -> bool:
    return is_secret(re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name))


def without_passwords(text: str) -> str:
    return _IN_A_URL.sub(lambda found: (found[1] or "") + HIDDEN, text)


def without_secrets(arguments: Sequence[str]) -> list[str]:
    def hide(before: str, word: str) -> str:
        if (pair := _ASSIGNMENT.fullmatch(word)) and names_a_secret(pair[1]):
            return f"{pair[1]}={HIDDEN}"
        is_its_value = _OPTION.fullmatch(before) and names_a_secret(before) and not word.startswith("--")
        return HIDDEN if is_its_value else without_passwords(word)

    return list(map(hide, ["", *arguments], arguments))


def named_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """As far as that can be told without the script's parser. A flag has no value, and a positional one a number."""

    def pairs() -> Iterator[tuple[str, list[str]]]:
        values: list[str] | None = None
        for place, word in enumerate(arguments, 1):
            if pair := _ASSIGNMENT.fullmatch(word):
                yield pair[1], [pair[2]]
                values = None
            elif _OPTION.fullmatch(word):
                yield word, (values := [])
            elif values is None:
                yield f"#{place}", [word]
            else:
                values.append(word)

    named: dict[str, list[str]] = {}
    for name, values in list(pairs()):
        named.setdefault(name, []).extend(values)
    return {name: " ".join(values) for name, values in named.items()}
