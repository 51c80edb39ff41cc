"""The script's running functions, from the loop out to the block that it runs in."""

import collections
import inspect
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from busrun.found.bytecode import flow_of, live_names, mentions
from busrun.found.exits import exits_of_loops_around, is_in_retry
from busrun.found.gathering import is_gathered_unseen, yielding_unseen
from busrun.found.interpreter import RangeIterator, asked_iterator, cells_of, operands_of, read_variables, set_operand
from busrun.found.iterators import is_iterator, parameters_of
from busrun.found.kinds import SEQUENCE_ITERATORS, TABLE_ITERATORS, WRAPPERS, Kind, Sorter, is_busruns
from busrun.found.node import ABSENT
from busrun.found.snapshot import Snapshot
from busrun.found.values import TEXTS

LOOPS = "for"
"""The scope of what stands around busrun's iterators in `for` lines, such as an `enumerate`."""
OPERANDS = "operands"
"""The scope of what statements around the loop have so far: a comprehension's list, or the sum in `+= train()`."""
_COUNTED = {*SEQUENCE_ITERATORS, *TABLE_ITERATORS, RangeIterator}
_CONTAINERS = (Kind.DICT, Kind.LIST, Kind.TUPLE)


class Frames:
    """Made as the block is entered. Functions further out cannot change, since they wait for it."""

    def __init__(self, sorter: Sorter, blockless_caller: str | None) -> None:
        """With no block, the module that has asked for the loop. The search then goes out to the script's top."""
        self._sorter = sorter
        self._noted: dict[str, object] = {}
        frames = [each for each in _stack() if not is_busruns(each.f_code.co_filename)]
        packages = (_package_of(each) for each in frames if _package_of(each) not in sys.stdlib_module_names)
        if caller := blockless_caller or next(packages, None):
            sorter.adopt(caller)
        # Not the frames themselves, which would keep their variables alive.
        self._outer = None if blockless_caller else {(id(each), each.f_code) for each in frames if self._is_own(each)}

    def now(self) -> dict[str, FrameType]:
        """Outermost first, under names that are the same in every process."""
        frames = []
        for frame in _stack():
            if not is_busruns(frame.f_code.co_filename):
                frames.append(frame)
                if _is_top(frame) if self._outer is None else (id(frame), frame.f_code) in self._outer:
                    break
        counts: collections.Counter[str] = collections.Counter()
        named = {}
        for frame in reversed(frames):
            name = f"function {frame.f_code.co_qualname}"
            named[name + "'" * counts[name]] = frame
            counts[name] += 1
        return named

    def add_to(self, snapshot: Snapshot, also: Mapping[str, Iterable[str]], are_waiting: bool) -> None:
        """The variables that each may yet read, and by scope those that are `also` wanted.

        Only frames that `are_waiting` have their iterators: one that is leaving a loop may have freed it.
        """
        frames = self.now()
        for name, frame in frames.items():
            if self._is_own(frame):
                variables, used = live_names(frame.f_code, frame.f_lasti)
                snapshot.codes[frame.f_code] = frame.f_globals
                if _is_top(frame) and "get_ipython" in frame.f_globals:
                    # A notebook compiles each statement by itself, and a later one may read anything.
                    used = mentions(frame.f_code).globals
                if frame.f_code.co_name != "<module>":
                    snapshot.add_scope(name, _values(frame, sorted({*variables, *also.get(name, ())})))
                elif frame.f_locals is not frame.f_globals:
                    snapshot.add_scope(name, _values(frame, sorted({*used, *also.get(name, ())})))
                scope = snapshot.add_globals(frame.f_globals, used)
                snapshot.add_globals(frame.f_globals, also.get(scope.key, ()))
        frames = frames if are_waiting else {}
        asked = {
            f"the `for` in {name.removeprefix('function ')}": asked_iterator(each) for name, each in frames.items()
        }
        snapshot.add_scope(LOOPS, {name: each for name, each in asked.items() if type(each) in WRAPPERS.values()})

    def note_operands(self) -> None:
        """As a loop begins. They stay as they are until it has ended, when some can no longer be read."""
        self._noted = {name: value for name, _, _, value in self._operands(are_waiting=True)}

    def forget_operands(self) -> None:
        self._noted = {}

    def operands(self, are_waiting: bool) -> dict[str, object]:
        return self._noted | {name: value for name, _, _, value in self._operands(are_waiting)}

    def set_operands(self, values: Mapping[str, Any]) -> None:
        for name, frame, depth, present in self._operands(are_waiting=True):
            value = values.get(name, present)
            # The interpreter joins texts, and adds to a container of its own making, without a look at their types.
            is_trusted = type(present) is str or self._sorter.kind_of(present) in _CONTAINERS
            if value is not present and (type(value) is type(present) or not is_trusted):
                set_operand(frame, depth, value)
                self._noted |= {name: value} if name in self._noted else {}

    def _operands(self, are_waiting: bool) -> Iterator[tuple[str, FrameType, int, object]]:
        """Those that are data, and not a function, a loop's iterator or a `with` line's object."""
        # What such a one has on its stack may be freed already: an exception closes a generator as it unwinds.
        unsafe = () if are_waiting else {each.f_back for each in _stack() if _may_be_finalizer(each.f_code)}
        for scope, frame in self.now().items():
            for depth, value in operands_of(frame).items() if self._is_own(frame) and frame not in unsafe else ():
                is_data = self._sorter.kind_of(value) in (Kind.VALUE, Kind.ARRAY, Kind.OBJECT, *_CONTAINERS)
                if is_data and not (callable(value) or is_iterator(value) or hasattr(type(value), "__exit__")):
                    yield f"operand {depth} of the statement in {scope.removeprefix('function ')}", frame, depth, value

    def iterators_around(self) -> list[Any]:
        """As a loop begins: those of the script's own loops around it, but for one that tries again after a failure."""
        # Most scripts have none, and their source is then not parsed before the first step.
        found = ((frame, each) for frame in self._own_frames() for each in _iterators_of(frame))
        return [each for frame, each in found if not is_in_retry(frame.f_code, frame.f_lineno)]

    def gathered_unseen(self) -> str | None:
        """The function around the loop whose earlier results are where they cannot be saved."""
        pairs = itertools.pairwise(self._own_frames())
        return next((frame.f_code.co_name for caller, frame in pairs if is_gathered_unseen(frame, caller)), None)

    def yielding_unseen(self) -> str | None:
        """Inside a loop: the generator whose items so far are where they cannot be saved."""
        return yielding_unseen(self._own_frames()[::-1])

    def may_decide_next(self) -> bool:
        """As a loop begins: whether a result may end one of the script's own around it, before the next begins."""
        for frame in reversed(self._own_frames()):
            exits = exits_of_loops_around(frame.f_code, frame.f_lineno)
            innermost = _iterators_of(frame)[-1:]
            if not any(exits[-1:]) and any(type(each) in _COUNTED and operator.length_hint(each) for each in innermost):
                return False
            if any(exits):
                return True
        return False

    def _own_frames(self) -> list[FrameType]:
        return [each for each in self.now().values() if self._is_own(each)]

    @property
    def is_in_block(self) -> bool:
        return self._outer is not None

    def variables(self) -> dict[str, dict[str, Any]]:
        """All that the script's frames have, innermost first, under the names of their scopes."""
        own = [(name, each) for name, each in reversed(self.now().items()) if self._is_own(each)]
        local = {
            name: read_variables(each) for name, each in own if not _is_top(each) or each.f_locals is not each.f_globals
        }
        return local | {f"module {each.f_globals.get('__name__')}": dict(each.f_globals) for _, each in own}

    def values_now(self) -> set[int]:
        """The ids of what the innermost variables hold."""
        return {id(value) for each in self._own_frames() for value in read_variables(each).values()}

    def _is_own(self, frame: FrameType) -> bool:
        return self._sorter.is_own_file(frame.f_code.co_filename)


def _values(frame: FrameType, names: list[str]) -> dict[str, Any]:
    """A variable that an inner function shares is given as its cell."""
    code = frame.f_code
    values = dict.fromkeys(names, ABSENT) | read_variables(frame, names)
    # The caller passes a path or a device's name again, and may be right to pass another.
    for name in set(parameters_of(code)) - flow_of(code).assigned - set(code.co_cellvars):
        if isinstance(values.get(name), TEXTS):
            del values[name]
    return values | {name: cell for name, cell in cells_of(frame).items() if name in values}


def _iterators_of(frame: FrameType) -> list[Any]:
    """Of the loops that it is in, outermost first."""
    return [each for each in operands_of(frame).values() if is_iterator(each)]


def _may_be_finalizer(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__del__"


def _is_top(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
