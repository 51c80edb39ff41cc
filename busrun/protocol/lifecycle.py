"""A worker's states, and what each command means in each of them."""

from collections.abc import Collection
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

_SHARED = ("interrupt", "resume", "step", "terminate", "abort", "set", "call", "stack", "weights", "load_weights")
FOR_SITES = ("enlist", "round", "score_global", "dismiss")
COMMANDS: dict[Role, tuple[str, ...]] = {
    "trainer": (*_SHARED, "checkpoint", *FOR_SITES),
    "evaluator": (*_SHARED, "evaluate"),
}

# What is already true of a worker that has ended, and so succeeds without reaching it.
_ALREADY_DONE: dict[State, tuple[str, ...]] = {"completed": ("terminate",), "terminated": ("terminate",)}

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


def is_already_done(command: str, state: State) -> bool:
    return command in _ALREADY_DONE.get(state, ())


def cannot_obey(command: str, role: Role, offered: Collection[str]) -> str | None:
    if command in offered:
        return None
    if command in FOR_SITES:
        # The user has said `federate`, and knows nothing of its orders.
        return f"this {role} cannot be a site of `federate`"
    return f"this {role} does not take {command!r}; it takes {', '.join(sorted(set(offered) - set(FOR_SITES)))}"
