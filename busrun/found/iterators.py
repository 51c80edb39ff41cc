"""Python's own iterators, generators and files: reading where they stand, and putting them there."""

import gc
import inspect
import io
import itertools
import operator
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from busrun.found import interpreter
from busrun.found.kinds import SEQUENCE_ITERATORS, TABLE_ITERATORS, WRAPPERS, Kind, Sorter
from busrun.found.values import is_same

SEQUENCE, TABLE = "sequence", "table"
_MOST_ADVANCES = 1_000_000


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def read(iterator: Any) -> tuple[list[Any], list[Any]]:
    """What it is made from. Then its form, its counters, and how many of those parts a zip has in flight."""
    kind = type(iterator)
    if kind in SEQUENCE_ITERATORS or kind in TABLE_ITERATORS:
        try:
            maker, parts, *place = iterator.__reduce__()
        except RuntimeError:
            # Its dict has changed size, and it will give nothing more.
            maker, parts, place = iter, [[]], []
        if kind in TABLE_ITERATORS:
            return list(parts), [TABLE, [len(parts[0])], 0]
        return list(parts), [SEQUENCE, [int(maker is reversed), *place], 0]
    counters, in_flight = interpreter.counters_of(iterator), []
    if kind.__module__ == "itertools":
        parts = interpreter.parts_in_c(iterator)
        # A count with a step, or of floats, has its number as an object.
        counters = [] if kind is itertools.count and len(parts) > 1 else counters
    else:
        parts = list(iterator.__reduce__()[1])[: {enumerate: 1, interpreter.RangeIterator: 0}.get(kind)]
    if kind is zip and (count := next((place for place, each in enumerate(parts) if _is_running(each)), 0)):
        items = interpreter.items_in_flight(iterator, count)
        in_flight = [items[place] for place in range(count)]
    return [*parts, *in_flight], [kind.__name__, counters, len(in_flight)]


def _is_running(iterator: Any) -> bool:
    if type(iterator) is types.GeneratorType:
        return iterator.gi_running
    if type(iterator) in (enumerate, zip, map, filter):
        return any(map(_is_running, iterator.__reduce__()[1]))
    return type(iterator) in WRAPPERS.values() and any(map(_is_running, interpreter.parts_in_c(iterator)))


def reuse_or_make(present: Any, parts: list[Any], detail: Sequence[Any]) -> Any:
    """`present` if it can be put in that place. `put_in_place` has to follow, once its parts are filled."""
    form, counters, in_flight = detail
    parts = parts[: len(parts) - in_flight]
    if (
        present is not None
        and form == SEQUENCE
        and counters[1:]
        and not counters[0]
        and interpreter.set_sequence(present, parts[0])
    ):
        return present
    if present is not None:
        own, (own_form, own_counters, own_in_flight) = read(present)
        own = own[: len(own) - own_in_flight]
        if (form, len(counters), len(parts)) == (own_form, len(own_counters), len(own)):
            if form == "zip":
                for place, part in enumerate(parts):
                    interpreter.replace_item(interpreter.sources_of(present), place, part)
                return present
            if counters == own_counters if form == TABLE else all(map(_is_same_part, parts, own)):
                return present
    match form:
        case "sequence" | "table":
            return (reversed if form == SEQUENCE and counters[0] else iter)(parts[0])
        case "range_iterator":
            return iter(range(0))
        case "count":
            return itertools.count(*parts) if len(parts) > 1 else itertools.count()
        case "islice":
            return itertools.islice(parts[0] if parts else (), 0)
        case "cycle":
            return itertools.cycle(parts[0] if len(parts) > 1 else ())
        case "chain":
            return itertools.chain.from_iterable(itertools.chain(parts[1:], *parts[:1]))
    return WRAPPERS[form](*parts)


def _is_same_part(one: Any, other: Any) -> bool:
    return one is other or (type(one) in (int, float, str) and is_same(one, other))


def put_in_place(iterator: Any, parts: list[Any], detail: Sequence[Any]) -> None:
    form, counters, in_flight = detail
    if form == SEQUENCE:
        if counters[1:]:
            iterator.__setstate__(counters[1])
    elif form == "zip":
        if in_flight and _is_running(iterator):
            items = interpreter.items_in_flight(iterator, in_flight)
            for place, item in enumerate(parts[-in_flight:]):
                interpreter.replace_item(items, place, item)
    elif form != TABLE and counters:
        if form == "cycle":
            interpreter.parts_in_c(iterator)[-1][:] = parts[-1]
        interpreter.set_counters(iterator, counters)


def parameters_of(code: types.CodeType) -> tuple[str, ...]:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def on_stack_of(generator: Any, variables: Mapping[str, Any]) -> list[Any]:
    """The iterators of the loops that it has stopped in, but for those that are variables too."""
    named = set(map(id, variables.values()))
    return [each for each in gc.get_referents(generator) if is_iterator(each) and id(each) not in named]


def is_plain_python(iterator: Any, sorter: Sorter) -> bool:
    """Whether all of its place can be seen: it is the script's own code, and reads from no file."""
    if type(iterator) is types.GeneratorType:
        if not sorter.is_own_file(iterator.gi_code.co_filename):
            return False
    elif type(iterator) not in (*WRAPPERS.values(), *SEQUENCE_ITERATORS):
        return sorter.is_own(type(iterator)) and not isinstance(iterator, io.IOBase)
    parts = [inner for each in gc.get_referents(iterator) for inner in (each if type(each) is tuple else [each])[:8]]
    return all(is_plain_python(each, sorter) for each in parts if is_iterator(each))


def start(code: types.CodeType, namespace: dict[str, Any], cells: Sequence[Any], variables: Mapping[str, Any]) -> Any:
    """A new generator, of which nothing has run."""
    names = parameters_of(code)
    positional = [variables.get(name) for name in names[: code.co_argcount]]
    keywords = {name: variables.get(name) for name in names[code.co_argcount :][: code.co_kwonlyargcount]}
    starred = list(names[code.co_argcount + code.co_kwonlyargcount :])
    positional += variables.get(starred.pop(0), ()) if code.co_flags & inspect.CO_VARARGS else ()
    keywords |= variables.get(starred[0], {}) if starred else {}
    return types.FunctionType(code, namespace, closure=tuple(cells))(*positional, **keywords)


def stop_of(code: types.CodeType, offset: int) -> int:
    """Which of its `yield`s a generator stands at, from 1. Unlike the offset, that outlives most edits."""
    return sum(each <= offset for each in interpreter.yields_in(code))


def advance(generator: Any, stop: int, tables: list[int]) -> bool:
    """Run it until it stands at that `yield`, with that many items left in each dict or set that it goes through."""
    for _ in range(_MOST_ADVANCES):
        if (frame := generator.gi_frame) is None:
            return False
        if stop_of(generator.gi_code, frame.f_lasti) == stop:
            stack = on_stack_of(generator, interpreter.read_variables(frame))
            if [operator.length_hint(each) for each in stack if type(each) in TABLE_ITERATORS] == tables:
                return True
        next(generator, None)
    return False


def place_in_file(file: Any) -> tuple[Kind, list[Any] | None]:
    """With the content, for one that is in memory."""
    try:
        if type(file) is io.BytesIO and not file.closed:
            return Kind.FILE, [file.tell(), file.getvalue()]
        if type(file) is io.StringIO and not file.closed:
            state: Any = file.__getstate__()
            content, newline, place, _ = state
            return Kind.FILE, [place, [content, newline]]
        if file is sys.stdin or file.closed or file.writable():
            return Kind.PROCESS, None
        return Kind.FILE, [file.tell(), None]
    except (OSError, ValueError):
        # A pipe, or a text file in the middle of a `for`.
        return Kind.OPAQUE, None
