"""Reading a model from what a person has typed: keywords, a command's arguments, or a config."""

from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from busrun.protocol.model import Invalid, Model, convert, notes_on, plain_copy, types_of
from busrun.protocol.names import unknown

Parsed = TypeVar("Parsed", bound=Model)


class Before(NamedTuple):
    """Annotates a type. It gets whatever was typed, and returns what that stands for or raises a ValueError."""

    read: Callable[[Any], object]


class UnknownKey(Invalid):
    def __init__(self, table: str, key: str, keys: list[str]) -> None:
        super().__init__(f"{table}{': ' * bool(table)}{unknown('key', key, keys)}")
        self.table, self.key, self.keys = table, key, keys


def parse_input(kind: type[Parsed], given: object, strict: bool = True) -> Parsed:
    """If it is not `strict`, "3" and 3.0 stand for 3. Raises Invalid."""
    parsed: Parsed = kind.parse(given) if type(given) is dict and not given else _read(kind, given, "", strict)
    return parsed


def keys_of(kind: type[Model]) -> list[str]:
    return [name for name in types_of(kind) if not name.startswith("_")]


def _read(annotation: Any, value: Any, place: str, strict: bool) -> Any:
    kind = annotation
    try:
        if isinstance(value, str) or getattr(value, "shape", None) == ():
            value = plain_copy(value)
        while (inner := _inside(kind, value)) is not kind:
            for before in notes_on(kind, Before):
                value = before.read(value)
            kind = inner
        if get_origin(kind) is Literal and not (isinstance(value, str) and value in get_args(kind)):
            raise ValueError(f"it must be {' or '.join(map(repr, get_args(kind)))}, not {value!r:.80}")
        if _is_model(kind) and not isinstance(value, Mapping | kind):
            raise ValueError("it must be a table")
    except ValueError as error:
        raise Invalid(f"{place}: {error}") from None
    return convert(_with_parts_read(kind, value, place, strict), annotation, place, strict)


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Model)


def _inside(kind: Any, value: object) -> Any:
    """The type within one layer of annotations or of `| None`."""
    if get_origin(kind) is Annotated:
        return get_args(kind)[0]
    if get_origin(kind) in (Union, UnionType) and value is not None and get_args(kind)[1:] == (NoneType,):
        return get_args(kind)[0]
    return kind


def _with_parts_read(kind: Any, value: Any, place: str, strict: bool) -> Any:
    def read(annotation: Any, part: object, key: object) -> Any:
        return _read(annotation, part, f"{place}.{key}".lstrip("."), strict)

    if get_origin(kind) is list and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [read(get_args(kind)[0], each, index) for index, each in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if get_origin(kind) is dict:
        of_keys, of_values = get_args(kind)
        return {read(of_keys, key, key): read(of_values, each, key) for key, each in value.items()}
    if not _is_model(kind):
        return value
    keys = keys_of(kind)
    # First, since a misspelt key also makes the right one missing.
    if kind.__struct_config__.forbid_unknown_fields and (strangers := [key for key in value if key not in keys]):
        raise UnknownKey(place, str(strangers[0]), keys)
    return {key: read(types_of(kind)[key], each, key) for key, each in value.items() if key in keys}
