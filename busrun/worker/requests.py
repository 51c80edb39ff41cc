"""What each rank brings to a sync at a safe point, and what they come to together."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from busrun.gate import NEVER


class ScriptRequests(Struct):
    """What this rank's own code has asked for, on any thread. The machine hears of it once the ranks have agreed."""

    end: str | None = None
    leave: str | None = None
    """As a signal would have it."""
    park: str | None = None
    park_at: int = NEVER
    command: Literal["abort", "checkpoint"] | None = None


class RankRequests(NamedTuple):
    end: str | None = None
    signal: int | None = None
    leave: str | None = None
    park: str | None = None
    may_park: bool = True
    has_stepped: bool = False
    """Whether it has made the steps that `step` asked for."""
    at_barrier: int = 0
    """Above 0 for a rank that has finished some part, and waits there for the others. Later parts are higher."""
    score: Sequence[float] | None = None
    """Total and weight of the metric that early stopping goes by."""
    command: str | None = None
    """One that its own script has given."""
    has_requests: bool = False

    @property
    def is_ending(self) -> bool:
        return self.end is not None or bool(self.signal)


def agree(each_ranks: Sequence[Sequence[Any]]) -> RankRequests:
    ranks = [RankRequests(*each) for each in each_ranks]
    if len(ranks) == 1:
        return ranks[0]

    def first(field: str) -> Any:
        return next((value for each in ranks if (value := getattr(each, field)) is not None), None)

    scores = [each.score for each in ranks if each.score]
    return RankRequests(
        end=first("end"),
        signal=first("signal"),
        leave=first("leave"),
        park=first("park"),
        may_park=all(each.may_park for each in ranks),
        has_stepped=any(each.has_stepped for each in ranks),
        at_barrier=min(each.at_barrier for each in ranks),
        score=[sum(column) for column in zip(*scores, strict=True)] or None,
        command="abort" if any(each.command == "abort" for each in ranks) else first("command"),
        has_requests=any(each.has_requests for each in ranks),
    )
