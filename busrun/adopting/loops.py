"""Which of a script's loops train, and which of busrun's functions each gets. Pure."""

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from busrun.adopting.outline import Loop, Outline, Site, Way, last_name

Wrapper = Literal["epochs", "batches", "steps"]

_OPTIMIZER = re.compile(r"opt(?!ion)|scaler", re.IGNORECASE)
_OPTIMIZER_CLASS = re.compile(
    r"SGD|Adam\w*|N?R?Adam|Ada(grad|delta|factor)|RMSprop|LBFGS|Lion|Muon|\w*_?optimizers?", re.IGNORECASE
)
_TRAINS = re.compile(r"train|update|learn|fit|optimi[sz]e|step", re.IGNORECASE)
_EPOCH = re.compile(r"epoch(?!s)|^(e|ep)$", re.IGNORECASE)
_PHASE = re.compile(r"\b(phase|split|mode)\b")
_LOADER = re.compile(r"loader\b|_dl\b|\bdl\b|\bbatches\b", re.IGNORECASE)
_COLLECTING = re.compile(r"\w*envs?\.step|\w*(rollout|collect)\w*", re.IGNORECASE)
_GATHERING = frozenset({"sum", "fsum", "list", "tuple", "max", "min", "sorted", "mean", "fmean", "fromiter", "extend"})
_BACKWARD_OWNER = "accelerator|fabric|engine|self"
_COUNTERS = frozenset({"range", "count", "trange"})


@dataclass
class Candidate:
    """A loop whose passes would be the steps."""

    loop: Loop
    epoch_loops: list[Loop] = field(default_factory=list)

    def wrappers(self) -> dict[Loop, Wrapper]:
        is_counted = isinstance(self.loop.node, ast.While) or (not self.epoch_loops and _counts(self.loop))
        return {**dict.fromkeys(self.epoch_loops, "epochs"), self.loop: "steps" if is_counted else "batches"}


def find_candidates(outline: Outline) -> tuple[list[Candidate], bool]:
    """And whether they are known to train, and do not merely look so."""
    optimizers = _optimizer_names(outline)
    kinds = (
        [each for each in outline.calls if _is_update(each, optimizers)],
        [each for each in outline.calls if last_name(each.node) in ("backward", "manual_backward", "grad")],
        [each for each in outline.calls if _looks_like_training(each)],
    )
    for sites in kinds:
        ways = [way for each in sites for way in outline.ways_to(each) if way]
        # A module that another script imports has no top from which its functions are called.
        ways = ways or [each.loops for each in sites if each.loops and each.source is outline.script]
        if candidates := _merged([_choose(way, outline) for way in dict.fromkeys(ways)]):
            return candidates, sites is not kinds[-1]
    return _merged([Candidate(loop) for loop, _ in outline.loops if loop.source is outline.script]), False


def candidate_at(loop: Loop, site: Site, outline: Outline, found: Sequence[Candidate]) -> list[Candidate]:
    """For a loop that the user has named."""
    if named := [each for each in found if loop == each.loop or loop in each.epoch_loops]:
        return named[:1] if loop != named[0].loop else [each for each in named if each.loop == loop]
    around = [way[-1] for way in outline.ways_to(site) or [site.loops] if way]
    return [Candidate(loop, [] if _is_epochs(loop) else list(dict.fromkeys(around)))]


def _choose(way: Way, outline: Outline) -> Candidate:
    loops = [each for each in way if not _is_phases(each)] or [*way]
    # Several updates for one batch, as a critic gets, are one step.
    while len(loops) > 1 and not _is_epochs(loops[-2]) and (_repeats(loops[-1]) or any(map(_is_data, loops[:-1]))):
        loops.pop()
    *around, inner = loops
    if not around or (_is_epochs(inner) and not _is_epochs(around[-1]) and not _collects(around[-1], inner, outline)):
        return Candidate(inner)
    outer = next((each for each in reversed(loops) if _is_epochs(each)), around[-1])
    # The iterations of reinforcement learning each have epochs over samples of their own.
    if rollouts := [each for each in loops[: loops.index(outer)] if _collects(each, outer, outline)]:
        return Candidate(rollouts[-1])
    # One that makes its own optimizer each time round is a loop of folds or seeds.
    is_folds = not _is_epochs(outer) and _is_called_between(_OPTIMIZER_CLASS, outer, inner, outline)
    return Candidate(inner, [] if is_folds or outer == inner else [outer])


def _merged(candidates: list[Candidate]) -> list[Candidate]:
    merged: dict[Loop, Candidate] = {}
    for each in candidates:
        known = merged.setdefault(each.loop, Candidate(each.loop)).epoch_loops
        known += [loop for loop in each.epoch_loops if loop not in known]
    # An update once an epoch, beside those of its batches, does not make the epochs steps.
    outer = {loop for each in merged.values() for loop in each.epoch_loops}
    return sorted((each for each in merged.values() if each.loop not in outer), key=lambda each: each.loop.node.lineno)


def _is_epochs(loop: Loop) -> bool:
    """Not `steps_per_epoch`, nor the stages that each have a number of them."""
    node = loop.node
    if isinstance(node, ast.While):
        return "epoch" in ast.unparse(node.test).lower()
    is_counted = _counts(loop) and re.search(r"(?<!per_)epochs\b", ast.unparse(node.iter), re.IGNORECASE)
    return bool(_EPOCH.search(ast.unparse(node.target)) or is_counted)


def _is_phases(loop: Loop) -> bool:
    return isinstance(loop.node, ast.For) and bool(_PHASE.search(ast.unparse(loop.node.target)))


def _is_data(loop: Loop) -> bool:
    is_named_so = isinstance(loop.node, ast.For) and _LOADER.search(ast.unparse(loop.node.iter))
    return bool(is_named_so) and not _counts(loop)


def _repeats(loop: Loop) -> bool:
    is_plain_count = _counts(loop) and not _is_epochs(loop) and "," not in ast.unparse(loop.node.iter)  # type: ignore[union-attr]
    return is_plain_count and not re.search("batch|len|step|iter", loop.head, re.IGNORECASE)


def _collects(outer: Loop, inner: Loop, outline: Outline) -> bool:
    return _is_called_between(_COLLECTING, outer, inner, outline)


def _counts(loop: Loop) -> bool:
    iterable = getattr(loop.node, "iter", None)
    while isinstance(iterable, ast.Call) and last_name(iterable) in ("tqdm", "track") and iterable.args:
        iterable = iterable.args[0]
    return isinstance(iterable, ast.Call) and last_name(iterable) in _COUNTERS


def _is_called_between(name: re.Pattern[str], outer: Loop, inner: Loop, outline: Outline) -> bool:
    def is_named(call: Any) -> bool:
        owner = last_name(getattr(call.func, "value", call.func))
        return bool(name.fullmatch(last_name(call)) or name.fullmatch(f"{owner}.{last_name(call)}"))

    calls = (each for each in outline.calls if is_named(each.node))
    return any(outer in way and inner not in way for each in calls for way in outline.ways_to(each))


def _optimizer_names(outline: Outline) -> set[str]:
    made = (each for each in outline.calls if _OPTIMIZER_CLASS.fullmatch(last_name(each.node)))
    return {last_name(target) for each in made for target in each.targets}


def _is_update(site: Site, optimizers: set[str]) -> bool:
    assert isinstance(site.node, ast.Call)
    function = site.node.func
    if not (isinstance(function, ast.Attribute) and function.attr in ("step", "optimizer_step")):
        return False
    owner = last_name(function.value.value if isinstance(function.value, ast.Subscript) else function.value)
    is_named_so = bool(_OPTIMIZER.search(owner)) and "sched" not in owner.lower()
    return is_named_so or owner in optimizers or function.attr == "optimizer_step"


def _looks_like_training(site: Site) -> bool:
    assert isinstance(site.node, ast.Call)
    return bool(_TRAINS.search(last_name(site.node)) and site.node.args and "env" not in ast.unparse(site.node.func))


def gathered_calls(loops: Collection[Loop], outline: Outline) -> list[Site]:
    """As `train()` in `sum(train())`, if that yields inside one of the loops. No checkpoint has the sum so far."""
    generators = {
        site.function.name
        for loop, site in outline.loops
        if loop in loops and site.function and any(isinstance(each, ast.Yield) for each in ast.walk(loop.node))
    }
    gathering = (each.node for each in outline.calls if last_name(each.node) in _GATHERING)
    arguments = {argument for each in gathering for argument in getattr(each, "args", ())[:1]}
    return [each for each in outline.calls if each.node in arguments and last_name(each.node) in generators]


def losses_in(candidate: Candidate, outline: Outline) -> list[tuple[Site, list[str]]]:
    """The statements after which they can be logged, each with its variables."""
    wrapping = (each.node for each in outline.calls if last_name(each.node) in ("compile", "script", "trace"))
    compiled = {last_name(argument) for each in wrapping for argument in getattr(each, "args", ())[:1]}
    owners = (each for each in outline.calls if last_name(each.node) in ("Accelerator", "Fabric"))
    accelerators = {last_name(target) for each in owners for target in each.targets}
    backwards = [
        (each, name)
        for each in outline.calls
        if (name := _loss_of(each, compiled, accelerators))
        and any(candidate.loop in way for way in outline.ways_to(each) or [each.loops])
    ]
    if not backwards:
        return []
    # With two ways to make a step, as with and without a scaler, the statement that has both.
    if len({name for _, name in backwards}) == 1 and len(backwards) > 1 and (shared := _around(backwards, candidate)):
        return [_place_for(shared, backwards, outline)]
    branches = _branches_around(backwards[-1][0], candidate.loop.node)
    # An actor's and a critic's may each have a block of their own.
    is_each = len({name for _, name in backwards}) == len(backwards)
    lasts = {id(each.block): each for each, _ in backwards if is_each or any(each.block is x for x in branches)}
    return [_place_for(each, backwards, outline) for each in lasts.values() or [backwards[-1][0]]]


def _branches_around(site: Site, loop: ast.AST) -> list[list[ast.stmt]]:
    """Those of the `if`, `elif` and `else` that it stands in."""
    for statement in (each for each in ast.walk(site.function or loop) if isinstance(each, ast.If)):
        branches = [statement.body, statement.orelse]
        while len(branches[-1]) == 1 and isinstance(other := branches[-1][0], ast.If):
            branches[-1:] = other.body, other.orelse
        if any(each is site.block for each in branches):
            return branches
    return []


def _place_for(last: Site, backwards: list[tuple[Site, str]], outline: Outline) -> tuple[Site, list[str]]:
    block = last.block
    names = [name for each, name in backwards if each.block is block] or [backwards[-1][1]]
    updates = [each for each in outline.calls if each.block is block and _is_update(each, _optimizer_names(outline))]
    place = last.statement
    for statement in block[block.index(place) + 1 :]:
        written = {
            each.id for each in ast.walk(statement) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)
        }
        is_step = any(each.statement is statement for each in updates) or _is_part_of_update(statement)
        if written & set(names) or not isinstance(statement, ast.Expr):
            break
        place = statement if is_step else place
    return Site(last.source, last.node, place, block, last.loops, last.function), list(dict.fromkeys(names))


def _around(backwards: list[tuple[Site, str]], candidate: Candidate) -> Site | None:
    sites, body = [each for each, _ in backwards], candidate.loop.node.body
    for statement in (each for each in body if isinstance(each, ast.If) and each.orelse):
        if all(any(site.statement in branch for site in sites) for branch in (statement.body, statement.orelse)):
            return Site(sites[-1].source, sites[-1].node, statement, body, sites[-1].loops, sites[-1].function)
    return None


def _is_part_of_update(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and last_name(statement.value) in ("step", "update", "zero_grad")


def _loss_of(site: Site, compiled: set[str], accelerators: set[str]) -> str | None:
    call, decorators = site.node, getattr(site.function, "decorator_list", ())
    assert isinstance(call, ast.Call)
    is_compiled = any(re.search("compile|jit|script", ast.unparse(each)) for each in decorators)
    is_compiled |= getattr(site.function, "name", None) in compiled
    if last_name(call) != "backward" or is_compiled or not isinstance(call.func, ast.Attribute):
        return None
    # With an argument, either the owner is Accelerate's or the like, or the tensor is no single number.
    owner = call.func.value
    is_owner = call.args and (last_name(owner) in accelerators or re.search(_BACKWARD_OWNER, ast.unparse(owner)))
    if (call.args and not is_owner) or not isinstance(site.statement, ast.Expr):
        return None
    loss = call.args[0] if is_owner else call.func.value
    while not isinstance(loss, ast.Name | ast.Attribute):
        if isinstance(loss, ast.Call) and last_name(loss) == "scale" and loss.args:
            loss = loss.args[0]
        elif isinstance(loss, ast.BinOp) and isinstance(loss.op, ast.Div):
            loss = loss.left
        else:
            return None
    is_plain = all(isinstance(each, ast.Name | ast.Attribute | ast.Load) for each in ast.walk(loss))
    return ast.unparse(loss) if is_plain else None
