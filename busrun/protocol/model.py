"""The base of everything that is validated on its way in from a socket or a file.

A model's types are checked by `parse` and `from_json`, and not when the program makes one. What people type goes
through `inputs`.
"""

import functools
import json
import re
import typing
from collections.abc import Callable, Container, Mapping
from typing import Annotated, Any, NamedTuple, Self, TypeAlias, TypeVar, dataclass_transform

import msgspec

Note = TypeVar("Note")

SCALARS = frozenset({type(None), bool, int, float, str})
_MOST_DEPTH = 200
_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
    "null": "nothing",
}
_PROBLEM = re.compile(r"(?:`(\w+)`: )?(.*?)(?: - at (?:`key` in )?`\$(.*)`)?", re.DOTALL)


class Invalid(ValueError):
    """It says where the first wrong value is, and what is wrong with it."""


class After(NamedTuple):
    """Annotates a field. Whenever a model is made, it gets any value but None and {}, and returns the one to keep."""

    check: Callable[[Any], object]


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(msgspec.field,))
class Model(msgspec.Struct, frozen=True):
    """Unknown fields are ignored, so that a later release can add some."""

    def __post_init__(self) -> None:
        for name, check in _checks_of(type(self)):
            if (value := getattr(self, name)) is None or (type(value) is dict and not value):
                continue
            try:
                msgspec.structs.force_setattr(self, name, check(value))
            except ValueError as error:
                raise Invalid(f"`{name}`: {error}") from None

    @classmethod
    def parse(cls, fields: object, strict: bool = False) -> Self:
        """Unless it is `strict`, 4.0 stands for 4. A framework may count in floats."""
        parsed: Self = convert(fields, cls, strict=strict)
        return parsed

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            raise Invalid("it is not JSON") from None
        return cls.parse(fields)

    def to_json(self, indent: int | None = None) -> str:
        """In ASCII, which an environment carries in any locale. Unlike msgspec's JSON, it keeps NaN and infinities."""
        return json.dumps(self.as_dict(), indent=indent, separators=None if indent else (",", ":"))

    def as_dict(self, without: Container[str] = ()) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self, builtin_types=(bytes,), enc_hook=as_builtin)
        return {name: value for name, value in fields.items() if name not in without} if without else fields

    def non_defaults(self, without: Container[str] = ()) -> dict[str, Any]:
        """As `as_dict`, less the fields that have their defaults."""
        defaults, fields = defaults_of(type(self)), self.as_dict(without)
        return {name: each for name, each in fields.items() if name not in defaults or each != defaults[name]}

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


def convert(value: object, kind: Any, place: str = "", strict: bool = True) -> Any:
    try:
        return msgspec.convert(value, kind, strict=strict, builtin_types=(bytes,))
    except (msgspec.ValidationError, ValueError) as error:
        raise _explained(error, place) from None


def _explained(error: Exception, place: str) -> Invalid:
    match = _PROBLEM.fullmatch(str(error))
    assert match
    field, text, path = match.groups("")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", text):
        field, text = missing[1], "it is missing"
    elif text.startswith("Expected `"):
        text = re.sub(r"`(.*?)`", _in_words, text).replace("Expected", "it must be").replace(", got", ", not")
        text = text.replace("whole number, not a number", "whole number, not a fraction")
    place = f"{place}{path}.{field}".strip(".")
    return Invalid((f"{place}: {text}" if place else text)[:500])


def _in_words(types: re.Match[str]) -> str:
    return " or ".join(_WORDS.get(each, each) for each in types[1].removesuffix(" | null").split(" | "))


@functools.cache
def types_of(kind: type[Model]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


@functools.cache
def defaults_of(kind: type[Model]) -> Mapping[str, Any]:
    optional = (field for field in msgspec.structs.fields(kind) if not field.required)
    return {each.name: each.default_factory() if callable(each.default_factory) else each.default for each in optional}


def notes_on(annotation: Any, kind: type[Note]) -> list[Note]:
    notes = typing.get_args(annotation)[1:] if typing.get_origin(annotation) is Annotated else ()
    return [each for each in notes if isinstance(each, kind)]


@functools.cache
def _checks_of(kind: type[Model]) -> list[tuple[str, Callable[[Any], object]]]:
    return [(name, after.check) for name, each in types_of(kind).items() for after in notes_on(each, After)]


def as_builtin(value: object) -> object:
    """For a subclass of a number or of text, such as a member of an enum, and for NumPy's numbers."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        return int(value)
    if getattr(value, "shape", None) == () and type(item := value.item()) in SCALARS:  # type: ignore[attr-defined]
        return item
    raise ValueError(f"a {type(value).__name__} is not a number, text, true, false, or a list or table of those")


def plain_copy(value: Any, depth: int = 0) -> Any:
    """Of what JSON can hold."""
    if type(value) in SCALARS:
        return value
    if depth > _MOST_DEPTH:
        raise ValueError("it is nested too deep")
    if isinstance(value, list | tuple):
        return list(value) if SCALARS.issuperset(map(type, value)) else [plain_copy(each, depth + 1) for each in value]
    if not isinstance(value, dict):
        return as_builtin(value)
    if SCALARS.issuperset(map(type, value.values())) and {str}.issuperset(map(type, value)):
        return dict(value)
    if not all(isinstance(key, str) for key in value):
        raise ValueError("a table's keys must be text")
    return {str.__str__(key): plain_copy(each, depth + 1) for key, each in value.items()}


JsonValue: TypeAlias = bool | int | float | str | list["JsonValue"] | dict[str, "JsonValue"] | None
Json = Annotated[Any, After(plain_copy)]
"""A field that holds a JsonValue."""
JsonTable = Annotated[dict[str, Any], After(plain_copy)]


def is_unicode(text: str) -> bool:
    """False for what Python makes of bytes that are not UTF-8, which cannot be sent."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def clip(text: str, most: int) -> str:
    """Text that is fit to send: valid Unicode, and cut in the middle, since both ends of a traceback matter."""
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= most else f"{text[: most // 2]}\n...\n{text[-most // 2 :]}"
