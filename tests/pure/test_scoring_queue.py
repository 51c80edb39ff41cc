import collections
import time
from types import SimpleNamespace

import pytest

from busrun.checkpoint.waiting import WaitingWeights
from busrun.protocol.messages import Followers, Weights
from busrun.protocol.snapshot import Follower
from busrun.worker.disk_thread import DiskThread
from busrun.worker.features.scoring.queue import ScoringQueue

MARK = ("branch", 1)


@pytest.mark.parametrize("heard", ["before the offer", "before its answer", "after its answer"])
def test_only_news_that_could_know_of_an_offer_has_it_sent_again(heard, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "busrun.worker.features.scoring.queue.upload_weights", lambda *_: Weights(step=1, basis=MARK, modules={})
    )
    errands, offers, disk_thread = [], [], DiskThread()
    worker = SimpleNamespace(
        disk_thread=disk_thread,
        news=collections.deque(),
        transfers=SimpleNamespace(send=lambda errand, _: errands.append(errand)),
        deliver=offers.append,
        registry=SimpleNamespace(modules={}),
        options=SimpleNamespace(launch=SimpleNamespace(followers=[])),
    )
    scoring_queue = ScoringQueue(worker, WaitingWeights(lambda: tmp_path), judge=None)
    scoring_queue.add(1, MARK, lambda: {"model": [memoryview(b"weights")]}, ["judge"])
    before = time.monotonic()
    errands.pop()(None)

    with_empty_queue = Followers(followers=[Follower(name="judge", every=1, modules=[], scores_all=True)])
    when = before if heard == "before the offer" else time.monotonic()
    worker.news.append((with_empty_queue, when, {MARK} if heard == "before its answer" else set()))
    scoring_queue.take_news()
    disk_thread.wait(), disk_thread.close()
    assert len(offers) == 1
    assert scoring_queue.is_all_sent() == (heard != "after its answer")
