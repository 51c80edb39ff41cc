"""From the snapshots of a worker's ranks to what is true of the worker."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from busrun.protocol.lifecycle import State
from busrun.protocol.snapshot import Snapshot

STUCK_SECONDS = 2.0

# What the others' states follow from comes first.
_TELLING: tuple[State, ...] = (
    *("failed", "lost", "starting", "running", "waiting"),
    *("interrupted", "preempted", "terminated", "completed"),
)


def label_of(snapshot: Snapshot) -> str:
    return f"{snapshot.worker} rank {snapshot.rank}" if snapshot.world_size > 1 else snapshot.worker


def progress_of(snapshot: Snapshot) -> tuple[int, int]:
    # An evaluator's ranks count batches of their own.
    return snapshot.step if snapshot.role == "trainer" else snapshot.epoch, snapshot.collectives or 0


def by_worker(snapshots: Iterable[Snapshot]) -> list[list[Snapshot]]:
    return [list(ranks) for _, ranks in itertools.groupby(snapshots, lambda each: each.worker)]


def most_telling(ranks: Sequence[Snapshot]) -> Snapshot:
    """The rank that has died, if one has, and not one of those that failed because of it."""
    blamed = {each.blames for each in ranks}

    def precedence(each: Snapshot) -> tuple[bool | int, ...]:
        is_culprit = each.rank in blamed and each.state in ("lost", "failed")
        lags = each.behind_seconds is not None, each.stalled_seconds is not None
        return not is_culprit, each.blames is not None, _TELLING.index(each.state), *(not each for each in lags)

    return min(ranks, key=precedence)


def mark_laggards(ranks: Sequence[tuple[Snapshot, float]]) -> list[Snapshot]:
    """Each snapshot comes with the seconds since it last moved."""
    running: dict[str, set[tuple[int, int]]] = {}
    for snapshot, _ in ranks:
        if snapshot.state == "running":
            running.setdefault(snapshot.worker, set()).add(progress_of(snapshot))
    # Only the very last: those that wait for it may have got differently far into a collective.
    last = {worker: min(places) for worker, places in running.items() if len(places) > 1}
    return [
        snapshot.replace(behind_seconds=seconds)
        if snapshot.state == "running"
        and seconds > STUCK_SECONDS
        and progress_of(snapshot) == last.get(snapshot.worker)
        else snapshot
        for snapshot, seconds in ranks
    ]


def excuse_waiting(ranks: Sequence[Snapshot]) -> list[Snapshot]:
    """Ranks have not stalled while they wait for one that compiles, say."""
    busy = {each.worker for each in ranks if each.place and not each.stalled_seconds}
    return [
        each.replace(stalled_seconds=None) if each.stalled_seconds and each.worker in busy else each for each in ranks
    ]


def describe_stall(snapshot: Snapshot) -> str | None:
    """Of a worker's summary."""
    if not snapshot.stalled_seconds:
        return None
    culprit = f"the others wait for rank {snapshot.rank}, and " if snapshot.behind_seconds is not None else ""
    return f"no step for {snapshot.stalled_seconds:.0f} s; {culprit}{snapshot.place}"


def averaged(values: Iterable[Mapping[str, float]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for each in values:
        for key, value in each.items():
            columns.setdefault(key, []).append(value)
    return {key: column[0] if len(set(column)) == 1 else sum(column) / len(column) for key, column in columns.items()}


def summary(ranks: Sequence[Snapshot]) -> Snapshot:
    """One line's worth: the most telling rank, with the metrics of all."""
    chosen = most_telling(ranks)
    if chosen.world_size == 1:
        return chosen
    reason = chosen.reason
    if chosen.behind_seconds is not None:
        reason = f"rank {chosen.rank} is behind the others, and has not moved for {chosen.behind_seconds:.0f} s"
    elif chosen.state in ("lost", "failed") and chosen.blames is None:
        # It may be a summary already.
        cause = f"rank {chosen.rank} {'is lost' if chosen.state == 'lost' else 'has failed'}: "
        reason = cause + str(reason).removeprefix(cause)
    metrics, fault = averaged(each.metrics for each in ranks), next(filter(None, (x.not_finite for x in ranks)), None)
    return chosen.replace(reason=reason, metrics=metrics, not_finite=fault)
