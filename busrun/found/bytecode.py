"""What the script's compiled code tells: which names it will read again, and which hold clocks. It runs none of it."""

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from msgspec import Struct

Name = tuple[bool, str]
"""Whether it is a function's own variable, and its spelling."""

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_LAST_OF_A_PATH = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
    | {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_READS_ANY_NAME = frozenset({"locals", "globals", "eval", "exec"})
_CLOCKS = {
    **dict.fromkeys(("time", "time_ns"), "wall"),
    **dict.fromkeys(("perf_counter", "monotonic", "default_timer", "perf_counter_ns", "monotonic_ns"), "uptime"),
}
_OPENERS = frozenset({"open", "SummaryWriter"})
_TRACKERS = frozenset({("wandb", "init"), ("mlflow", "start_run"), ("logging", "basicConfig")})
_ENTROPY = frozenset({"urandom", "getrandom", "SystemRandom", "secrets"})
_SEEDED = frozenset({"Random", "default_rng", "RandomState", "seed"})
_CACHED = 4096


class Mentions(Struct, frozen=True):
    """Of a piece of code, with the functions that are defined in it."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    timed: frozenset[tuple[str, str]]
    """Spots that are given a clock's reading, each with the kind of clock."""
    opened: frozenset[str]
    """Spots of flags that are set where a file or a tracker is opened and stays open."""
    draws_entropy: bool


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(_CACHED)
def mentions(code: CodeType) -> Mentions:
    bodies = [list(dis.get_instructions(each)) for each in codes_in(code)]
    instructions = list(itertools.chain.from_iterable(bodies))
    statements = [each for inner, body in zip(codes_in(code), bodies, strict=True) for each in _statements(inner, body)]
    return Mentions(
        tuple(sorted({each.argval for each in instructions if _is_global(each)})),
        frozenset(each.argval for each in instructions if each.opname.endswith(("_ATTR", "_METHOD"))),
        frozenset(_timed(statements)),
        frozenset(_opened(statements)),
        any(map(_draws_entropy, bodies)),
    )


def _is_global(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")) and instruction.opname != "IMPORT_NAME"


def spot(place: str, name: object) -> str:
    """A variable as far as code can tell it. `place` is a function's name, or "global", "cell" or "part"."""
    return f"{place}:{name}"


class _Statement(NamedTuple):
    instructions: list[dis.Instruction]
    read: list[str]
    written: str | None
    """The spot, if it assigns to one alone."""
    block: int
    """The same for those that always run together."""


def _statements(code: CodeType, body: list[dis.Instruction]) -> Iterator[_Statement]:
    def spot_of(each: dis.Instruction) -> str | None:
        if each.opname.endswith(("_ATTR", "_METHOD")):
            return spot("part", each.argval)
        for _, (is_own, name) in _accesses(each)[:1]:
            is_cell = name in code.co_cellvars or name in code.co_freevars
            return spot("global" if not is_own else "cell" if is_cell else code.co_qualname, name)
        return None

    taken: list[dis.Instruction] = []
    block = id(code)
    for each, following in itertools.zip_longest(body, body[1:]):
        taken.append(each)
        is_branch = (
            each.opcode in _JUMPS or each.opname in _LAST_OF_A_PATH or bool(following and following.is_jump_target)
        )
        if each.opname.startswith("STORE") or each.opname == "POP_TOP" or is_branch:
            is_alone = len(taken) > 1 and not any(one.opname in ("SWAP", "UNPACK_SEQUENCE") for one in taken)
            is_alone &= not each.opname.endswith("_STORE_FAST") and not (
                following and following.opname.startswith("STORE")
            )
            written = spot("part", taken[-2].argval) if each.opname == "STORE_SUBSCR" and is_alone else spot_of(each)
            read = [*filter(None, map(spot_of, taken[:-1]))]
            yield _Statement(taken, read, written if is_alone and each.opname.startswith("STORE") else None, block)
            taken, block = [], block + is_branch


def _timed(statements: list[_Statement]) -> set[tuple[str, str]]:
    """A difference of readings is a duration, which is saved like any number."""
    timed, copies = set(), []
    for instructions, read, written, _ in statements:
        if written is None or any(each.argrepr in ("-", "-=") for each in instructions):
            continue
        clock = next((_CLOCKS[name] for each in reversed(read) if (name := each.rpartition(":")[2]) in _CLOCKS), None)
        if clock and any(each.opname.startswith("CALL") for each in instructions):
            timed.add((written, clock))
        elif not any(each.opname.startswith(("CALL", "BINARY")) for each in instructions):
            copies += [(each, written) for each in read]
    return timed | {(target, clock) for source, target in copies for each, clock in timed if each == source}


def _opened(statements: list[_Statement]) -> Iterator[str]:
    def opens(statement: _Statement) -> bool:
        names, operations = (
            [each.rpartition(":")[2] for each in statement.read],
            [each.opname for each in statement.instructions],
        )
        is_kept = statement.written and not {"BEFORE_WITH", "LOAD_SPECIAL"} & set(operations)
        is_used_up = any(
            one.startswith("CALL") and other.endswith(("_ATTR", "_METHOD")) and other.startswith("LOAD")
            for one, other in itertools.pairwise(operations)
        )
        return tuple(names[:2]) in _TRACKERS or bool(is_kept and not is_used_up and _OPENERS.intersection(names[:1]))

    blocks = {each.block for each in statements if opens(each)}
    for each in statements:
        if each.block in blocks and each.written and each.instructions[0].argval is True:
            yield each.written


def _draws_entropy(body: list[dis.Instruction]) -> bool:
    """From the operating system or from a clock, or by making a generator with no seed."""
    for _, line in itertools.groupby(body, lambda each: each.positions and each.positions.lineno):
        words = [
            str(each.argval) if each.opname.endswith(("_ATTR", "_METHOD", "_GLOBAL")) else each.opname for each in line
        ]
        words = [each for each in words if each not in ("PRECALL", "PUSH_NULL")]
        names = set(words)
        is_unseeded = any(one in _SEEDED - {"seed"} and other == "CALL" for one, other in itertools.pairwise(words))
        if names & _ENTROPY or is_unseeded or (names & _SEEDED and names & _CLOCKS.keys()):
            return True
    return False


def _accesses(instruction: dis.Instruction) -> list[tuple[bool, Name]]:
    """In their order, each with whether it writes. `del` counts as a read, since it needs a value."""
    operation = instruction.opname
    if _is_global(instruction):
        return [(operation.startswith("STORE"), (False, instruction.argval))]
    if not any(word in operation for word in ("_FAST", "DEREF", "LOAD_CLOSURE")):
        return []
    if isinstance(instruction.argval, tuple):
        writes = operation.startswith("STORE"), operation.endswith("STORE_FAST")
        return [(is_store, (True, name)) for is_store, name in zip(writes, instruction.argval, strict=True)]
    return [(operation.startswith("STORE"), (True, instruction.argval))]


class Flow:
    """The ways that one function or module can run."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._instructions = instructions = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in instructions]
        self._place = {offset: place for place, offset in enumerate(self._offsets)}
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.assigned = frozenset(name for each in instructions for is_store, (_, name) in _accesses(each) if is_store)

    def live_at(self, offset: int) -> frozenset[Name] | None:
        """The names that can be read after that instruction before they are written. None if any can."""
        names, live = self._liveness
        bits = live[self._at(offset)]
        found = frozenset(name for name, bit in names.items() if bits & bit)
        return None if any((False, name) in found for name in _READS_ANY_NAME) else found

    def operation_at(self, offset: int) -> str:
        return self._instructions[self._at(offset)].opname

    def lines_of_loop(self, offset: int) -> range:
        """For the instruction that asks a `for` loop's iterator."""
        first = self._at(offset)
        inside = self._instructions[first : self._place[self._instructions[first].argval]]
        lines = [each.positions.lineno for each in inside if each.positions and each.positions.lineno]
        return range(min(lines), max(lines) + 1)

    def iterator_slot(self, offset: int) -> int | None:
        """If that instruction asks a `for` loop's iterator for its next item: where that is on the frame's stack."""
        place = self._at(offset)
        if self._instructions[place].opname != "FOR_ITER":
            return None
        depth = self.depths.get(place, 0)
        return depth - 1 if 0 < depth <= self._code.co_stacksize else None

    def waiting_depth(self, offset: int) -> int:
        """If that instruction is a call, or asks an iterable: how many values lie on the stack under its own."""
        place = self._at(offset)
        place += self._instructions[place].opname == "PRECALL"
        operation = self._instructions[place].opname
        if operation in ("GET_ITER", "FOR_ITER"):
            return self.depths.get(place, 1) - 1
        return self.depths.get(place + 1, 1) - 1 if operation in _CALLS else 0

    @functools.cached_property
    def depths(self) -> dict[int, int]:
        """Of the stack, before each instruction."""
        depths: dict[int, int] = {}
        pending = [(0, 0), *((self._place[each.target], each.depth + 1 + each.lasti) for each in self._handlers)]
        while pending:
            place, depth = pending.pop()
            if place in depths:
                continue
            depths[place], each = depth, self._instructions[place]
            for following, jumps in self._after(place):
                effect = 1 if each.opname == "RETURN_GENERATOR" else dis.stack_effect(each.opcode, each.arg, jump=jumps)
                pending.append((following, depth + effect))
        return depths

    def _at(self, offset: int) -> int:
        # A frame may stand in an instruction's inline cache.
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def _after(self, place: int) -> Iterator[tuple[int, bool]]:
        each = self._instructions[place]
        if each.opcode in _JUMPS and each.opname != "END_ASYNC_FOR":
            yield self._place[each.argval], True
        if each.opname not in _LAST_OF_A_PATH and place + 1 < len(self._instructions):
            yield place + 1, False

    @functools.cached_property
    def _liveness(self) -> tuple[dict[Name, int], list[int]]:
        names: dict[Name, int] = {}
        steps = []
        for place, each in enumerate(self._instructions):
            read = written = 0
            accesses = _accesses(each)
            if isinstance(each.argval, CodeType):
                accesses = [(False, (False, name)) for name in mentions(each.argval).globals]
            for is_store, name in accesses:
                bit = names.setdefault(name, 1 << len(names))
                read, written = (read, written | bit) if is_store else (read | (bit & ~written), written)
            caught = [self._place[one.target] for one in self._handlers if one.start <= each.offset < one.end]
            steps.append((place, read, written, [following for following, _ in self._after(place)], caught))
        live, has_changed = [0] * len(steps), True
        while has_changed:
            has_changed = False
            for place, read, written, following, caught in reversed(steps):
                bits = read
                for other in following:
                    bits |= live[other] & ~written
                for other in caught:
                    bits |= live[other]
                has_changed |= bits != live[place]
                live[place] = bits
        return names, live


flow_of = functools.lru_cache(_CACHED)(Flow)


@functools.lru_cache(_CACHED)
def live_names(code: CodeType, offset: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A frame's own variables that it may yet read, and the globals."""
    own, used = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}, mentions(code).globals
    live = flow_of(code).live_at(offset)
    if live is None:
        return tuple(sorted(own)), used
    # Whoever shares a `nonlocal` or a `global` may read it after this frame has ended.
    variables = tuple(sorted({name for is_own, name in live if is_own} | set(code.co_freevars)))
    is_module = code.co_name == "<module>"
    return variables, tuple(sorted(name for is_own, name in live if not is_own)) if is_module else used
