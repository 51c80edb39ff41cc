"""Writing checkpoints behind the loop's back, and knowing when the next is due."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from busrun.checkpoint.content import Content
from busrun.checkpoint.files import CannotCapture, CannotWrite, Checkpoint, Enclose, Occasion, read_checkpoint
from busrun.checkpoint.lines import Line, Route
from busrun.checkpoint.manifest import Damaged, Entry, find_pin, is_after_command
from busrun.checkpoint.since import Since
from busrun.checkpoint.store import CheckpointStore
from busrun.gate import NEVER
from busrun.notices import say, warn
from busrun.protocol.errors import BusrunError
from busrun.protocol.settings import GRACE_VARIABLE, parse_duration
from busrun.state.kept_buffers import KeptBuffers
from busrun.state.staging import Staging

_TORCHRUNS_GRACE_SECONDS = 30
_WATCH_SECONDS = 0.75

Result = TypeVar("Result")
Capture = Callable[[Staging], Content]
Written = Callable[[Path | CannotWrite], None]


def capture_patiently(capture: Callable[[], Result], is_first: bool) -> Result:
    """It runs the user's `state_dict`s, which may fail once. That must not cost a preemption its checkpoint."""
    has_failed = False
    while True:
        try:
            return capture()
        except CannotWrite:
            raise
        except BusrunError as error:
            # A run whose state cannot be saved at all should not begin.
            if is_first:
                raise
            raise CannotCapture(str(error).rstrip(".")) from error
        except Exception as error:
            cause = "".join(traceback.format_exception_only(error)).strip()
            if has_failed:
                raise CannotCapture(f"cannot write a checkpoint, since reading the state raised {cause}") from error
            say(
                f"reading the state for a checkpoint failed, and is tried once more:\n{traceback.format_exc().rstrip()}"
            )
            has_failed = True


class Saver:
    """One write at a time, since each uses the same buffers."""

    def __init__(self, store: CheckpointStore, every: int | str | None, knock: Callable[[], None]) -> None:
        self.store = store
        self._steps = every if isinstance(every, int) else None
        self._seconds = parse_duration(every) if isinstance(every, str) else None
        self._knock = knock
        self._staging = KeptBuffers()
        self._writer: threading.Thread | None = None
        self._timer: threading.Timer | None = None
        self._timer_lock = threading.Lock()
        self._wanted = self._has_warned = False
        self._last_step = self._saving_step = 0
        self.has_lost_all = False
        """Whether its checkpoints have been deleted since it wrote the last."""
        self._closing = threading.Event()
        self._retry_step = NEVER

    def watch(self) -> None:
        """On rank 0: ask for a checkpoint when all have been deleted, since the next may be a long time off."""

        def look() -> None:
            seen = [False]
            while not self._closing.wait(_WATCH_SECONDS):
                with contextlib.suppress(BusrunError, OSError):
                    is_emptied = self.store.is_emptied()
                    # Twice, so that the deletion is over.
                    seen = [*seen[-2:], is_emptied]
                    if seen == [False, True, True]:
                        self.has_lost_all = True
                        self._knock()

        threading.Thread(target=look, name="busrun-watch", daemon=True).start()

    def want_one(self) -> None:
        self._wanted = True
        self._knock()

    def continue_from(self, step: int) -> None:
        self._last_step, self._saving_step, self._retry_step = step, step, NEVER
        self._restart_timer()

    def skip(self, step: int) -> None:
        """The one that is due has failed before it came here."""
        self._wanted = self.has_lost_all = False
        self.continue_from(step)

    def try_again_at(self, step: int) -> None:
        self._retry_step = step

    def lend_buffers(self) -> Staging:
        """Until they are given back, a checkpoint makes new ones."""
        self.wait()
        lent, self._staging = self._staging, KeptBuffers()
        return lent

    def take_back(self, buffers: Staging) -> None:
        buffers.finish()
        if isinstance(buffers, KeptBuffers):
            self._staging = buffers

    def is_due(self, step: int) -> bool:
        return step >= self.next_due()

    def next_due(self) -> int:
        if self._wanted or self.has_lost_all:
            return 0
        multiples = ((self._last_step // each + 1) * each for each in (self._steps, self.store.keep_every) if each)
        return min(min(multiples, default=NEVER), self._retry_step)

    def capture(self, capture: Capture) -> Content:
        self.wait()
        try:
            return capture(self._staging)
        finally:
            self._staging.finish()

    def save(
        self,
        capture: Capture,
        after: threading.Event,
        written: Written,
        occasion: Occasion,
        enclose: Enclose | None = None,
    ) -> None:
        """Returns once the state is copied. `written` is called on the writer's thread."""
        content, large = self.capture(capture), self._staging.large
        self._saving_step, self.has_lost_all = content["position"]["step"], False
        # A stream of commands must not put off the checkpoints that an abort goes back to.
        if not occasion.after_command:
            self._stop_timer()
            self._wanted, self._last_step, self._retry_step = False, self._saving_step, NEVER

        def write() -> None:
            result: Path | CannotWrite
            after.wait()
            try:
                began = time.monotonic()
                result = self.store.add(content, large, occasion, enclose)
                self._mind_grace_period(time.monotonic() - began)
            except CannotWrite as error:
                result = error
            except Exception as error:
                # Someone may be waiting to hear how this went.
                result = CannotWrite(f"cannot write a checkpoint: {error!r}")
            # Timed from the end, so that a slow disk cannot have the loop do nothing but wait for it.
            if not occasion.after_command:
                self._restart_timer()
            written(result)

        # A daemon, so that a second Ctrl-C does not wait for it. What it leaves is cleared at the next start.
        self._writer = threading.Thread(target=write, name="busrun-checkpoint", daemon=True)
        self._writer.start()

    def go_back(self, route: Route, since: Since, capture: Capture | None, line: Callable[[], Line]) -> str:
        """Returns the name under which the present state is kept, if there is a way to `capture` it."""
        name = self.store.keep_aside(self.capture(capture), self._staging.large) if capture else ""
        # The line is read once the present state's last records have gone out.
        self.store.go_back(route, since, line, name)
        # The checkpoint's pages are about to be read, and take the room of the buffers.
        self._staging = KeptBuffers()
        return name

    def steps(self) -> list[int]:
        """Of its checkpoints, one that is being written included."""
        return [*(entry.step for entry in self.store.entries()), self._saving_step]

    def find(self, place: int | str | None, before_commands: bool = False) -> Entry:
        """The checkpoint at that step or with that label, or the last."""
        self.wait()
        entries = self.store.entries()
        if isinstance(place, str):
            return find_pin(self.store.path, place)
        chosen = [entry for entry in entries if place is None or entry.step == place]
        if not chosen:
            steps = ", ".join(map(str, sorted({entry.step for entry in entries})))
            raise BusrunError(
                f"there is no checkpoint at step {place}; there are ones at: {steps}"
                if steps
                else "it has no checkpoint yet"
            )
        return ([each for each in chosen if before_commands and not is_after_command(each)] or chosen)[-1]

    def read(self, path: Path) -> Checkpoint:
        try:
            return read_checkpoint(path)
        except Damaged as error:
            raise BusrunError(f"the checkpoint {path} is damaged: {error}. Choose an older one with --to.") from None

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def bookmark(self) -> Callable[[], None]:
        """A function by which another thread can wait for the write that is under way now."""
        return self._writer.join if self._writer else lambda: None

    def close(self) -> None:
        self._closing.set()
        self._stop_timer()
        self._staging = KeptBuffers()
        self.store.close()

    def _mind_grace_period(self, seconds: float) -> None:
        is_settable = torch.__version__ >= "2.12"
        grace = float((is_settable and os.environ.get(GRACE_VARIABLE)) or _TORCHRUNS_GRACE_SECONDS)
        if "TORCHELASTIC_RUN_ID" in os.environ and seconds > grace / 3 and not self._has_warned:
            self._has_warned = True
            warn(
                f"a checkpoint took {seconds:.0f} s, and torchrun kills its ranks {grace:g} s after a signal. "
                f"Start it with {'' if is_settable else 'torch 2.12 or later and '}{GRACE_VARIABLE}=3600, "
                "so that it cannot cut a save off."
            )

    def _stop_timer(self) -> None:
        with self._timer_lock:
            if self._timer:
                self._timer.cancel()

    def _restart_timer(self) -> None:
        self._stop_timer()
        with self._timer_lock:
            if self._seconds and not self._closing.is_set():
                self._timer = threading.Timer(self._seconds, self.want_one)
                self._timer.name, self._timer.daemon = "busrun-timer", True
                self._timer.start()
