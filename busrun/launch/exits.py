"""What a worker's exit means, and what `busrun run` exits with. It goes by codes and fields, never by words."""

import signal
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from busrun.protocol.errors import UsageError
from busrun.protocol.snapshot import Snapshot


class Exit(NamedTuple):
    kind: Literal["ended", "preempted", "failed"]
    code: int
    """As a shell gives it."""


def judge_exit(code: int, snapshot: Snapshot | None, sent: Collection[int]) -> Exit:
    """`code` is negative for a signal that killed the process. `sent` are the signals that its launcher gave it."""
    code, state = 128 - code if code < 0 else code, snapshot.state if snapshot else None
    received = snapshot.signal if snapshot else None
    if snapshot and snapshot.forced:
        return Exit("ended", 0)
    if state == "failed":
        return Exit("failed", code or 1)
    if code == 0:
        # The script's own handler may exit so, and the run is unfinished all the same.
        return Exit("preempted", 128 + received) if state == "preempted" and received else Exit("ended", 0)
    if signal.SIGINT in sent and not (snapshot and snapshot.has_attached):
        # Python's own start, and many an import, turn a KeyboardInterrupt into another error.
        return Exit("preempted", 128 + signal.SIGINT)
    # A job that has interrupted itself leaves as if on SIGTERM, and a script may raise KeyboardInterrupt.
    expected = {*sent, received, *((signal.SIGTERM, signal.SIGINT) if state == "preempted" else ())}
    return Exit("preempted" if code - 128 in expected else "failed", code)


def exit_code_of_run(exits: Sequence[Exit], own_signal: int | None) -> int:
    if failures := {each.code for each in exits if each.kind == "failed"}:
        return UsageError.exit_code if failures == {UsageError.exit_code} else 1
    if own_signal is not None:
        return 128 + own_signal
    return next((each.code for each in exits if each.kind == "preempted"), 0)
