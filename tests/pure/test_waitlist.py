import collections
import time
from types import SimpleNamespace

import pytest

from busrun.protocol.messages import Follower, Followers, Weights
from busrun.state.spool import Spool
from busrun.worker.clerk import Clerk
from busrun.worker.waitlist import Waitlist

MARK = ("branch", 1)


@pytest.mark.parametrize("heard", ["before the offer", "before its answer", "after its answer"])
def test_only_news_that_could_know_of_an_offer_has_it_sent_again(heard, tmp_path, monkeypatch):
    monkeypatch.setattr("busrun.worker.waitlist.upload_weights", lambda *_: Weights(step=1, basis=MARK, modules={}))
    errands, offers, clerk = [], [], Clerk()
    member = SimpleNamespace(
        news=collections.deque(),
        courier=SimpleNamespace(send=lambda errand, _: errands.append(errand)),
        deliver=offers.append,
        registry=SimpleNamespace(modules={}),
        options=SimpleNamespace(launch=SimpleNamespace(followers=[])),
    )
    waitlist = Waitlist(member, Spool(lambda: tmp_path), clerk, judge=None)
    waitlist.add(1, MARK, lambda: {"model": [memoryview(b"weights")]}, ["judge"])
    before = time.monotonic()
    errands.pop()(None)

    with_empty_queue = Followers(followers=[Follower(name="judge", every=1, modules=[], scores_all=True)])
    when = before if heard == "before the offer" else time.monotonic()
    member.news.append((with_empty_queue, when, {MARK} if heard == "before its answer" else set()))
    waitlist.take_news()
    clerk.wait(), clerk.close()
    assert len(offers) == 1
    assert waitlist.is_all_sent() == (heard != "after its answer")
