"""Returning a trainer to a checkpoint: at its start, on `abort`, and for the features that go on from there."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from busrun.checkpoint.files import Checkpoint, read_part
from busrun.checkpoint.lines import Line, Reach, Route, present_line, read_reach, route_past_damage
from busrun.checkpoint.manifest import pins_in
from busrun.checkpoint.since import Since
from busrun.checkpoint.store import CheckpointStore
from busrun.distributed.replicas import settle_buckets
from busrun.gate import NEVER
from busrun.protocol import arguments as commands
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.protocol.lifecycle import Finish
from busrun.protocol.names import new_id
from busrun.protocol.records import Mark
from busrun.worker.command_log import CommandLog
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.offload import Offloading
from busrun.worker.features.pins import loop_label
from busrun.worker.identity import note_leaving
from busrun.worker.kept_files import keeping_files
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.reading import read_together
from busrun.worker.resuming import choose_checkpoint
from busrun.worker.run_state import RunState
from busrun.worker.states import Deferred, GiveUp, GoBack, StopStepping
from busrun.worker.worker import Worker

if TYPE_CHECKING:
    from busrun.worker.features.mirror import Mirror


class GoingBack(Feature):
    def __init__(
        self,
        worker: Worker,
        control: Control,
        driver: LoopDriver,
        state: RunState,
        checkpoints: Checkpoints,
        command_log: CommandLog,
        offloading: Offloading,
        features: Sequence[Feature],
        mirror: "Mirror | None",
    ) -> None:
        self.ended_before: tuple[Finish, str | None] | None = None
        """How and why this run had ended, unless it is to be continued regardless."""
        self._worker, self._ranks, self._mode = worker, worker.ranks, worker.options.resume
        self._control, self._driver, self._state, self._features = control, driver, state, features
        self._checkpoints, self._command_log, self._offloading = checkpoints, command_log, offloading
        self._mirror = mirror
        self._start: Checkpoint | None = None
        self._kept_files: contextlib.ExitStack | None = None

    def choose_start(self) -> None:
        """Before any feature opens, since starting over puts their files aside."""
        self._start = carried = self._driver.carried
        if self._ranks.size > 1:
            settle_buckets(self._worker.registry.modules.values())
        store = self._checkpoints.take_directory()
        if self._mirror:
            self._mirror.fetch(store)
        if store and (not carried or self._mode == "never"):
            stored = read_together(self._worker, lambda: self._choose(store))
            self._start = carried or stored
            if self._mode != "never":
                self._read_commands(has_checkpoint=stored is not None)

    def open(self) -> None:
        checkpoint, self._start, carried = self._start, None, self._driver.carried
        if checkpoint is None:
            self._state.announce_branch()
            self._state.share_mark()
        else:
            self._return_to(checkpoint, None)
            self._note_earlier_ending(checkpoint)
            if not (carried or checkpoint.outcome):
                self._driver.note_restart()
        self._command_log.open()
        # At once, it shows that the state can be saved, and gives abort somewhere to return to.
        if checkpoint is None or carried or self._mode == "always" or checkpoint.ranks != self._ranks.size:
            self._checkpoints.want_one()

    def close(self, wait: bool) -> None:
        self.put_files_back()
        note_leaving(self._worker.registry, self._state.description)
        self._state.close()
        if self._control.returning_to:
            self._control.send(GiveUp())

    def reopen(self) -> None:
        self.forget_earlier_ending()
        # Until then, a restart would take the run for completed.
        self._checkpoints.want_one()

    def keep_files(self, changed_before: float = math.inf) -> None:
        """From code that an earlier process has been through, until `put_files_back`."""
        saver, bus = self._checkpoints.saver, self._worker.options.bus
        if saver and self._kept_files is None:
            own = [saver.store.path.resolve(), *([bus.directory.path.resolve()] if bus and bus.directory else [])]
            self._kept_files = contextlib.ExitStack()
            store = saver.store.path / f"kept-files-{self._ranks.rank}"
            self._kept_files.enter_context(keeping_files(store, own, changed_before))

    def put_files_back(self) -> None:
        if kept := self._kept_files:
            self._kept_files = None
            kept.close()

    def read_end_of_loop(self, number: int) -> Checkpoint | None:
        """If that was pinned."""
        saver, label = self._checkpoints.saver, loop_label(number)

        def read() -> Checkpoint | None:
            return self._read(label) if saver and label in pins_in(saver.store.path) else None

        return read_together(self._worker, read)

    def forget_earlier_ending(self) -> None:
        self.ended_before = None
        if self._command_log.since.terminated is not None:
            self._command_log.note_ending(None)

    def handlers(self) -> Handlers:
        return {commands.Abort: self._abort}

    def find(self, choose: Callable[[Reach], Route]) -> Route:
        """All ranks call it, and rank 0 chooses."""
        saver = self._checkpoints.saver
        if saver is None:
            raise BusrunError("it has no checkpoint directory")
        # The writer prunes when it is done.
        saver.wait()

        def decide() -> str:
            return choose(read_reach(saver.store.path, self._present_line())).to_json()

        return Route.from_json(self._ranks.decide("the way back", decide))

    def go(self, route: Route, command: str | None = None, is_retry: bool = False) -> str:
        """To the route's start, with the loop to unwind next. Returns the name under which the present is kept.

        For a retry, all commands stay, the present is not kept, and the start's files have been checked.
        """
        checkpoints, saver = self._checkpoints, self._checkpoints.saver
        assert saver
        stored = self._read_together(Path(route.start), is_checked=is_retry)
        checkpoint = self._ranks.together("going back", lambda: self._checked(stored))
        # The user's code runs on the way back, and expects its model on the GPU.
        self._offloading.bring_back()
        step = NEVER if is_retry else route.step
        since = route.line.since.up_to(step, route.serial, checkpoint.position["changes"])
        left_at = saver.go_back(route, since, None if is_retry else checkpoints.capture_run, self._present_line)
        if (moved := saver.store.path / Path(route.start).name) != Path(route.start):
            # It has come back from the discarded ones, and its shards are read by their path.
            checkpoint = self._read_together(moved, is_checked=True)
        self._turn_to(checkpoint, since, command or new_id())
        return left_at

    def retry(self, step: int) -> None:
        """To a checkpoint that is whole and finite, from which the loop comes to `step` as it did before."""
        choose = functools.partial(Reach.route_with_commands, step=step, is_finite=True)
        self.go(self.find(functools.partial(route_past_damage, choose=choose)), is_retry=True)

    def _choose(self, store: CheckpointStore) -> Checkpoint | None:
        def at_or_before(step: int) -> Checkpoint | None:
            steps = [each.step for each in store.entries() if each.step <= step]
            return self._read(steps[-1]) if steps else None

        head = choose_checkpoint(store, self._mode, self._state)
        return self._driver.choose(head, at_or_before)

    def _read(self, place: int | str) -> Checkpoint:
        saver = self._checkpoints.saver
        assert saver
        return saver.read(saver.find(place).path)

    def _read_together(self, path: Path, is_checked: bool) -> Checkpoint:
        saver = self._checkpoints.saver
        assert saver
        checkpoint = read_together(
            self._worker, lambda: read_part(path, 0, self._ranks.size) if is_checked else saver.read(path)
        )
        assert checkpoint
        return checkpoint

    def _present_line(self) -> Line:
        assert self._checkpoints.saver
        worker, path = self._worker, self._checkpoints.saver.store.path
        lineage = [Mark(*each) for each in worker.recorder.capture()["lineage"]]
        return present_line(path, worker.progress.step, self._command_log.since, lineage)

    def _read_commands(self, has_checkpoint: bool) -> None:
        self._command_log.read()
        # Only a model with lazy layers takes a `set` before it has a checkpoint.
        if has_checkpoint or not self._state.is_built():
            return
        if (reason := self._command_log.since.terminated) is not None and self._mode == "auto":
            raise BusrunError(
                f"this run was terminated ({reason}), and has no checkpoint to continue from. "
                f"To train it, {START_OVER}."
            )
        self._command_log.forget()

    def _note_earlier_ending(self, checkpoint: Checkpoint) -> None:
        if self._mode != "auto":
            self.forget_earlier_ending()
        elif (reason := self._command_log.since.terminated) is not None:
            self.ended_before = "terminated", reason
        elif checkpoint.outcome:
            self.ended_before = checkpoint.outcome, checkpoint.reason

    def _return_to(self, checkpoint: Checkpoint, command: str | None) -> None:
        self._control.send(GoBack(checkpoint, command))
        self._state.return_to(checkpoint)
        for feature in self._features:
            feature.restore(checkpoint, is_start=command is None)
        self._state.share_mark()

    def _abort(self, command: QueuedCommand, abort: commands.Abort) -> Deferred:
        stop = StopStepping("abort", self._worker.progress.step)
        if saver := self._checkpoints.saver:
            route = self.find(lambda reach: reach.route_from(saver.find(abort.to, before_commands=True)))
            self.go(route, command=command.id)
        else:
            point = self._checkpoints.restore_point
            checkpoint = self._ranks.together("abort", lambda: self._checked(point.read(abort.to)))
            self._offloading.bring_back()
            self._turn_to(checkpoint, self._command_log.since.up_to(0, 0, checkpoint.position["changes"]), command.id)
        self._control.send(stop)
        if not command.is_local:
            reason = f"it was aborted to step {self._worker.progress.step} by {command.by}"
            self._control.hold(reason, "abort", replaces=True)
        return Deferred()

    def _turn_to(self, checkpoint: Checkpoint, since: Since, command: str) -> None:
        self._command_log.since = since
        try:
            self._return_to(checkpoint, command)
        except BusrunError as error:
            # No refusal, since the checkpoint is the head by now.
            raise RuntimeError(f"it could not go back to step {checkpoint.step}. Start it again.") from error
        if checkpoint.outcome:
            # It was continued past that ending, and a restart must not find it ended again.
            self._checkpoints.want_one()
        self._worker.gate.attention = True

    def _checked(self, checkpoint: Checkpoint) -> Checkpoint:
        problems = [self._state.obstacle_to(checkpoint), *self._state.misfits(checkpoint)]
        if problem := next(filter(None, problems), None):
            raise BusrunError(f"it cannot go back to step {checkpoint.step}: {problem}")
        return checkpoint
