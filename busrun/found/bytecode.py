"""What the script's compiled code tells: which names it will read again, and which hold clocks. It runs none of it."""

import bisect
import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

Name = tuple[bool, str]
"""Whether it is a function's own variable, and its spelling."""

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_LAST_OF_A_PATH = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
    | {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_READS_ANY_NAME = frozenset({"locals", "globals", "eval", "exec"})
_CLOCKS = frozenset(
    {"time", "perf_counter", "monotonic", "default_timer", "time_ns", "perf_counter_ns", "monotonic_ns"}
)
_OPENERS = frozenset({"open", "init", "start_run", "SummaryWriter", "FileHandler", "basicConfig", "tqdm", "watch"})
_ENTROPY = frozenset({"urandom", "getrandom", "SystemRandom", "secrets"})
_SEEDED = frozenset({"Random", "default_rng", "RandomState", "seed"})
_CACHED = 4096


@dataclass(frozen=True)
class Mentions:
    """Of a piece of code, with the functions that are defined in it."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    timed: frozenset[str]
    """Variables and attributes that are worked out from a clock."""
    opened: frozenset[str]
    """Flags that are set where a file or a tracker is opened and stays open."""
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
    return Mentions(
        tuple(sorted({each.argval for each in instructions if _is_global(each)})),
        frozenset(each.argval for each in instructions if each.opname.endswith(("_ATTR", "_METHOD"))),
        frozenset(_timed(instructions)),
        frozenset(name for body in bodies for name in _opened(body)),
        any(map(_draws_entropy, bodies)),
    )


def _is_global(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")) and instruction.opname != "IMPORT_NAME"


def _timed(instructions: list[dis.Instruction]) -> set[str]:
    lines: dict[int | None, tuple[set[str], set[str]]] = {}
    for each in instructions:
        read, written = lines.setdefault(each.positions and each.positions.lineno, (set(), set()))
        if each.opname.endswith(("_ATTR", "_METHOD")):
            (written if each.opname.startswith("STORE") else read).add(each.argval)
        elif each.opname == "LOAD_CONST" and isinstance(each.argval, str):
            # The key of an entry that this line may set.
            written.add(each.argval)
        for is_store, (_, name) in _accesses(each):
            (written if is_store else read).add(name)
    timed: set[str] = set()
    while more := {name for read, written in lines.values() if read & (_CLOCKS | timed) for name in written} - timed:
        timed |= more
    return timed


def _opened(body: list[dis.Instruction]) -> Iterator[str]:
    block: list[dis.Instruction] = []
    for each in body:
        block.append(each)
        if each.opcode not in _JUMPS and each.opname not in _LAST_OF_A_PATH and not each.is_jump_target:
            continue
        is_with = any(one.opname in ("BEFORE_WITH", "LOAD_SPECIAL") for one in block)
        if not is_with and any(isinstance(one.argval, str) and one.argval in _OPENERS for one in block):
            for place, one in enumerate(block):
                if one.opname == "LOAD_CONST" and one.argval is True:
                    stores = (later for later in block[place + 1 : place + 3] if later.opname.startswith("STORE"))
                    yield from (later.argval for later in stores if isinstance(later.argval, str))
        block = [each] if each.is_jump_target else []


def _draws_entropy(body: list[dis.Instruction]) -> bool:
    """From the operating system or from a clock, or by making a generator with no seed."""
    for _, line in itertools.groupby(body, lambda each: each.positions and each.positions.lineno):
        words = [
            str(each.argval) if each.opname.endswith(("_ATTR", "_METHOD", "_GLOBAL")) else each.opname for each in line
        ]
        words = [each for each in words if each not in ("PRECALL", "PUSH_NULL")]
        names = set(words)
        is_unseeded = any(one in _SEEDED - {"seed"} and other == "CALL" for one, other in itertools.pairwise(words))
        if names & _ENTROPY or is_unseeded or (names & _SEEDED and names & _CLOCKS):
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

    def iterator_slot(self, offset: int) -> int | None:
        """If that instruction asks a `for` loop's iterator for its next item: where that is on the frame's stack."""
        place = self._at(offset)
        if self._instructions[place].opname != "FOR_ITER":
            return None
        depth = self.depths.get(place, 0)
        return depth - 1 if 0 < depth <= self._code.co_stacksize else None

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
