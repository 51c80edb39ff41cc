"""`weights`: handing the present ones to whoever asks."""

from busrun.protocol import arguments as commands
from busrun.protocol.names import model_key
from busrun.state.weights import pack_weights
from busrun.transport.channel import Channel
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.link.transfers import upload_weights
from busrun.worker.states import Applied, Deferred
from busrun.worker.worker import Worker


class WeightRequests(Feature):
    def __init__(self, worker: Worker, control: Control) -> None:
        self._worker, self._control = worker, control

    def handlers(self) -> Handlers:
        return {commands.GetWeights: self._get}

    def _get(self, command: QueuedCommand, request: commands.GetWeights) -> Applied | Deferred:
        self._worker.ranks.decide("weights", lambda: self._send(command, request.follower))
        return Deferred() if self._worker.ranks.leads else Applied()

    def _send(self, command: QueuedCommand, follower: str | None) -> None:
        worker, modules = self._worker, self._worker.registry.modules
        wanting = [each for each in worker.followers if each.name == follower]
        keys = (
            [key for key in modules if all(each.wants(key) for each in wanting)]
            if follower
            else [model_key(list(modules))]
        )
        parcel = {key: pack_weights(each, copy=True) for key, each in worker.outgoing_weights(keys).items()}
        self._control.show_standing()
        snapshot, basis = worker.snapshot(), worker.recorder.mark() if worker.options.role == "trainer" else None

        def upload(channel: Channel) -> None:
            weights = upload_weights(channel, parcel, snapshot.step, basis, modules)
            worker.answer(command.id, applied_at=snapshot, weights=weights)

        assert worker.transfers
        worker.transfers.send(upload, lambda error: worker.answer(command.id, "refused", str(error)))
