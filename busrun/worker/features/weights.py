"""`weights`: handing the present ones to whoever asks."""

from busrun.protocol import arguments as orders
from busrun.protocol.names import model_key
from busrun.state.weights import pack_weights
from busrun.transport.channel import Channel
from busrun.worker.control import Control
from busrun.worker.courier import upload_weights
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.states import Applied, Deferred


class WeightRequests(Feature):
    def __init__(self, member: Member, control: Control) -> None:
        self._member, self._control = member, control

    def handlers(self) -> Handlers:
        return {orders.GetWeights: self._get}

    def _get(self, task: Task, request: orders.GetWeights) -> Applied | Deferred:
        self._member.crew.decide("weights", lambda: self._send(task, request.follower))
        return Deferred() if self._member.crew.leads else Applied()

    def _send(self, task: Task, follower: str | None) -> None:
        member, modules = self._member, self._member.registry.modules
        wanting = [each for each in member.followers if each.name == follower]
        keys = (
            [key for key in modules if all(each.wants(key) for each in wanting)]
            if follower
            else [model_key(list(modules))]
        )
        parcel = {key: pack_weights(each, copy=True) for key, each in member.outgoing_weights(keys).items()}
        self._control.show_standing()
        snapshot, basis = member.snapshot(), member.recorder.mark() if member.options.role == "trainer" else None

        def upload(channel: Channel) -> None:
            weights = upload_weights(channel, parcel, snapshot.step, basis, modules)
            member.answer(task.id, applied_at=snapshot, weights=weights)

        assert member.courier
        member.courier.send(upload, lambda error: member.answer(task.id, "refused", str(error)))
