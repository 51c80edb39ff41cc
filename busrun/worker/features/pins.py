"""`pin` and `unpin`: checkpoints that have a label, and are never pruned."""

from collections.abc import Callable

from busrun.files import sync
from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.state.manifest import PIN, Entry, find_pin, pins_in
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints import Checkpoints
from busrun.worker.orders import Task
from busrun.worker.ranks.crew import Crew
from busrun.worker.saver import Saver
from busrun.worker.states import Applied


class Pins(Feature):
    def __init__(self, crew: Crew, checkpoints: Checkpoints) -> None:
        self._crew, self._checkpoints = crew, checkpoints

    def handlers(self) -> Handlers:
        return {orders.Pin: self._pin, orders.Unpin: self._unpin}

    def _pin(self, _task: Task, pin: orders.Pin) -> Applied:
        def check(saver: Saver) -> None:
            if taken := pins_in(saver.shelf.path).get(pin.label):
                raise BusrunError(f"the label {pin.label} is that of step {taken.step}. Take another, or unpin it")

        self._on_rank_0(check)
        if pin.step is None:
            self._checkpoints.save_now()
        self._on_rank_0(lambda saver: _mark(saver.find(pin.step), pin.label, is_pinned=True))
        return Applied()

    def _unpin(self, _task: Task, unpin: orders.Unpin) -> Applied:
        self._on_rank_0(lambda saver: _mark(find_pin(saver.shelf.path, unpin.label), unpin.label, is_pinned=False))
        return Applied()

    def _on_rank_0(self, work: Callable[[Saver], None]) -> None:
        saver = self._checkpoints.saver
        assert saver
        # The writer prunes when it is done.
        saver.wait()
        self._crew.decide("a pin", lambda: work(saver))


def _mark(entry: Entry, label: str, is_pinned: bool) -> None:
    marker = entry.path / f"{PIN}{label}"
    try:
        (marker.touch if is_pinned else marker.unlink)()
        sync(entry.path)
    except OSError as error:
        raise BusrunError(f"cannot change {marker}: {error.strerror}") from error
