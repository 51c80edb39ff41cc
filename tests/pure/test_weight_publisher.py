from unittest.mock import Mock

from busrun.protocol.errors import WrongKey
from busrun.protocol.snapshot import Follower
from busrun.worker.features.scoring.publisher import WeightPublisher


def test_weights_go_out_again_after_the_courier_could_not_connect():
    worker = Mock(followers=[Follower(name="evaluator", every=1, modules=[])], outgoing_weights=lambda _: {})
    worker.registry.modules = {}
    worker.transfers.send.side_effect = lambda _errand, on_failure: on_failure(WrongKey("it was revoked"))
    publisher = WeightPublisher(worker, None)
    for worker.progress.step in (1, 2):
        publisher.offer_if_due()
    assert worker.transfers.send.call_count == 2
