"""`attach`: the way into busrun for a training script."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Literal

from busrun.notices import ERROR, say
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import Role
from busrun.protocol.settings import DEFAULT_SIGNALS, LAUNCH_VARIABLE, Order, Resume
from busrun.worker.options import Options, resolve_options
from busrun.worker.run import Run


def attach(
    *,
    state: Mapping[str, Any] | None = None,
    ignore: Iterable[str] = (),
    order: Order = "seeded",
    name: str | None = None,
    role: Role = "trainer",
    bus: str | os.PathLike[str] | Literal[False] | None = None,
    start_interrupted: bool = False,
    params: Mapping[str, Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | str | None = "10m",
    keep: int = 3,
    keep_every: int | None = None,
    recover: bool | Mapping[str, Any] | None = None,
    mirror: str | os.PathLike[str] | None = None,
    resume: Resume | None = None,
    follows: str | None = None,
    every: int | None = None,
    score: Literal["newest", "all"] = "newest",
    max_backlog: int | str = "10GB",
    early_stopping: Mapping[str, Any] | None = None,
    functions: Mapping[str, Callable[..., object]] | None = None,
    signals: Iterable[str | int] = DEFAULT_SIGNALS,
) -> Run:
    """Open a run for the length of a block: `with busrun.attach() as run: ...`

    Args:
        state: What busrun cannot find by itself, and which module is "the weights". Restored on entering the block.
        ignore: Variables that belong to the process and are not saved, as the script spells them. Globs work.
        order: With "seeded", each batch has a seed, so `num_workers` may change. "loader" is the bare loader's order
            and random numbers, and the default with no block. A continued run keeps its own.
        name: Unique among the bus's live workers. Up to 64 letters, digits and `_ . @ + = -`. By default
            $BUSRUN_NAME, else an invitation's, else the role.
        role: "trainer" or "evaluator".
        bus: A bus directory or connection file. By default $BUSRUN_BUS, and with neither the script hosts its own in
            runs/SCRIPT. With False the loop runs bare.
        start_interrupted: Hold at the first safe point. It needs a bus that is given.
        params: Values that `busrun set` can change. The loop reads `run.params[key]`.
        checkpoint_dir: By default checkpoints/NAME in the bus directory, and with a connection file from elsewhere
            runs/bus-ID/checkpoints/NAME. It is a path, and no URL.
        checkpoint_every: A number of steps, a duration such as "30s" or "1h30m", or None for no periodic ones.
        keep: How many checkpoints to keep.
        keep_every: Besides those, write and keep one at each multiple of this many steps.
        recover: After a loss that is not finite, go back and make that step again or skip its batch. True, or any of
            `metric`, `spike`, `skip` and `tries`.
        mirror: An fsspec URL, such as s3://bucket/run, that gets a copy of each checkpoint and of the history. An empty
            machine continues from it. By default $BUSRUN_MIRROR.
        resume: "auto" continues an unedited run, "always" any run, and "never" starts over. By default $BUSRUN_RESUME.
        follows: For an evaluator, its trainer's name.
        every: The steps at whose multiples an evaluator scores. By default, the end of each epoch.
        score: Whether an evaluator that has fallen behind takes the "newest" weights, or scores "all" due steps.
        max_backlog: The size of unscored weights on disk past which a trainer waits for such evaluators.
        early_stopping: `metric` and `mode`, and optionally `evaluator`, `patience`, `min_delta` and `warm_up`.
        functions: What `busrun call` may run, by name.
        signals: The signals that mean preemption: write a checkpoint and exit.
    """
    options = options_from(
        role,
        name=name,
        ignore=ignore,
        order=order,
        bus=bus,
        resume=resume,
        params=params,
        functions=functions,
        start_interrupted=start_interrupted,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        keep=keep,
        keep_every=keep_every,
        recover=recover,
        mirror=mirror,
        follows=follows,
        every=every,
        score=score,
        max_backlog=max_backlog,
        early_stopping=early_stopping,
        signals=signals,
    )
    return Run(options, state)


KEYWORDS = inspect.signature(attach).parameters.keys() - {"state", "role"}


def options_from(role: Role, **keywords: Any) -> Options:
    if LAUNCH_VARIABLE in os.environ and sys.excepthook is sys.__excepthook__:
        sys.excepthook = _report_briefly
    return resolve_options(role, **keywords)


def _report_briefly(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Under `busrun run`, a refusal is a message and a Ctrl-C is no news."""
    if isinstance(error, BusrunError):
        say(f"{ERROR}{error}")
        sys.exit(error.exit_code)
    if not isinstance(error, KeyboardInterrupt):
        sys.__excepthook__(kind, error, trace)
