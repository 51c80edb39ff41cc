"""The terms in which a command is declared. The commands themselves are in `arguments`."""

import functools
import operator
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from msgspec import Meta

from busrun.protocol.lifecycle import Role, State
from busrun.protocol.model import notes_on


class Spec(NamedTuple):
    name: str
    """On the wire, and of its method and its command line."""
    roles: tuple[Role, ...] = ("trainer", "evaluator")
    help: str | None = None
    """With this, `Bus` gets a method and `busrun` a command. Without, they are written by hand or there are none."""
    example: str = "trainer"
    """What follows `busrun NAME` in its help."""
    notice: str | None = None
    """What the command line says of each worker afterwards. It is formatted with the fields of rank 0's snapshot."""
    for_sites: bool = False
    """Only a federation gives it."""
    already_done: frozenset[State] = frozenset()
    """The endings in which it is true of a worker, and so succeeds without reaching that."""


class Option(NamedTuple):
    """Annotates a field that has a default. One that has none is a positional argument."""

    help: str | None = None
    metavar: str | None = None
    keyword_only: bool = False


def option_of(annotation: Any) -> Option:
    return next(iter(notes_on(annotation, Option)), Option())


def bare_type(annotation: Any) -> Any:
    """Without its constraints: `int | None` for `Count | None`."""
    if get_origin(annotation) is Annotated:
        return bare_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return functools.reduce(operator.or_, map(bare_type, get_args(annotation)))
    return annotation


def minimum_of(annotation: Any) -> int | None:
    """That of `Count | None` is on the alternative, and not on the field."""
    own = (int(rule.ge) for rule in notes_on(annotation, Meta) if rule.ge is not None)
    return next((each for each in (*own, *map(minimum_of, get_args(annotation))) if each is not None), None)
