from unittest.mock import Mock

from busrun.protocol.errors import WrongKey
from busrun.protocol.messages import Follower
from busrun.worker.supplier import Supplier


def test_weights_go_out_again_after_the_courier_could_not_connect():
    member = Mock(followers=[Follower(name="evaluator", every=1, modules=[])], outgoing_weights=lambda _: {})
    member.registry.modules = {}
    member.courier.send.side_effect = lambda _errand, on_failure: on_failure(WrongKey("it was revoked"))
    supplier = Supplier(member, None)
    for member.progress.step in (1, 2):
        supplier.offer_if_due()
    assert member.courier.send.call_count == 2
