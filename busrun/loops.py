"""The three lines that put a script on a bus: `epochs`, `batches` or `steps` around its loops' iterables, and `log`."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

from busrun.protocol.errors import UsageError
from busrun.protocol.names import unknown
from busrun.worker import current as open_now
from busrun.worker.attach import KEYWORDS, options_from
from busrun.worker.blockless import BlocklessRun
from busrun.worker.loop.stepper import Batches, check_count, check_iterable
from busrun.worker.options import Options
from busrun.worker.run import Run

Item = TypeVar("Item")

_keywords: dict[str, Any] = {}
_blockless: list[BlocklessRun] = []
_logs = open_now.logs


@overload
def epochs(n_or_iterable: int) -> Batches[int]: ...
@overload
def epochs(n_or_iterable: Iterable[Item]) -> Batches[Item]: ...
def epochs(n_or_iterable: int | Iterable[Any]) -> Batches[Any]:
    """Wrap the outer loop's iterable. It yields its items from where the run stopped.

    Args:
        n_or_iterable: Any iterable, or a number that stands for `range(n)`.
    """
    iterable, caller = _as_iterable("epochs", n_or_iterable), _caller()
    return Batches(iterable, lambda: _run_for(caller)._wrap_epochs(iterable))


def batches(iterable: Iterable[Item], accumulate: int = 1) -> Batches[Item]:
    """Wrap the inner loop's iterable. It yields the rest of the epoch, and commands act between two steps.

    It has the `len` and the attributes of what it wraps.

    Args:
        iterable: A loader, `enumerate` of one, or any other iterable.
        accumulate: How many batches make a step.
    """
    check_iterable(iterable)
    check_count("accumulate", accumulate, least=1)
    caller = _caller()
    return Batches(iterable, lambda: iter(_run_for(caller).batches(iterable, int(accumulate))))


@overload
def steps(n_or_iterable: int | None = None, accumulate: int = 1) -> Batches[int]: ...
@overload
def steps(n_or_iterable: Iterable[Item], accumulate: int = 1) -> Batches[Item]: ...
def steps(n_or_iterable: int | Iterable[Any] | None = None, accumulate: int = 1) -> Batches[Any]:
    """Wrap a loop that has no epochs.

    Args:
        n_or_iterable: An iterable, whose items it yields. Or a number of steps, or None for `while True`: it then
            yields the number of steps that the loop has made.
        accumulate: How many passes make a step.
    """
    check_count("accumulate", accumulate, least=1)
    given, caller = n_or_iterable, _caller()
    shown: Any = itertools.count() if given is None else _as_iterable("steps", given)
    is_counted = shown is not given
    given = len(shown) if is_counted and given is not None else given
    if is_counted and accumulate > 1:
        shown = _Repeated(shown, int(accumulate))
    return Batches(shown, lambda: _run_for(caller)._wrap_steps(given, int(accumulate), shown))


def log(mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
    """Record numbers, or tensors of one element. Several values of one key in one step are averaged."""
    if mapping is None and _logs:
        _logs[0](values)
    elif _logs and isinstance(mapping, Mapping):
        _logs[0]({**mapping, **values})
    else:
        current().log(mapping, **values)


def configure(**keywords: Any) -> None:
    """Give the run the keywords of `attach`. It is optional, and comes before the first loop."""
    if strangers := keywords.keys() - KEYWORDS - {"state"}:
        hint = "An evaluator uses busrun.attach." if "role" in strangers else ""
        raise UsageError(f"configure: {hint or unknown('keyword', min(strangers), {*KEYWORDS, 'state'})}")
    if open_now.runs or (_blockless and _blockless[0].has_opened):
        raise UsageError("the run has begun. Call busrun.configure before the first loop, and with no `with` block.")
    options = _options(_keywords | keywords)
    _keywords.update(keywords)
    for run in _blockless:
        run._configure(options, _keywords.get("state"))


def current() -> Run:
    """The run that these functions act on, for its `step`, `ends_step`, `params`, `terminate` and `outcome`."""
    if open_now.runs:
        return open_now.runs[-1]
    if not _blockless:
        _blockless.append(BlocklessRun(_options(_keywords), _keywords.get("state"), _blockless.clear))
    return _blockless[0]


def _options(keywords: Mapping[str, Any]) -> Options:
    own = {key: each for key, each in keywords.items() if key != "state"}
    return options_from("trainer", **{**own, "order": own.get("order") or "loader"})


def _run_for(caller: str | None) -> Run:
    if _blockless and _blockless[0].process != os.getpid():
        # A forked child that trains has a run of its own.
        for inherited in (_blockless, open_now.runs, _logs):
            inherited.clear()
    if isinstance(run := current(), BlocklessRun):
        run.caller = caller
    return run


def _caller() -> str | None:
    return sys._getframe(2).f_globals.get("__name__")


def _as_iterable(name: str, given: Any) -> Any:
    if hasattr(given, "__index__") and not getattr(given, "ndim", 0):
        check_count(f"{name}()", given, least=0)
        return range(given)
    if not (hasattr(given, "__iter__") or hasattr(given, "__getitem__")):
        raise UsageError(f"{name}() takes a whole number or an iterable, not {given!r}.")
    return given


class _Repeated:
    """Each step's number, once for each of its passes."""

    def __init__(self, numbers: Any, times: int) -> None:
        self._numbers, self._times = numbers, times

    def __iter__(self) -> Iterator[int]:
        return (number for number in self._numbers for _ in range(self._times))

    def __len__(self) -> int:
        return len(self._numbers) * self._times
