"""`pin` and `unpin`: checkpoints that have a label, and are never pruned."""

import contextlib
from collections.abc import Callable

from busrun.checkpoint.manifest import PIN, Entry, find_pin, pins_in
from busrun.distributed.ranks import Ranks
from busrun.files import sync
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.worker.commands import QueuedCommand
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.checkpoints.saver import Saver
from busrun.worker.states import Applied


def loop_label(number: int) -> str:
    return f"end-of-loop-{number + 1}"


class Pins(Feature):
    def __init__(self, ranks: Ranks, checkpoints: Checkpoints) -> None:
        self._ranks, self._checkpoints = ranks, checkpoints

    def handlers(self) -> Handlers:
        return {commands.Pin: self._pin, commands.Unpin: self._unpin}

    def pin_end_of_loop(self, number: int) -> None:
        """The code after that loop runs again at a restart, and may save or score what the loop had trained."""

        def pin(saver: Saver) -> None:
            if loop_label(number) not in pins_in(saver.store.path):
                _mark(saver.find(None), loop_label(number), is_pinned=True)

        # That there is no checkpoint has been said.
        with contextlib.suppress(BusrunError):
            self._on_rank_0(pin)

    def _pin(self, _command: QueuedCommand, pin: commands.Pin) -> Applied:
        def check(saver: Saver) -> None:
            if taken := pins_in(saver.store.path).get(pin.label):
                raise BusrunError(f"the label {pin.label} is that of step {taken.step}. Take another, or unpin it")

        self._on_rank_0(check)
        # Two labels for one state share a checkpoint, or an abort to the first would discard the second.
        if pin.step is None and not self._ranks.decide("a pin", self._checkpoints.has_saved_present):
            self._checkpoints.save_now()
        self._on_rank_0(lambda saver: _mark(saver.find(pin.step), pin.label, is_pinned=True))
        return Applied()

    def _unpin(self, _command: QueuedCommand, unpin: commands.Unpin) -> Applied:
        self._on_rank_0(lambda saver: _mark(find_pin(saver.store.path, unpin.label), unpin.label, is_pinned=False))
        return Applied()

    def _on_rank_0(self, work: Callable[[Saver], None]) -> None:
        saver = self._checkpoints.saver
        assert saver
        # The writer prunes when it is done.
        saver.wait()
        self._ranks.decide("a pin", lambda: work(saver))


def _mark(entry: Entry, label: str, is_pinned: bool) -> None:
    marker = entry.path / f"{PIN}{label}"
    try:
        (marker.touch if is_pinned else marker.unlink)()
        sync(entry.path)
    except OSError as error:
        raise BusrunError(f"cannot change {marker}: {error.strerror}") from error
