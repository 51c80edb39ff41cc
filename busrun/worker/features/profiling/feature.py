"""The command. While it lasts, each step is followed by a safe point, whose own time is not counted."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from busrun.checkpoint.files import Checkpoint
from busrun.gate import NEVER
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Message, Withdraw
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.profiling.recording import Recording, check_is_free
from busrun.worker.requests import RankRequests
from busrun.worker.states import Deferred, Ending
from busrun.worker.worker import Worker


class _Request(Struct):
    command: str
    first: int
    last: int
    recording: Recording
    is_withdrawn: bool = False


class Profiling(Feature):
    def __init__(self, worker: Worker, control: Control) -> None:
        self._worker, self._control, self._progress = worker, control, worker.progress
        self._request: _Request | None = None
        self._span_began_at = 0

    def handlers(self) -> Handlers:
        return {commands.Profile: self._profile}

    def can_begin(self, arguments: commands.Arguments) -> bool:
        return not (self._request and isinstance(arguments, commands.Profile))

    def hear(self, message: Message) -> bool:
        request = self._request
        if request and isinstance(message, Withdraw) and message.id == request.command:
            request.is_withdrawn = True
            self._worker.gate.knock()
            return True
        return False

    def next_due(self) -> int:
        return self._progress.step + 1 if self._request else NEVER

    def reach_safe_point(self) -> None:
        if self._request:
            self._request.recording.end_span(is_step=self._progress.step > self._span_began_at)

    def leave_safe_point(self) -> None:
        if self._request:
            self._span_began_at = self._progress.step
            self._request.recording.begin_span()

    def watch_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._request.recording.timed(batches) if self._request else batches

    def settle(self, requests: RankRequests) -> None:
        if (request := self._request) is None:
            return
        own = [request.is_withdrawn, request.recording.has_given_way, self._progress.step >= request.last]
        is_withdrawn, has_given_way, is_done = map(any, zip(*self._worker.ranks.gather("a profile", own), strict=True))
        if has_given_way:
            self._give_up("its script started a profiler of its own")
        elif is_done:
            self._finish(request)
        elif is_withdrawn:
            self._stop_together()
            self._worker.answer(request.command, "withdrawn", "the profiler has been stopped")
        elif self._control.held or requests.park:
            self._give_up("it was held")

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        self._give_up("it went back to a checkpoint")

    def begin_saving_end(self, ending: Ending) -> None:
        self._give_up(f"it ended as {ending.state}")

    def close(self, wait: bool) -> None:
        self._stop()

    def _profile(self, command: QueuedCommand, profile: commands.Profile) -> Deferred:
        worker, step = self._worker, self._progress.step
        if self._control.held:
            raise BusrunError(f"it holds, and so makes no steps. First: busrun resume {worker.options.name}")

        def start() -> None:
            check_is_free()
            self._request = _Request(command.id, step, step + profile.steps, Recording(bool(worker.devices)))

        try:
            worker.ranks.together("a profile's start", start)
        except BusrunError:
            self._stop()
            raise
        self._span_began_at = step
        return Deferred()

    def _finish(self, request: _Request) -> None:
        self._stop_together()
        steps = max(self._progress.step - request.first, 1)
        try:
            result = self._worker.ranks.together(
                "a profile's end", lambda: request.recording.write(self._path_of(request), steps)
            )
        except BusrunError as error:
            self._control.refuse(request.command, str(error))
        else:
            self._control.acknowledge(request.command, result)

    def _path_of(self, request: _Request) -> Path:
        options = self._worker.options
        directory = options.bus and options.bus.directory
        home = directory.path if directory else options.prepare_checkpoint_directory()
        # An id comes from the wire.
        serial = request.command.encode().hex()[:8]
        return home / "profiles" / f"{options.name}-step-{request.first}-{serial}-rank-{self._worker.ranks.rank}.json"

    def _give_up(self, then: str) -> None:
        if request := self._request:
            self._stop_together()
            made = max(self._span_began_at, self._progress.step) - request.first
            text = f"it made {made} of the {request.last - request.first} steps, and then {then}"
            self._control.refuse(request.command, text)

    def _stop_together(self) -> None:
        self._worker.ranks.finish_collectives()
        self._stop()

    def _stop(self) -> None:
        request, self._request = self._request, None
        if request:
            request.recording.stop()
