"""Giving a command, and saying what became of it."""

import contextlib
import numbers
import time
from collections.abc import Iterable, Sequence

from busrun.client.session import Deadline, Session
from busrun.protocol.arguments import Arguments, to_wire
from busrun.protocol.errors import BusrunError, NoCoordinator, TimedOut, UsageError
from busrun.protocol.lifecycle import STATES, Fate, State
from busrun.protocol.messages import MOST_GLOBS, MOST_NAMES, Command, Outcome, Progress, Reply, Wait, Withdraw
from busrun.protocol.model import is_unicode
from busrun.protocol.names import is_glob, listing, new_id
from busrun.protocol.ranks import label_of
from busrun.protocol.snapshot import Snapshot
from busrun.transport.channel import Channel

Target = str | Iterable[str]

# The coordinator answers a time-out itself, after giving workers a second to take the command back.
_ANSWER_SECONDS = 3.0

_FATES: dict[Fate, str] = {
    "applied": "applied",
    "refused": "refused",
    "withdrawn": "withdrawn, and will not be applied",
    "pending": "still pending, and may yet be applied",
    "unknown": "fate unknown, so check with `busrun status`",
}


def patterns(target: Target) -> list[str]:
    given = [target] if isinstance(target, str) or not isinstance(target, Iterable) else list(target)
    if not given or not all(
        isinstance(pattern, str) and 0 < len(pattern) <= 256 and is_unicode(pattern) for pattern in given
    ):
        raise UsageError(f"a target is a worker's name, a glob such as 'site-*', or a list of those, not {target!r}.")
    if len(given) > MOST_NAMES or sum(map(is_glob, given)) > MOST_GLOBS:
        raise UsageError(
            f"a target has at most {MOST_NAMES:,} names, of which {MOST_GLOBS} may be globs. Use a wider glob."
        )
    return [str(pattern) for pattern in given]


def give(
    session: Session, name: str, target: Target, arguments: Arguments, deadline: Deadline, any_will_do: bool = False
) -> list[Outcome]:
    """Return once every worker has applied the command. Otherwise raise, naming each one's fate."""
    command_id, names, args = new_id(), patterns(target), to_wire(arguments)
    pinned: dict[str, str] | None = None
    first_sent, attempts = 0.0, 0

    def hear(progress: Progress) -> None:
        nonlocal pinned
        pinned = progress.pinned
        if progress.text:
            session.tell(progress.text)

    def exchange(channel: Channel) -> Reply:
        nonlocal pinned, first_sent, attempts
        first_sent, attempts = first_sent or time.monotonic(), attempts + 1
        age = time.monotonic() - first_sent
        attempt = Command(
            id=command_id, name=name, target=names, args=args, timeout=deadline.left(), pinned=pinned, age=age
        )
        # From now on it may have been applied, and any further attempt says so.
        pinned = pinned or {}
        try:
            return channel.ask(attempt, hear, deadline.left_plus(_ANSWER_SECONDS))
        except KeyboardInterrupt:
            with contextlib.suppress(BusrunError):
                reply = channel.ask(Withdraw(id=command_id), timeout=_ANSWER_SECONDS)
                session.tell(f"{name} was cancelled. {describe_fates(reply.outcomes)}")
            raise

    try:
        reply = session.attempt(exchange, deadline)
        while deadline.left() != 0 and attempts > 1 and all(each.fate == "withdrawn" for each in reply.outcomes):
            # Only because this client's connection broke. That id will never be applied, so another can.
            command_id, attempts = new_id(), 0
            reply = session.attempt(exchange, deadline)
    except NoCoordinator as error:
        if pinned is None:
            raise
        kind = TimedOut if deadline.left() == 0 else NoCoordinator
        raise kind(f"{error} {name} had been sent: it was applied already or is still pending; check status.") from None
    if (any if any_will_do else all)(outcome.fate == "applied" for outcome in reply.outcomes):
        return reply.outcomes
    if reply.timed_out and deadline.left() == 0:
        raise TimedOut(f"{name} timed out after {deadline.timeout:g} s. {describe_fates(reply.outcomes)}")
    raise BusrunError(f"{name} failed. {describe_fates(reply.outcomes)}")


def describe_fates(outcomes: Sequence[Outcome]) -> str:
    groups: dict[str, list[str]] = {}
    for outcome in outcomes:
        cause = f": {outcome.message.rstrip('.')}" if outcome.message and outcome.fate != "applied" else ""
        groups.setdefault(f"{_FATES[outcome.fate]}{cause}", []).append(label_of(outcome.snapshot))
    return " ".join(f"On {listing(workers)}: {fate}." for fate, workers in groups.items())


def wait(session: Session, target: Target, step: int | None, state: State | None, deadline: Deadline) -> list[Snapshot]:
    if state is not None and state not in STATES:
        raise UsageError(f"there is no state {state!r}; the states are {', '.join(STATES)}.")
    if step is not None and not (isinstance(step, numbers.Integral) and 0 <= int(step) < 2**63):
        raise UsageError(f"a step is a whole number, 0 or more, not {step!r}.")
    request_id, names = new_id(), patterns(target)

    def exchange(channel: Channel) -> Reply:
        request = Wait(id=request_id, target=names, step=step, state=state, timeout=deadline.left())
        return channel.ask(request, session.hear, deadline.left_plus(_ANSWER_SECONDS))

    return session.attempt(exchange, deadline).snapshots
