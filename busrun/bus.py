"""What a control script holds: every command of a bus, as a method. The plain ones come from their declarations."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from busrun.client import blobs, commands
from busrun.client.commands import Target, patterns
from busrun.client.methods import with_plain_commands
from busrun.client.session import Deadline
from busrun.history.reader import BusReader, Events, choose_columns
from busrun.notices import warn
from busrun.protocol.arguments import Stack, parse_arguments, parse_fork
from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError
from busrun.protocol.events import RecordsEvent
from busrun.protocol.lifecycle import FINISHED, LIVE, State
from busrun.protocol.messages import Columns, Outcome, PeftAdapter, Ping, Weights
from busrun.protocol.names import is_glob, listing, model_key
from busrun.protocol.profiles import Profile
from busrun.protocol.ranks import label_of
from busrun.protocol.records import Record
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusLocation, choose_bus

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from busrun.client.typed import PlainCommands
    from busrun.federation import Strategy
    from busrun.protocol.settings import Resume
else:
    PlainCommands = object


def connect(path: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> "Bus":
    """Connect to a bus directory or connection file: by default $BUSRUN_BUS, or the only live bus under ./runs/.

    A run that has ended needs no coordinator for `status`, `history`, `metrics` and `weights`. Otherwise this raises
    BusrunError if none answers within `timeout` seconds, by default 3.
    """
    return Bus(choose_bus(path), timeout=timeout)


@with_plain_commands
class Bus(PlainCommands):
    """A connection to a coordinator, for any number of threads. Get one from `busrun.connect`.

    A target is a name, a glob, or a list of those. A command returns once it has been applied, with one snapshot per
    rank. Otherwise it raises a BusrunError that says what became of it on each worker. A time-out is also a
    TimeoutError.
    """

    def __init__(
        self, location: BusLocation, tell: Callable[[str], None] = lambda _: None, timeout: float | None = None
    ) -> None:
        self._reader = BusReader(location, tell, warn)
        self._session, deadline = self._reader.session, Deadline(timeout)
        known = self._reader.snapshots() if self._reader.offline() else []
        if not known:
            self._session.ask(Ping(), deadline)
        elif timeout is not None and any(each.state in LIVE for each in known):
            with contextlib.suppress(NoCoordinator):
                self._session.ask(Ping(), deadline)
        else:
            # The caller may have started the next coordinator a moment ago.
            self._session.first_contact = deadline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.close()

    def status(self, target: Target = "*", *, timeout: float | None = None) -> list[Snapshot]:
        """The latest snapshots, of ended workers too. No worker is asked, so a long step does not delay it."""
        return self._reader.status(patterns(target), Deadline(timeout))

    def wait(
        self, target: Target, step: int | None = None, state: State | None = None, *, timeout: float | None = None
    ) -> list[Snapshot]:
        """Wait for workers to join and reach a step, a state or both. Raises if one ends without getting there."""
        deadline = Deadline(timeout)
        if state in FINISHED and self._reader.is_over():
            chosen = self._reader.status(patterns(target), deadline)
            if chosen and all(each.state == state and each.step >= (step or 0) for each in chosen):
                return chosen
        return commands.wait(self._session, target, step, state, deadline)

    def stack(self, target: Target = "*", *, timeout: float | None = 5.0) -> list[str]:
        """Each rank's Python stacks, with its loader workers', or why it gives none. It needs no safe point."""
        return [describe_stack(outcome) for outcome in self._stack(target, timeout)]

    def profile(self, target: Target, steps: int = 20, *, timeout: float | None = None) -> list[Profile]:
        """Profile the next steps. Each rank gives `seconds`, a step's mean by part, and the path of its `trace`."""
        return [profile for _, profile in self._results("profile", target, timeout, steps=steps)]

    def inspect(self, target: Target, name: str | None = None, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Each rank's variables by name, with a `value` or a summary, and `saved`. With `name`, that one in depth."""
        return [found for _, found in self._results("inspect", target, timeout, name=name)]

    def set(self, target: Target, values: Mapping[str, Any], *, timeout: float | None = None) -> list[Snapshot]:
        """Change params or the learning rate: all of the values, or none."""
        return self._command("set", target, timeout, values=_as_plain(values))

    def fork(
        self,
        source: str,
        name: str,
        at: int | str | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> list[Snapshot]:
        """Start a new trainer on this machine, with the source's state and history at that step or label.

        By default that is the present step. It gets `values` as by `set`, and this returns once it runs with them.
        """
        from busrun.client.forking import start_fork

        request = parse_fork(source=source, name=name, at=at, values=_as_plain(values or {}))
        return start_fork(self._session.bus, request, Deadline(timeout), self._session.tell)

    def call(
        self, target: Target, name: str, arguments: Mapping[str, Any] | None = None, *, timeout: float | None = None
    ) -> list[Any]:
        """Run a function that the workers have exposed, at a safe point. Returns its results, one for each rank."""
        given = _as_plain(arguments or {})
        return [result for _, result in self._results("call", target, timeout, function=name, arguments=given)]

    def evaluate(self, target: Target, *, timeout: float | None = None) -> list[Snapshot]:
        """Have evaluators score their trainers' present weights. Returns once the scores are published."""
        deadline, names = Deadline(timeout), patterns(target)
        selected = self.status(names, timeout=deadline.left())
        evaluators = [
            each
            for each in selected
            if each.rank == 0 and (each.worker in names or (each.role == "evaluator" and each.state not in FINISHED))
        ]
        if not evaluators:
            known = [each.worker for each in self.status(timeout=deadline.left())]
            raise BusrunError(f"no evaluator at work matches {listing(names)}. The workers are: {listing(known)}.")
        scored: list[Snapshot] = []
        for evaluator in evaluators:
            try:
                scored += self._evaluate(evaluator, deadline)
            except BusrunError as error:
                done = f" On {listing(each.worker for each in scored)}: applied." if scored else ""
                raise type(error)(f"{error}{done}") from None
        return scored

    def weights(self, name: str, *, timeout: float | None = None) -> dict[str, Any]:
        """The state dict of a worker's model, on the CPU. For a trainer that has finished, its final one."""
        return self._weights(name, timeout)[0]

    def _weights(self, name: str, timeout: float | None) -> tuple[dict[str, Any], PeftAdapter | None]:
        from busrun.state.weights import unpack_weights

        if not isinstance(name, str) or is_glob(name):
            raise UsageError(f"weights come from one worker, so give its name, not {name!r}.")
        deadline = Deadline(timeout)
        if (directory := self._reader.offline()) and (last := self.status(name, timeout=timeout)[0]).state not in LIVE:
            from busrun.history.weights import last_weights

            return last_weights(directory, last)
        with self._borrow_weights(name, None, deadline) as weights:
            key = model_key(list(weights.modules))
            return unpack_weights(blobs.download(self._session, weights.modules[key], deadline)), weights.peft.get(key)

    def load_weights(
        self, target: Target, weights: Mapping[str, Any], *, timeout: float | None = None
    ) -> list[Snapshot]:
        """Replace the model's state dict, and nothing else."""
        from busrun.state.weights import pack_weights

        deadline, names, pieces = Deadline(timeout), patterns(target), pack_weights(weights)
        blob = blobs.upload(self._session, pieces, deadline)
        try:
            return [outcome.snapshot for outcome in self._give("load_weights", names, deadline, blob=blob)]
        finally:
            blobs.release(self._session, [blob])

    def federate(
        self,
        target: Target,
        rounds: int,
        steps: int | None = None,
        *,
        strategy: "str | Strategy" = "fedavg",
        resume: "Resume | None" = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Snapshot]:
        """Make rounds of that many steps each, and return once all sites hold with the last average.

        It continues an unfinished federation of the same name. docs/federation.md lists the options.
        """
        from busrun.federation.federator import Federator
        from busrun.federation.strategies import choose_strategy
        from busrun.protocol.rounds import parse_plan

        deadline, names = Deadline(timeout), patterns(target)
        label = strategy if isinstance(strategy, str) else type(strategy).__name__.lower()
        plan = parse_plan({"rounds": rounds, "steps": steps, "strategy": label, **options})
        chosen = choose_strategy(strategy, plan.settings)
        if plan.min_sites is None:
            self._check_sites(names, plan.name, deadline)
        report = Federator(self._session, names, plan, chosen, resume).run(deadline)
        self._session.tell(report.describe())
        report.check(plan)
        return self.status(report.sites) if report.sites else []

    @overload
    def metrics(
        self, target: Target = ..., follow: Literal[False] = ..., *, abandoned: bool = ..., timeout: float | None = ...
    ) -> list[Record]: ...

    @overload
    def metrics(
        self, target: Target = ..., *, follow: Literal[True], timeout: float | None = ...
    ) -> Iterator[Record]: ...

    def metrics(
        self, target: Target = "*", follow: bool = False, *, abandoned: bool = False, timeout: float | None = None
    ) -> list[Record] | Iterator[Record]:
        """The records of the current branch, in step order. `follow` gives an iterator that goes on with live ones.

        `abandoned` gives the records that an abort or a restart has discarded, in place of the current ones.
        """
        if follow and abandoned:
            raise UsageError("abandoned records cannot be followed: leave out one of `follow` and `abandoned`.")
        deadline, names = Deadline(timeout), patterns(target)
        if not follow:
            return list(self._reader.history(names, Columns(), deadline).table(abandoned).records())
        history, events = self._reader.history_so_far(names, Columns(), deadline)
        return itertools.chain(history.table().records(), self._live_records(events))

    def history(
        self,
        target: Target = "*",
        metrics: str | Iterable[str] | None = None,
        *,
        first_step: int | None = None,
        last_step: int | None = None,
        timeout: float | None = None,
    ) -> "dict[str, NDArray[Any]]":
        """The records as NumPy columns: `worker`, `rank`, `step`, `time`, and one for each metric.

        pandas and polars take it as it is. `metrics` are names or globs, and only those are read. A step that has one
        of them has a row, with NaN for the others.
        """
        wanted = choose_columns(metrics, first_step, last_step)
        history = self._reader.history(patterns(target), wanted, Deadline(timeout))
        table = history.table()
        if not table.columns and (problem := history.describe_no_match()):
            warn(problem)
        return table.arrays()

    def _live_records(self, events: Events) -> Iterator[Record]:
        if self._reader.is_over():
            return
        for event in itertools.chain.from_iterable(events.follow(as_batches=True)):
            if isinstance(event, RecordsEvent):
                yield from event.records()

    def _command(self, name: str, target: Target, timeout: float | None, /, **args: Any) -> list[Snapshot]:
        return [outcome.snapshot for outcome in self._give(name, target, Deadline(timeout), **args)]

    def _results(
        self, command: str, target: Target, timeout: float | None, /, **args: Any
    ) -> list[tuple[Snapshot, Any]]:
        return [(each.snapshot, each.result) for each in self._give(command, target, Deadline(timeout), **args)]

    def _stack(self, target: Target, timeout: float | None) -> list[Outcome]:
        return commands.give(self._session, "stack", target, Stack(), Deadline(timeout), any_will_do=True)

    def _give(self, name: str, target: Target, deadline: Deadline, /, **args: Any) -> list[Outcome]:
        return commands.give(self._session, name, target, parse_arguments(name, args), deadline)

    def _check_sites(self, names: list[str], own_name: str, deadline: Deadline) -> None:
        selected = [each for each in self.status(names, timeout=deadline.left()) if each.worker != own_name]
        if strangers := [each.worker for each in selected if each.worker in names and each.role != "trainer"]:
            raise BusrunError(f"a site is a trainer, and {strangers[0]} is an evaluator.")
        if not any(each.role == "trainer" and each.state not in FINISHED for each in selected):
            known = [each.worker for each in self.status(timeout=deadline.left())]
            raise BusrunError(
                f"no trainer at work matches {listing(names)}. The workers are: {listing(known) or 'none'}. "
                "To wait for sites to join, give --min-sites (min_sites=)."
            )

    def _evaluate(self, evaluator: Snapshot, deadline: Deadline) -> list[Snapshot]:
        if evaluator.state == "starting":
            # Only then does it say whom it follows.
            evaluator = self.wait(evaluator.worker, timeout=deadline.left())[0]
        with contextlib.ExitStack() as borrowed:
            weights = None
            if evaluator.follows and evaluator.state not in FINISHED:
                weights = borrowed.enter_context(self._borrow_weights(evaluator.follows, evaluator.worker, deadline))
            outcomes = self._give("evaluate", evaluator.worker, deadline, weights=weights)
        return [outcome.snapshot for outcome in outcomes]

    @contextlib.contextmanager
    def _borrow_weights(self, name: str, follower: str | None, deadline: Deadline) -> Iterator[Weights]:
        weights = self._give("weights", name, deadline, follower=follower)[0].weights
        if weights is None:
            raise BusrunError(f"{name} acknowledged the request for its weights without sending any.")
        try:
            yield weights
        finally:
            blobs.release(self._session, weights.modules.values())


def describe_stack(outcome: Outcome) -> str:
    snapshot = outcome.snapshot
    heading = f"{label_of(snapshot)}, pid {snapshot.pid} on {snapshot.host}, {snapshot.state} at step {snapshot.step}"
    silent = outcome.fate == "pending"
    why = "it does not answer: it is stopped, or in a call that holds the GIL" if silent else outcome.message
    return f"{heading}:\n{outcome.result if outcome.fate == 'applied' else why}".rstrip()


def _as_plain(values: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        return values  # To be refused with the other mistakes.
    return {key: each.tolist() if hasattr(each, "tolist") else each for key, each in values.items()}
