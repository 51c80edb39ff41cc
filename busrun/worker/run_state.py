"""A trainer's whole state as a checkpoint's content, and back."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from msgspec import structs

from busrun.checkpoint.content import FOUND, Content
from busrun.checkpoint.files import Checkpoint
from busrun.checkpoint.since import Position
from busrun.data.loader_order import LoaderOrder
from busrun.data.other_loaders import OtherLoaders
from busrun.data.own_position import would_begin_if_asked
from busrun.data.passes import Passes
from busrun.data.resharing import fitting_samplers, seen_of
from busrun.data.samples import SampleCount
from busrun.data.seeded_order import SeededOrder
from busrun.files import file_time
from busrun.found.node import ABSENT
from busrun.found.state import PLACED, When
from busrun.garbage import collection_paused
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Records
from busrun.protocol.names import listing
from busrun.protocol.records import Mark
from busrun.state.modules import is_unbuilt
from busrun.state.plain import freeze, thaw
from busrun.state.randomness import global_states, note_rnns, restore_global_states
from busrun.state.staging import Staging
from busrun.state.state_adapters import ModuleAdapter
from busrun.torch_compat.loader_iterators import holding_first_tasks
from busrun.torch_compat.objects import version_of
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.identity import describe_run, differences
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.loop.place import LoopPlace
from busrun.worker.signals import Signals
from busrun.worker.states import Arrived
from busrun.worker.updates import LastUpdate
from busrun.worker.worker import Worker


class RunState:
    def __init__(
        self,
        worker: Worker,
        control: Control,
        driver: LoopDriver,
        signals: Signals,
        features: Sequence[Feature],
        passes: Passes | None,
        resumable: bool,
    ) -> None:
        makes_steps = driver.makes_steps
        self._control, self._features = control, features
        self.worker = worker
        lenient, replaying = worker.options.resume == "always", signals.leaving_at_once
        is_found = worker.found is not None
        self._orders: dict[str, SeededOrder | LoaderOrder] = {
            "seeded": SeededOrder(worker.registry.holds, resumable, lenient, worker.ranks.rank, replaying, is_found),
            "loader": LoaderOrder(resumable or makes_steps, lenient, replaying),
        }
        self._passes = passes
        self.data: SeededOrder | LoaderOrder | Passes = passes or self._orders[worker.options.settings.order]
        self.way_back = contextlib.ExitStack()
        self.found = worker.found
        if self.found:
            self.found.open(worker.registry, worker.tuning.params)
        self.description = driver.description = driver.description or describe_run(worker.options, worker.registry)
        note_rnns()
        self.loop = LoopPlace()
        self.changes = 0
        """How many times `set` and `skip` have been applied."""
        self.other_data_at = -1
        """The step at which a Trainer's script last gave it other data, which no abort takes back."""
        self.samples = SampleCount()
        self._makes_steps = makes_steps
        self._resumable = resumable or makes_steps
        self._epoch_random: dict[str, Any] | None = None
        self._epoch_groups: dict[str, int] = {}
        self._epoch_weights: dict[str, Any] = {}
        self._loop_end_random: dict[str, Any] | None = None
        self._loop_end_versions: list[int] | None = None
        self._other_loaders = OtherLoaders()
        self._is_closed = False
        self.last_update = LastUpdate(worker.progress, is_watched=not makes_steps)

    @property
    def returning_to(self) -> Checkpoint | None:
        return self._control.returning_to

    def position(self) -> Position:
        return self.worker.progress.step, self.worker.progress.epoch, self.data.feed is not None

    def is_built(self) -> bool:
        return not any(map(is_unbuilt, self.worker.registry.modules.values()))

    def obstacle_to(self, checkpoint: Checkpoint) -> str | None:
        """Why the loop could not find its way back there."""
        if self.loop.kind is None or checkpoint.position["loop"] != self.loop.number:
            return "that checkpoint is from a loop that the script has left."
        section, feed, other_at = self.found_in(checkpoint), self.data.feed, self.other_data_at
        if checkpoint.step <= other_at and not self.data.epochs.is_as_long_as(thaw(checkpoint.content["data"])):
            return f"its script gave it data of another length at step {other_at}."
        if self._passes and not section:
            return "an earlier release of busrun wrote that checkpoint, and a framework's job can only start from it."
        if (
            self.loop.kind == "batches"
            and feed
            and isinstance(feed.loader, Iterator)
            and not self.is_placed(checkpoint)
        ):
            return "its batches come from an iterator, which cannot go back. Pass the loader itself to batches()."
        return self.found.obstacle_to(section) if self.found and section else None

    def can_rewind(self, loader: object) -> bool:
        """Whether it can go back within this epoch without the script coming to its `for` line again."""
        assert self.returning_to
        can_begin_again = self.found and self.found_in(self.returning_to) and self.found.can_rewind
        return self.is_placed(self.returning_to) or bool(can_begin_again and not isinstance(loader, Iterator))

    def share_mark(self) -> None:
        """Only rank 0 has a lineage. The others file their records under its first mark after a capture."""
        worker = self.worker
        if worker.ranks.size > 1:
            worker.recorder.basis = Mark(*worker.ranks.decide("a mark", worker.recorder.mark))

    def updated_in(self, step: int) -> bool:
        """Whether an optimizer stepped, or there is none to go by."""
        return not self.worker.registry.optimizers or self.last_update.step == step

    def begin_epoch(self) -> None:
        """The epoch's opening code may shuffle. It runs again after a restart, and must then draw the same."""
        if self.found:
            self.found.begin_epoch()
        if self._resumable:
            self._epoch_random = random_states(self.worker)
            self._epoch_groups = {
                key: len(each.value.param_groups) for key, each in self.worker.registry.optimizers.items()
            }

    def keep_epoch_weights(self) -> None:
        """After its opening code, which has to take the same way when it runs again."""
        registry = self.worker.registry
        if self._resumable and self.is_built():
            pieces = registry.capture(Staging(), leaving_out=registry.pieces.keys() - registry.modules.keys())
            self._epoch_weights = {key: pieces[key] for key in registry.modules}

    def close_feed(self) -> None:
        self._epoch_weights = {}
        self.data.close_feed()
        if self.found:
            self.found.end_epoch()
        # A framework's pass over its loader may outlast the epoch.
        if self.found and not self._passes:
            self.found.end_feed()

    def skip_loop(self, at_its_end: Checkpoint | None) -> None:
        if at_its_end:
            self.loop.limit = at_its_end.position["limit"]
            self._restore(at_its_end, "checkpoint")
        elif self.found and self.returning_to and (section := self.found_in(self.returning_to)):
            self.found.skip_loop(section, self.loop.number)

    def end_loop(self, is_left_early: bool = False) -> None:
        """A final test after the loop, with its draws and its `eval()`, must not affect epochs that are added later."""
        if self._resumable:
            self._loop_end_random, self._loop_end_versions = random_states(self.worker), self._parameter_versions()
            self._pin_modes(True)
        if self.found and not self._is_closed:
            self.found.end_loop(self.loop.number, is_left_early)

    def next_loop(self) -> LoopPlace:
        """The one that is about to begin, as it had begun if this process is on its way back into it."""
        at, progress = self.returning_to.position if self.returning_to else None, self.worker.progress
        return self.loop.following(at, (progress.step, progress.epoch))

    def begin_loop(self, limit: int | None, loader: Any = None) -> None:
        self.loop = structs.replace(self.next_loop(), limit=limit)
        self._loop_end_random = self._loop_end_versions = self._epoch_random = None
        self._pin_modes(False)
        note_rnns()
        if self.loop.number == 0 and isinstance(self.data, SeededOrder):
            self._other_loaders.prepare()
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
        with collection_paused():
            pieces, found = self._capture_pieces(staging, progress.step, with_pieces)
        undelivered = worker.link.outbox.undelivered() if worker.link else []
        at_loop_end = self._loop_end_versions
        records = [(tuple(each.mark), each.rows, tuple(each.basis or each.mark)) for each in undelivered]
        random, is_placed = self._loop_end_random or random_states(worker), bool(found and found[PLACED])
        data = self.data.capture(is_placed)
        recorded, seen = worker.recorder.capture(), self.data.feed and seen_of(self.data.feed, progress.batch)
        content: Content = {
            "position": {
                "step": progress.step,
                "epoch": progress.epoch,
                "batch": progress.batch,
                "epoch_length": progress.epoch_length,
                "mid_epoch": self.data.feed is not None,
                "loop": self.loop.number,
                "limit": self.loop.limit,
                "loop_start": list(self.loop.start),
                "loop_range": self.loop.range and list(self.loop.range),
                "counts_steps": self.loop.counts_steps,
                "changes": self.changes,
                "to_skip": progress.to_skip,
                "changed_after_loop": at_loop_end is not None and at_loop_end != self._parameter_versions(),
            },
            "time": file_time(),
            "description": self.description,
            "devices": worker.devices,
            "state": pieces,
            "params": freeze(worker.tuning.params, "params", staging.copy_with_device),
            "rates": dict(worker.tuning.rates),
            "numbers": dict(worker.tuning.numbers.given),
            "random": freeze(random, "random", staging.copy),
            "epoch_random": freeze(self._epoch_random, "epoch_random", staging.copy),
            "epoch_groups": freeze(self._epoch_groups, "epoch_groups", staging.copy),
            "data": freeze(data, "data", staging.copy),
            "seen": list(seen) if seen else None,
            "records": freeze(recorded, "records", staging.copy),
            # A kill would take these with it, and no restart would log them again.
            "undelivered": freeze(records, "undelivered", staging.copy),
        }
        if self._epoch_weights and with_pieces and self.data.feed:
            content["epoch_weights"] = self._epoch_weights
        sections = {feature.section: feature.capture(staging) for feature in self._features if feature.section}
        return cast(Content, {**content, **sections, FOUND: found})

    def note_waiting_gradients(self, step: int) -> None:
        for piece in self.worker.registry.optimizers.values():
            # The backward pass for a later optimizer may have left gradients in an earlier one's parameters.
            is_used = self._makes_steps or self.last_update.was_by(piece.value, step)
            piece.has_used_gradients = is_used and not (self.found and self.found.search.reads_gradients)

    def return_to(self, checkpoint: Checkpoint) -> None:
        """Restore, and drop what is logged until `arrive`."""
        recorder = self.worker.recorder
        recorder.muted = True
        self.restore(None)
        recorder.branch_from(thaw(checkpoint.content["records"]))
        data = thaw(checkpoint.content["data"])
        self.data = self._passes or self._orders[data.get("order", "seeded")]
        self.data.restore(data)
        if self.found:
            self.found.search.source = ABSENT

    def restore(self, when: When | None = "checkpoint", loader: Any = None, places_source: bool = False) -> Any:
        """Can be repeated: code of the user's that runs on the way back may have changed anything.

        With no `when`, the script is not yet where its variables belong, and only what is registered is restored.
        Returns the loader to use.
        """
        assert self.returning_to
        return self._restore(self.returning_to, when, loader, places_source)

    def _restore(
        self, checkpoint: Checkpoint, when: When | None, loader: Any = None, places_source: bool = False
    ) -> Any:
        worker, progress, content = self.worker, self.worker.progress, checkpoint.content
        position, is_found = content["position"], self.found_in(checkpoint) is not None
        # A model may get the checkpoint's layers only from the opening code, or from found state after that.
        pieces = content["state"] | (content.get("epoch_weights", {}) if when == "epoch" else {})
        restore_pieces = functools.partial(worker.registry.restore, pieces, is_found and when in (None, "epoch"))
        if is_found and when:
            loader = self.restore_found(checkpoint, when, restore_pieces, loader, places_source)
            if self.found and self.found.is_data_as_before and self._is_unedited(checkpoint):
                self.data.epochs.allow_change()
        else:
            restore_pieces()
        worker.tuning.restore(thaw(content["params"]), content["rates"], content.get("numbers", {}))
        progress.step, progress.epoch, progress.batch = position["step"], position["epoch"], position["batch"]
        progress.filing_step, progress.epoch_length = progress.step, position["epoch_length"]
        self.changes, progress.to_skip = position["changes"], position.get("to_skip", 0)
        self._epoch_groups = thaw(content["epoch_groups"])
        used = [each.value for each in worker.registry.optimizers.values() if each.has_used_gradients]
        self.last_update.restore(used[-1] if used else None, progress.step)
        for key, piece in worker.registry.optimizers.items():
            if when == "epoch" and not is_found and key in self._epoch_groups:
                piece.keep_groups(self._epoch_groups[key])
        self._epoch_random = thaw(content["epoch_random"])
        random = self._epoch_random if when == "epoch" and self._epoch_random else thaw(content["random"])
        restore_global_states(random["global"])
        worker.registry.generators.restore(random["registered"])
        if self.found and when == "epoch":
            self.found.begin_epoch()
        if when == "epoch" and self.is_placed(checkpoint):
            # As in `batches(enumerate(loader))`, the opening code may start the loader before busrun sees it.
            self.way_back.enter_context(holding_first_tasks())
        return loader

    def misfits(self, checkpoint: Checkpoint) -> list[str]:
        section = self.found_in(checkpoint)
        return self.worker.registry.misfits(checkpoint.content["state"], section and section["layouts"])

    def arrive(self) -> None:
        self.way_back.close()
        self.announce_branch()
        self.worker.recorder.muted = False
        self._control.send(Arrived())

    def announce_branch(self) -> None:
        """From now on, history leaves out what came after the checkpoint."""
        if self.returning_to:
            for mark, rows, *basis in thaw(self.returning_to.content["undelivered"]):
                self.worker.deliver(Records(mark=Mark(*mark), basis=Mark(*[*basis, mark][0]), rows=rows))
        if self.worker.ranks.leads:
            self.worker.deliver(self.worker.recorder.lineage())

    def close(self) -> None:
        self._is_closed = True
        self.way_back.close()
        self.last_update.close()
        self.data.close()
        # A Trainer's goes on with its next run.
        if self.found and not self._makes_steps:
            self.found.close()
        self._other_loaders.close()
        self._epoch_random = self._loop_end_random = None

    def _pin_modes(self, pinned: bool) -> None:
        for piece in self.worker.registry.pieces.values():
            if isinstance(piece, ModuleAdapter):
                piece.pinned_modes = piece.modes() if pinned else None

    def _parameter_versions(self) -> list[int]:
        modules = [each for each in self.worker.registry.modules.values() if not is_unbuilt(each)]
        return [version_of(each) for module in modules for each in module.parameters() if not each.is_inference()]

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
        used = set(map(id, self.last_update.parameters())) if self.last_update.step == step else ()
        return pieces, self.found.capture(staging, capture_registry, lambda each: self._makes_steps or id(each) in used)

    def found_in(self, checkpoint: Checkpoint) -> Any:
        return checkpoint.section(FOUND) if self.found else None

    def is_placed(self, checkpoint: Checkpoint) -> bool:
        section = self.found_in(checkpoint)
        return bool(section and section.get(PLACED) and checkpoint.position["mid_epoch"])

    def restore_found(
        self,
        checkpoint: Checkpoint,
        when: When,
        restore_pieces: Callable[[], None],
        loader: Any,
        places_source: bool = False,
    ) -> Any:
        assert self.found
        section, is_unedited = self.found_in(checkpoint), self._is_unedited(checkpoint)
        ranks, old_ranks = self.worker.ranks, checkpoint.ranks
        with (
            contextlib.nullcontext() if old_ranks == ranks.size else fitting_samplers(ranks.rank, ranks.size, old_ranks)
        ):
            loader = self.found.restore(section, when, is_unedited, restore_pieces, loader, places_source)
        if self.found.other_base and self.worker.options.resume != "always":
            raise BusrunError(
                f"the adapter was trained on another frozen base: {listing(self.found.other_base, most=3)} came out "
                "otherwise in this start. Load the same one, and seed any layer that is drawn at random. "
                "BUSRUN_RESUME=always goes on with this base, and BUSRUN_RESUME=never starts over."
            )
        return loader

    def pass_over_loops(self) -> None:
        """On the way back, before a loop of a script with no block."""
        if self.found and (section := self._found_by_same_script()):
            self.loop.number += self.found.pass_over_loops(section)

    def has_come_another_way(self) -> bool:
        """To the loop that has just begun, on the way back."""
        return bool(
            self.found and (section := self._found_by_same_script()) and self.found.has_come_another_way(section)
        )

    def _found_by_same_script(self) -> Any:
        checkpoint = self.returning_to
        return self.found_in(checkpoint) if checkpoint and self._is_same_script(checkpoint) else None

    def _is_unedited(self, checkpoint: Checkpoint) -> bool:
        is_alike = checkpoint.position["limit"] == self.loop.limit and checkpoint.ranks == self.worker.ranks.size
        return is_alike and self._is_same_script(checkpoint)

    def _is_same_script(self, checkpoint: Checkpoint) -> bool:
        edits = differences(checkpoint.content["description"], self.description, "given", "params", "source")
        return not edits and self.worker.options.resume != "always"


def random_states(worker: Worker) -> dict[str, Any]:
    return {"global": global_states(), "registered": worker.registry.generators.states()}


def last_mark(content: Content) -> Mark:
    return Mark(*thaw(content["records"])["lineage"][-1])
