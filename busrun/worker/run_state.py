"""A trainer's whole state as a checkpoint's content, and back."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from busrun.checkpoint.content import FOUND, Content
from busrun.checkpoint.files import Checkpoint
from busrun.checkpoint.since import Position
from busrun.data.feed import DataOrder, Feed
from busrun.data.other_loaders import OtherLoaders
from busrun.data.own_position import would_begin_if_asked
from busrun.data.samples import SampleCount
from busrun.found.state import When
from busrun.protocol.messages import Records
from busrun.protocol.records import Mark
from busrun.state.modules import is_unbuilt
from busrun.state.plain import freeze, thaw
from busrun.state.randomness import global_states, restore_global_states
from busrun.state.staging import Staging
from busrun.state.state_adapters import ModuleAdapter
from busrun.torch_compat.objects import version_of
from busrun.worker.features.base import Feature
from busrun.worker.identity import describe_run, differences
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.signals import Signals
from busrun.worker.worker import Worker


@dataclass
class Loop:
    """Which of the script's loops is running: a script may call `epochs`, or `batches` with `until_step`, again."""

    number: int = -1
    limit: int | None = None
    """Its epochs or its `until_step`."""
    kind: Literal["epochs", "batches"] | None = None
    """None while the script is outside it."""


class RunState:
    def __init__(
        self, worker: Worker, driver: LoopDriver, signals: Signals, features: Sequence[Feature], resumable: bool
    ) -> None:
        makes_steps = driver.makes_steps
        self._features = features
        self.worker = worker
        self.data = DataOrder(
            worker.registry.holds,
            resumable,
            lenient=worker.options.resume == "always",
            rank=worker.ranks.rank,
            replaying=signals.leaving_at_once,
            has_found_state=worker.found is not None,
        )
        self.found = worker.found
        if self.found:
            self.found.open(worker.registry, worker.tuning.params)
        self.description = driver.description = driver.description or describe_run(worker.options, worker.registry)
        self.loop = Loop()
        self.changes = 0
        """How many times `set` has been applied."""
        self.returning_to: Checkpoint | None = None
        """Set from a restart or an abort until the loop stands where that checkpoint was made."""
        self.samples = SampleCount()
        self._makes_steps = makes_steps
        self._resumable = resumable or makes_steps
        self._epoch_random: dict[str, Any] | None = None
        self._epoch_groups: dict[str, int] = {}
        self._loop_end_random: dict[str, Any] | None = None
        self._loop_end_versions: list[int] | None = None
        self._other_loaders = OtherLoaders()
        self._is_closed = False
        self._last_update: tuple[int | None, int] = None, 0
        """The id of the optimizer that stepped last, and in which step."""
        self._last_groups: list[dict[str, Any]] = []
        self._thread = threading.get_ident()
        self._hook = None if makes_steps else register_optimizer_step_post_hook(self._note_update)

    def position(self) -> Position:
        return self.worker.progress.step, self.worker.progress.epoch, self.data.feed is not None

    def is_built(self) -> bool:
        return not any(map(is_unbuilt, self.worker.registry.modules.values()))

    def obstacle_to(self, checkpoint: Checkpoint) -> str | None:
        """Why the loop could not find its way back there."""
        if self.loop.kind is None or checkpoint.position["loop"] != self.loop.number:
            return "that checkpoint is from a loop that the script has left."
        if self.loop.kind == "batches" and self.data.feed and isinstance(self.data.feed.loader, Iterator):
            return "its batches come from an iterator, which cannot go back. Pass the loader itself to batches()."
        section = self._found_in(checkpoint)
        return self.found.obstacle_to(section) if self.found and section else None

    def can_rewind(self) -> bool:
        """Whether it can go back within this epoch without the script coming to its `for` line again."""
        assert self.returning_to
        return bool(self.found and self._found_in(self.returning_to) and self.found.can_rewind)

    def share_mark(self) -> None:
        """Only rank 0 has a lineage. The others file their records under its first mark after a capture."""
        worker = self.worker
        if worker.ranks.size > 1:
            worker.recorder.basis = Mark(*worker.ranks.decide("a mark", worker.recorder.mark))

    def updated_in(self, step: int) -> bool:
        """Whether an optimizer stepped, or there is none to go by."""
        return not self.worker.registry.optimizers or self._last_update[1] == step

    def begin_epoch(self) -> None:
        """The epoch's opening code may shuffle. It runs again after a restart, and must then draw the same."""
        if self.found:
            self.found.begin_epoch()
        if self._resumable:
            self._epoch_random = random_states(self.worker)
            self._epoch_groups = {
                key: len(each.value.param_groups) for key, each in self.worker.registry.optimizers.items()
            }

    def open_feed(self, loader: Any, set_epoch: bool) -> Feed:
        """At the batch that the loop has come to."""
        found, progress, has_opening_code = self.found, self.worker.progress, self.loop.kind == "epochs"
        is_found = self.returning_to is not None and self._found_in(self.returning_to) is not None
        if self.returning_to:
            restored = self.restore("feed" if self.returning_to.position["batch"] else "checkpoint", loader)
            loader = restored if has_opening_code else loader
        if found:
            found.begin_feed(loader, has_opening_code)
        reset = functools.partial(self.restore, "feed", loader) if is_found else None
        feed = self.data.open(loader, progress.epoch, progress.batch, set_epoch, reset)
        if is_found and progress.batch:
            # What the loop's body, and not the loader itself, has changed in the loader.
            self._restore_found("checkpoint", lambda: None, loader)
        return feed

    def close_feed(self) -> None:
        self.data.close_feed()
        if self.found:
            self.found.end_feed()

    def skip_loop(self) -> None:
        if self.found and self.returning_to and (section := self._found_in(self.returning_to)):
            self.found.skip_loop(section, self.loop.number)

    def end_loop(self, is_left_early: bool = False) -> None:
        """A final test after the loop, with its draws and its `eval()`, must not affect epochs that are added later."""
        if self._resumable:
            self._loop_end_random, self._loop_end_versions = random_states(self.worker), self._parameter_versions()
            self._pin_modes(True)
        if self.found and not self._is_closed:
            self.found.end_loop(self.loop.number, is_left_early)

    def begin_loop(self, limit: int | None, loader: Any = None) -> None:
        self.loop = Loop(self.loop.number + 1, limit)
        self._loop_end_random = self._loop_end_versions = self._epoch_random = None
        self._pin_modes(False)
        if self.loop.number == 0:
            self._other_loaders.lend_generators()
        if self.found:
            self.found.begin_loop(loader)

    def capture(self, staging: Staging, with_pieces: bool = True, after: str | None = None) -> Content:
        """`after` is "step" or "epoch" if that is done, though the loop has yet to count it."""
        worker, progress = self.worker, dataclasses.replace(self.worker.progress)
        if after == "step":
            progress.step, progress.batch = progress.step + 1, progress.batch + 1
        elif after == "epoch":
            self.close_feed()
            progress.epoch, progress.batch = progress.epoch + 1, 0
        worker.recorder.flush(progress.step, wait=True)
        pieces, found = self._capture_pieces(staging, progress.step, with_pieces)
        undelivered = worker.link.outbox.undelivered() if worker.link else []
        at_loop_end = self._loop_end_versions
        records = [(tuple(each.mark), each.rows, tuple(each.basis or each.mark)) for each in undelivered]
        random, data = self._loop_end_random or random_states(worker), self.data.capture()
        recorded = worker.recorder.capture()
        content: Content = {
            "position": {
                "step": progress.step,
                "epoch": progress.epoch,
                "batch": progress.batch,
                "epoch_length": progress.epoch_length,
                "mid_epoch": self.data.feed is not None,
                "loop": self.loop.number,
                "limit": self.loop.limit,
                "changes": self.changes,
                "changed_after_loop": at_loop_end is not None and at_loop_end != self._parameter_versions(),
            },
            "description": self.description,
            "state": pieces,
            "params": freeze(worker.tuning.params, "params", staging.copy_with_device),
            "rates": dict(worker.tuning.rates),
            "random": freeze(random, "random", staging.copy),
            "epoch_random": freeze(self._epoch_random, "epoch_random", staging.copy),
            "epoch_groups": freeze(self._epoch_groups, "epoch_groups", staging.copy),
            "data": freeze(data, "data", staging.copy),
            "records": freeze(recorded, "records", staging.copy),
            # A kill would take these with it, and no restart would log them again.
            "undelivered": freeze(records, "undelivered", staging.copy),
        }
        sections = {feature.section: feature.capture(staging) for feature in self._features if feature.section}
        return cast(Content, {**content, **sections, FOUND: found})

    def note_waiting_gradients(self, step: int) -> None:
        for piece in self.worker.registry.optimizers.values():
            # The backward pass for a later optimizer may have left gradients in an earlier one's parameters.
            is_used = self._makes_steps or self._last_update == (id(piece.value), step)
            piece.has_used_gradients = is_used and not (self.found and self.found.reads_gradients)

    def return_to(self, checkpoint: Checkpoint) -> None:
        """Restore, and drop what is logged until `arrive`."""
        recorder = self.worker.recorder
        recorder.muted = True
        self.returning_to = checkpoint
        self.restore(None)
        recorder.branch_from(thaw(checkpoint.content["records"]))
        self.data.restore(thaw(checkpoint.content["data"]))

    def restore(self, when: When | None = "checkpoint", loader: Any = None) -> Any:
        """Can be repeated: code of the user's that runs on the way back may have changed anything.

        With no `when`, the script is not yet where its variables belong, and only what is registered is restored.
        Returns the loader to use.
        """
        assert self.returning_to
        worker, progress, content = self.worker, self.worker.progress, self.returning_to.content
        position, is_found = content["position"], self._found_in(self.returning_to) is not None
        # A model may get the checkpoint's layers only from the opening code, or from found state after that.
        restore_pieces = functools.partial(
            worker.registry.restore, content["state"], is_found and when in (None, "epoch")
        )
        if is_found and when:
            loader = self._restore_found(when, restore_pieces, loader)
            if self.found and self.found.is_data_as_before and self._is_unedited():
                self.data.allow_change()
        else:
            restore_pieces()
        worker.tuning.restore(thaw(content["params"]), content["rates"])
        progress.step, progress.epoch, progress.batch = position["step"], position["epoch"], position["batch"]
        progress.filing_step, progress.epoch_length = progress.step, position["epoch_length"]
        self.changes = position["changes"]
        self._epoch_groups, self._last_update = thaw(content["epoch_groups"]), (None, progress.step)
        for key, piece in worker.registry.optimizers.items():
            if piece.has_used_gradients:
                self._last_update = id(piece.value), progress.step
            if when == "epoch" and not is_found and key in self._epoch_groups:
                piece.keep_groups(self._epoch_groups[key])
        self._epoch_random = thaw(content["epoch_random"])
        random = self._epoch_random if when == "epoch" and self._epoch_random else thaw(content["random"])
        restore_global_states(random["global"])
        worker.registry.generators.restore(random["registered"])
        if self.found and when == "epoch":
            self.found.begin_epoch()
        return loader

    def misfits(self, checkpoint: Checkpoint) -> list[str]:
        section = self._found_in(checkpoint)
        return self.worker.registry.misfits(checkpoint.content["state"], section and section["layouts"])

    def arrive(self) -> None:
        self.announce_branch()
        self.returning_to = None
        self.worker.recorder.muted = False

    def announce_branch(self) -> None:
        """From now on, history leaves out what came after the checkpoint."""
        if self.returning_to:
            for mark, rows, *basis in thaw(self.returning_to.content["undelivered"]):
                self.worker.deliver(Records(mark=Mark(*mark), basis=Mark(*[*basis, mark][0]), rows=rows))
        if self.worker.ranks.leads:
            self.worker.deliver(self.worker.recorder.lineage())

    def close(self) -> None:
        self._is_closed = True
        if self._hook:
            self._hook.remove()
        self.data.close()
        self._other_loaders.close()
        self.returning_to = self._epoch_random = self._loop_end_random = None

    def _pin_modes(self, pinned: bool) -> None:
        for piece in self.worker.registry.pieces.values():
            if isinstance(piece, ModuleAdapter):
                piece.pinned_modes = piece.modes() if pinned else None

    def _parameter_versions(self) -> list[int]:
        modules = [each for each in self.worker.registry.modules.values() if not is_unbuilt(each)]
        return [version_of(each) for module in modules for each in module.parameters() if not each.is_inference()]

    def _note_update(self, optimizer: torch.optim.Optimizer, *_hook_arguments: object) -> None:
        if threading.get_ident() == self._thread:
            self._last_update = id(optimizer), self.worker.progress.filing_step
            self._last_groups = optimizer.param_groups

    def _capture_pieces(self, staging: Staging, step: int, with_pieces: bool) -> tuple[dict[str, Any], Any]:
        """What is registered, and what is found."""
        registry, pieces = self.worker.registry, {}

        def capture_registry() -> int | None:
            self.note_waiting_gradients(step)
            idle = [key for key, piece in registry.pieces.items() if self.found and would_begin_if_asked(piece.value)]
            pieces.update(registry.capture(staging, leaving_out=idle) if with_pieces else {})
            modules = [each["saved"] for each in pieces.values() if each["kind"] == ModuleAdapter.kind]
            return sum(len(each["weights"]) for each in modules) if with_pieces else None

        if self.found is None:
            capture_registry()
            return pieces, None
        used = (
            {id(each) for group in self._last_groups for each in group["params"]}
            if self._last_update[1] == step
            else ()
        )
        return pieces, self.found.capture(staging, capture_registry, lambda each: self._makes_steps or id(each) in used)

    def _found_in(self, checkpoint: Checkpoint) -> Any:
        return checkpoint.section(FOUND) if self.found else None

    def _restore_found(self, when: When, restore_pieces: Callable[[], None], loader: Any) -> Any:
        assert self.found and self.returning_to
        self._last_groups = []
        return self.found.restore(self._found_in(self.returning_to), when, self._is_unedited(), restore_pieces, loader)

    def _is_unedited(self) -> bool:
        checkpoint, worker = self.returning_to, self.worker
        assert checkpoint
        edits = differences(checkpoint.content["description"], self.description, "given", "params", "source")
        is_alike = checkpoint.position["limit"] == self.loop.limit and checkpoint.ranks == worker.ranks.size
        return is_alike and not edits and worker.options.resume != "always"


def random_states(worker: Worker) -> dict[str, Any]:
    return {"global": global_states(), "registered": worker.registry.generators.states()}


def last_mark(content: Content) -> Mark:
    return Mark(*thaw(content["records"])["lineage"][-1])
