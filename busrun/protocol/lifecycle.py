"""A worker's roles and states, and the fates of a command."""

from typing import Literal, get_args

Role = Literal["trainer", "evaluator"]
State = Literal[
    "starting", "running", "interrupted", "waiting", "completed", "terminated", "preempted", "failed", "lost"
]
Finish = Literal["completed", "terminated"]
"""The two ways in which a run ends for good."""
Fate = Literal["applied", "refused", "withdrawn", "pending", "unknown"]
"""What became of a command on one worker. `pending` and `unknown` are the two that may still turn out applied."""

STATES: tuple[State, ...] = get_args(State)
LIVE: frozenset[State] = frozenset({"starting", "running", "interrupted", "waiting"})
FINISHED: frozenset[State] = frozenset(get_args(Finish))

_ENDINGS: dict[State, str] = {
    "completed": "has completed",
    "terminated": "was terminated",
    "preempted": "was preempted, and has not been started again",
    "failed": "has failed",
    "lost": "is lost",
}


def describe_ending(state: State, step: int, reason: str | None) -> str:
    cause = f" ({reason.splitlines()[0]})" if reason else ""
    return f"{_ENDINGS[state]}, at step {step}{cause}"
