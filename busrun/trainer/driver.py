"""Running a loop that can hand its thread back, and letting any thread ask things of it."""

import atexit
import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from busrun.found.state import FoundState
from busrun.gate import NEVER
from busrun.protocol.errors import BusrunError, UsageError
from busrun.state.randomness import global_states, randomness_kept, restore_global_states
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.options import Options
from busrun.worker.session import Session

Result = TypeVar("Result")
Loop = Generator[None, None, None]

# Parked loops that hold a name on a bus or a checkpoint directory, by that place.
_parked: dict[Hashable, "Driver"] = {}
_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class Driver(LoopDriver):
    makes_steps = True

    def __init__(
        self,
        fire: Callable[[str], None],
        surroundings: Callable[[], contextlib.AbstractContextManager[None]],
        at_safe_point: Callable[[], None],
        scorer: Callable[[str, int], Callable[[], object] | None],
    ) -> None:
        """`surroundings` is entered whenever the loop runs: a generator must not yield inside a `with` of torch's."""
        super().__init__()
        self.loop: Loop | None = None
        self.session: Session | None = None
        self.found: FoundState | None = None
        """It outlasts a run, since the next one goes on with what this one has changed."""
        self._at_safe_point, self._scorer = at_safe_point, scorer
        self.is_at_safe_point = False
        self._fire = fire
        self._surroundings = surroundings
        self._lock = threading.Condition()
        self._is_running = False
        """Whether `_thread` is in `run()`, and does not merely serve a request."""
        self._thread: threading.Thread | None = None
        self._requests: collections.deque[tuple[Callable[[], object], bool]] = collections.deque()
        self._random: dict[str, Any] | None = None
        self._refusal: BusrunError | None = None
        self._hook_error: BusrunError | None = None
        self._has_fired_interrupt = False
        """And not yet "resume"."""
        _drivers.add(self)

    @property
    def is_on_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        with self._lock:
            while self._thread:
                if self._is_running or self.is_on_this_thread:
                    raise UsageError("run() is under way already. From a hook or another thread, interrupt() ends it.")
                self._lock.wait()
            self._thread, self._is_running, self.asked.park = threading.current_thread(), True, None
        with self._letting_go():
            yield

    def advance(self) -> None:
        """Run the loop until it parks or ends."""
        assert self.loop
        try:
            with self._surroundings():
                if self.session and self._random:
                    restore_global_states(self._random)
                    self.session.signals.install()
                next(self.loop)
                self._random = global_states()
        except BaseException as error:
            self._forget_loop()
            if not isinstance(error, StopIteration):
                raise
        if session := self.session:
            # The script has its thread back, and Ctrl-C with it.
            session.signals.release()
            _parked.update(dict.fromkeys(_places(session.worker.options), self))
            if session.signals.received:
                self.advance()
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def interrupt(self) -> None:
        with self._lock:
            if self._is_running:
                self.asked.park = self.asked.park or "it was interrupted by its script"
        self._knock()

    def request(self, function: Callable[[], object], is_abort: bool = False) -> None:
        """Have it run at the next safe point, or now if the loop is not running. Does not wait for another thread."""
        with self._lock:
            self._requests.append((function, is_abort))
            is_idle, self._thread = self._thread is None, self._thread or threading.current_thread()
        self._knock()
        if is_idle:
            with self._letting_go():
                pass

    def call(self, function: Callable[[], Result]) -> Result:
        """As `request`, but waits for the result. On the loop's own thread there is no waiting, so it runs at once."""
        if self.is_on_this_thread:
            return function()
        future: Future[Result] = Future()

        def fulfil() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
                if not isinstance(error, Exception):
                    raise

        self.request(fulfil)
        return future.result()

    def leave(self, reason: str) -> None:
        """End a parked loop as a preemption would. For the thread that drives."""
        if self.loop:
            self.asked.leave, self.asked.park_at = reason, NEVER
            with randomness_kept():
                self.advance()

    def make_room(self, options: Options) -> None:
        """A notebook cell that runs again makes a new Trainer, and the one before may still hold its place."""
        for other in {_parked[place] for place in _places(options) if place in _parked}:
            other._give_way("another run in its process took its place")

    # What the safe point calls

    def has_requests(self) -> bool:
        return bool(self._requests)

    def serve_requests(self) -> None:
        while self._requests and not self.asked.command:
            with self.aside():
                self._requests.popleft()[0]()

    def catch_up_to_abort(self) -> None:
        self._at_safe_point()
        if any(is_abort for _, is_abort in list(self._requests)):
            self.serve_requests()

    def note_refusal(self, error: BusrunError) -> None:
        # Raised once the loop has parked, so that it does not fail the run.
        self._refusal, self.asked.park = error, f"its script's {error}"

    def note_restart(self) -> None:
        self._has_fired_interrupt = True

    def note_hold(self, holds: bool) -> bool:
        if holds == self._has_fired_interrupt:
            return False
        self._has_fired_interrupt = holds
        try:
            with self.aside():
                self._fire("interrupt" if holds else "resume")
        except BusrunError as error:
            self._hook_error = error
            raise
        return True

    def has_raised(self, error: BusrunError) -> bool:
        return error is self._hook_error

    def scorer(self, split: str, steps: int) -> Callable[[], object] | None:
        return self._scorer(split, steps)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For the user's code at a safe point, which an unbroken run would not have run."""
        before, self.is_at_safe_point = self.is_at_safe_point, True
        try:
            with randomness_kept():
                yield
        finally:
            self.is_at_safe_point = before

    @contextlib.contextmanager
    def _letting_go(self) -> Iterator[None]:
        """Whatever was requested while this thread drove is done before another may."""
        try:
            yield
        finally:
            self._finish_requests()

    def _finish_requests(self) -> None:
        with self._lock:
            if not self._requests:
                self._thread, self._is_running = None, False
                self._lock.notify_all()
                return
        with self._letting_go():
            if not self.session:
                self._requests.popleft()[0]()
                return
            with randomness_kept():
                with self._surroundings():
                    self.serve_requests()
                # Only then, since it takes all ranks.
                if self.asked.command or self.asked.leave or self.asked.end is not None:
                    self.asked.park = self.asked.park or "it was interrupted by its script"
                    self.advance()

    def _give_way(self, reason: str) -> None:
        def ask() -> None:
            self.asked.leave = reason if self.loop else None

        # One that another thread has set going again keeps its place.
        if self._thread is None:
            self.request(ask)

    def _forget_loop(self) -> None:
        self.loop = self.session = self._random = self._hook_error = None
        self.asked.end = self.asked.leave = self.asked.command = None
        self.asked.park_at, self._has_fired_interrupt = NEVER, False
        for place in [place for place, driver in _parked.items() if driver is self]:
            del _parked[place]

    def _knock(self) -> None:
        if session := self.session:
            session.worker.gate.knock()


def _places(options: Options) -> list[Hashable]:
    directory = options.checkpoint_directory() if options.role == "trainer" else None
    return [place for place in (options.bus and (options.bus.given_file, options.name), directory) if place]


# A child that ends must not run its parent's loops.
os.register_at_fork(after_in_child=_drivers.clear)


@atexit.register
def _leave_all() -> None:
    for driver in list(_drivers):
        driver._give_way("its script ended while it was interrupted")
