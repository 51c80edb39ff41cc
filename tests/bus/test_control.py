import signal

import numpy as np
import pytest

import busrun
from tests.support import PATIENCE, eventually, in_background

ENDLESS = {"epochs": 10**6}


def test_interrupt_step_resume_and_terminate(live):
    bus, process = live.client, live.trainer(**ENDLESS, step_seconds=0.002)
    bus.wait("trainer", step=5)

    [held] = bus.interrupt("trainer")
    assert (held.state, held.role, held.pid, held.epoch_length) == ("interrupted", "trainer", process.pid, 10)
    assert held.step == held.epoch * 10 + held.batch
    assert live.steps() == list(range(1, held.step + 1))
    assert held.metrics["loss"] == bus.metrics("trainer")[-1].values["loss"]
    assert bus.interrupt("trainer")[0].step == held.step

    [stepped] = bus.step("trainer", 13)
    assert (stepped.state, stepped.step) == ("interrupted", held.step + 13)
    assert bus.weights("trainer")["steps"] == stepped.step

    [resumed] = bus.resume("trainer")
    assert (resumed.state, resumed.step) == ("running", stepped.step)
    assert bus.resume("trainer")[0].state == "running"
    bus.wait("trainer", step=stepped.step + 1)

    [ended] = bus.terminate("trainer")
    assert ended.state == bus.status("trainer")[0].state == "terminated"
    assert ended.checkpoint.endswith(f"-step-{ended.step}")
    assert live.steps() == list(range(1, ended.step + 1))
    assert f"after the block: terminated at step {ended.step}" in process.ends()
    assert bus.terminate("trainer")[0].step == ended.step
    with pytest.raises(busrun.BusrunError, match="trainer: refused: it was terminated"):
        bus.resume("trainer")


def test_a_hold_on_the_last_batch_comes_before_the_closing_code(live):
    live.held_trainer()
    [first] = live.client.status()
    assert (first.step, first.epoch, first.batch, first.epoch_length, first.total_steps) == (0, 0, 0, 10, 30)
    [last] = live.client.step("trainer", 10)
    assert (last.epoch, last.batch, last.params["lr"]) == (0, 10, 0.01)
    [following] = live.client.step("trainer")
    assert (following.step, following.epoch, following.batch, following.params["lr"]) == (11, 1, 1, 0.01 * 0.9)
    assert live.client.metrics()[9].values.keys() == {"loss", "first_index", "epochs_done"}


def test_steps_that_cannot_all_be_made_are_not_acknowledged(live):
    process = live.held_trainer()
    with pytest.raises(busrun.BusrunError, match="made 30 of the 31 steps"):
        live.client.step("trainer", 31)
    process.ends()


def test_an_interrupt_cuts_stepping_short_and_two_steps_queue(live):
    live.held_trainer(**ENDLESS, step_seconds=0.002)
    both = [in_background(live.client.step, "trainer", n) for n in (20, 30)]
    assert max(each.result(PATIENCE)[0].step for each in both) == 50

    long = in_background(live.client.step, "trainer", 10**6)
    live.client.wait("trainer", step=51)
    [held] = live.client.interrupt("trainer")
    with pytest.raises(busrun.BusrunError, match=f"made {held.step - 50} of the 1000000 steps"):
        long.result(PATIENCE)


def test_a_command_that_timed_out_is_withdrawn_or_pending(live, tmp_path):
    process = live.held_trainer(block_in=3)
    with pytest.raises(TimeoutError, match="trainer: still pending") as pending:
        live.client.step("trainer", 5, timeout=1)
    assert isinstance(pending.value, busrun.BusrunError)
    process.says("blocked")
    eventually(lambda: live.client.status("trainer")[0].step == 2)

    def withdrawn():
        # On a busy machine its answer may be late, and "still pending" is then the truth.
        with pytest.raises(TimeoutError) as error:
            live.client.terminate("trainer", timeout=0.1)
        return "trainer: withdrawn" in str(error.value)

    eventually(withdrawn)
    (tmp_path / "unblock").touch()
    assert live.client.wait("trainer", state="interrupted")[0].step == 5
    live.client.resume("trainer")
    assert "completed at step 30" in process.ends()


def test_the_command_of_a_client_that_died_is_withdrawn(live, processes, tmp_path):
    process = live.trainer(block_in=1)
    process.says("blocked")
    monitor = processes.busrun("monitor", "--bus", live.path)
    client = processes.busrun("terminate", "trainer", "--bus", live.path)
    client.says("waiting for trainer to apply terminate")
    client.kill()
    monitor.says("withdrawn")
    (tmp_path / "unblock").touch()
    assert "completed at step 30" in process.ends()


def test_an_exception_shows_as_failed_and_writes_no_checkpoint(live):
    process = live.trainer(fail_in=7)
    with pytest.raises(busrun.BusrunError, match="will not reach step 20: it has failed"):
        live.client.wait("trainer", step=20)
    [failed] = live.client.status()
    assert (failed.state, failed.step, failed.batch) == ("failed", 6, 6)
    assert failed.reason.startswith("ArithmeticError: the loss")
    assert "trainer.py" in failed.traceback
    assert failed.checkpoint.endswith("-step-0")
    process.ends(1)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_killed_worker_is_lost_and_its_name_is_free(live, num_workers):
    process = live.held_trainer(num_workers=num_workers)
    live.client.step("trainer", 2)
    process.kill()
    assert live.client.wait("trainer", state="lost")[0].step == 2
    with pytest.raises(busrun.BusrunError, match="it is lost"):
        live.client.resume("trainer")
    live.held_trainer()


def test_a_stopped_worker_is_lost_until_it_goes_on(live):
    process = live.held_trainer()
    process.send_signal(signal.SIGSTOP)
    live.client.wait("trainer", state="lost")
    process.send_signal(signal.SIGCONT)
    live.joined(process, "trainer", "interrupted")
    assert live.client.step("trainer", 2)[0].step == 2


def test_a_refusal_arrives_as_no_narrower_error_than_it_is(live):
    with pytest.raises(busrun.BusrunError) as caught:
        live.client.interrupt("nobody")
    assert caught.type is busrun.BusrunError


def test_a_client_that_was_never_closed_can_be_collected(live, processes):
    script = "import busrun, gc, sys; it = [busrun.connect(sys.argv[1])]; it.append(it); del it; gc.collect()"
    assert processes.start("-c", script, live.path).ends() == ""


def test_targets(live):
    bus = live.client
    assert bus.status() == bus.metrics() == []
    for name in ("site-2", "site-1"):
        live.held_trainer(attach={"name": name})
    assert [(each.worker, each.step) for each in bus.step("site-*", 3)] == [("site-1", 3), ("site-2", 3)]
    assert [each.worker for each in bus.step(["site-2", "site-1", "*-2"])] == ["site-1", "site-2"]
    assert bus.status("nobody-*") == bus.metrics("nobody-*") == []
    for refused in (bus.status, bus.metrics, bus.interrupt):
        with pytest.raises(busrun.BusrunError, match="The workers are: site-1, site-2"):
            refused("site1")
    with pytest.raises(busrun.BusrunError, match="no worker matches"):
        bus.step("nobody-*")
    with pytest.raises(busrun.BusrunError, match="no worker is named 'site-3'"):
        bus.step(["site-1", "site-3"])
    with pytest.raises(TimeoutError, match="site-3 to join"):
        bus.wait("site-3", timeout=0.1)

    bus.terminate("site-2")
    assert [(each.worker, each.step) for each in bus.step("*")] == [("site-1", 5)]
    with pytest.raises(busrun.BusrunError, match=r"On site-1: applied\. On site-2: refused"):
        bus.step(["site-1", "site-2"])


def test_a_live_workers_name_is_refused(live):
    first = live.held_trainer()
    assert f"'trainer' is taken by a live worker on this bus (pid {first.pid}" in live.trainer().ends(1)
    assert live.client.step("trainer")[0].pid == first.pid


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda bus: bus.step("trainer", 0), "n: it must be a whole number >= 1"),
        (lambda bus: bus.step("trainer", 1.5), "whole number, not a fraction"),
        (lambda bus: bus.status([]), "a target is"),
        (lambda bus: bus.interrupt(None), "a target is"),
        (lambda bus: bus.wait("trainer", state="paused"), "the states are"),
        (lambda bus: bus.wait("trainer", step=-1), "a step is"),
        (lambda bus: bus.status(timeout=-1), "a time-out is"),
        (lambda bus: bus.set("trainer", {"lr": object()}), "cannot set"),
        (lambda bus: bus.set("trainer", {"n": 2**70}), "cannot be sent"),
        (lambda bus: bus.weights("*"), "one worker"),
        (lambda bus: bus.load_weights("trainer", [1]), "state dict"),
    ],
)
def test_bad_arguments_are_refused_in_words(live, call, complaint):
    with pytest.raises(busrun.BusrunError, match=complaint):
        call(live.client)
    assert live.client.status() == []


def test_an_interrupt_can_save_and_offload_and_snapshots_report_memory(live):
    live.held_trainer()
    live.client.step("trainer", 2)
    [held] = live.client.interrupt("trainer", checkpoint=True, offload=True)
    assert (held.checkpoint.endswith("-step-2"), held.memory > 10_000_000) == (True, True)
    assert live.client.step("trainer")[0].step == 3


def test_numpy_numbers_are_numbers(live):
    live.held_trainer()
    live.client.step("trainer", np.int64(2), timeout=np.float32(PATIENCE))
    live.client.set("trainer", {"weight": np.float32(0.5)})
    assert live.client.wait("trainer", step=np.int64(2))[0].params["weight"] == 0.5
