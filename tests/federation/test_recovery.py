"""Sites that have had NaN, or a full disk."""

import resource
import signal

import pytest

import busrun
from tests.federation import jobs
from tests.support import PATIENCE, assert_identical, eventually, every_other, in_background

PRIVATE = ["1.*", "3.*"]


@pytest.mark.parametrize(("kind", "size"), [("trainer", 2), ("ignite", 0), ("sharded", 2)])
def test_a_site_is_sound_in_the_round_after_a_nan(federation, kind, size):
    federation.site(0), federation.site(1, jobs.glitchy_site, size, kind=kind)
    federation.bus.federate("site-*", 3, 4, private=PRIVATE)
    assert federation.column("sites") == [1, 2, 2]


def test_nan_in_gradients_that_wait_does_not_reach_the_next_round(federation):
    federation.site(0), federation.site(1, jobs.glitchy_site, glitch=4)
    federation.bus.federate("site-*", 2, 4, private=PRIVATE)
    assert federation.column("sites") == [2, 2]


@pytest.mark.parametrize(("kind", "size", "dies"), every_other([("loop", 0, 5), ("loop", 0, 4), ("sharded", 2, 4)]))
def test_a_kill_after_a_nan_changes_no_bit(federation, kind, size, dies):
    """The second step has NaN. A restart comes back to the third, or to the round's end."""
    options, job = {"rounds": 2, "steps": 4, "private": PRIVATE}, {"job": jobs.glitchy_site, "size": size, "kind": kind}
    federation.site(0, events={4 if dies == 4 else 5: "block"})
    doomed = federation.site(1, dies=dies, checkpoint_every=3, **job)
    rounds = in_background(federation.bus.federate, "site-*", **options)
    assert -signal.SIGKILL in doomed.exit_codes()
    federation.site(1, checkpoint_every=3, **job)
    jobs.unblock(4), jobs.unblock(5)
    rounds.result(PATIENCE)
    assert federation.column("sites") == [1, 2]

    federation.site(0, name="calm-0"), federation.site(1, name="calm-1", **job)
    federation.bus.federate("calm-*", name="calm", **options)
    assert_identical(federation.bus.weights("site-1"), federation.bus.weights("calm-1"))


def set_full(site, is_full):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    limit = 5_000 if is_full else resource.RLIM_INFINITY
    resource.prlimit(site.processes[-1].pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


@pytest.mark.parametrize("size", [0, 2])
def test_an_update_counts_only_once_its_checkpoint_is_on_disk(federation, size):
    bus, site = federation.bus, federation.site(0, size=size, events={2: "block"})
    rounds = in_background(bus.federate, "site-*", 1, 4)
    federation.until("site-0", step=1)
    set_full(site, True)
    jobs.unblock(2)
    for failures in (1, 2):
        eventually(lambda count=failures: site.output(0).count("Make room, then resume") >= count)
        assert "cannot write a checkpoint" in federation.until("site-0", state="interrupted", step=4).reason
        federation.until("federation", step=0, reason="round 1 waits for site-0 (interrupted)")
        set_full(site, failures == 1)
        bus.resume("site-0")
    rounds.result(PATIENCE)
    assert federation.column("sites") == [1]


def test_a_site_that_cannot_save_refuses_to_be_enlisted(federation):
    site = federation.site(0)
    eventually(lambda: federation.until("site-0").checkpoint)
    set_full(site, True)
    with pytest.raises(busrun.BusrunError, match=r"cannot start.*site-0: cannot write a checkpoint"):
        federation.bus.federate("site-*", 1, 4)
    assert federation.bus.step("site-0", 1)[0].step == 1


def test_a_site_that_cannot_save_refuses_to_be_dismissed_and_can_be_later(federation):
    bus, site = federation.bus, federation.site(0)
    federation.site(1, events={2: "block"})
    rounds = federation.in_a_process(rounds=1, steps=4)
    federation.until("federation", reason="round 1 waits for site-1")
    own = bus.weights("site-0")
    set_full(site, True)
    jobs.unblock(2)
    assert rounds.results() == [["site-1"]]
    assert "site-0 has not got the last average: it stays a site until it can write a checkpoint" in rounds.output()
    assert bus.status("site-0")[0].state == "waiting"
    assert_identical(bus.weights("site-0"), own)
    set_full(site, False)
    bus.federate("site-0", 0)
    site.signal(0, signal.SIGKILL), site.exit_codes()
    federation.site(0)
    federation.assert_model(bus.weights("site-0"))
