"""The coordinator may come late, go away and come back."""

import errno
import functools
import resource
import signal
import sqlite3
from unittest.mock import Mock

import pytest

import busrun
from busrun.console import text
from busrun.coordinator.server import Coordinator
from busrun.transport.directory import BusDirectory
from busrun.worker.link.outbox import Outbox
from tests.support import PATIENCE, LiveBus, cli, eventually, in_background, json_lines


def test_training_goes_on_without_the_coordinator_and_no_record_is_lost(live, tmp_path):
    process = live.held_trainer(block_in=20)
    followed = live.client.metrics("trainer", follow=True)
    live.client.step("trainer", 3)
    assert [next(followed).step for _ in range(3)] == [1, 2, 3]

    live.kill_coordinator()
    live.start_coordinator()
    assert live.client.status(timeout=PATIENCE)[0].step == 3
    live.joined(process, "trainer", "interrupted")
    live.client.resume("trainer")
    live.kill_coordinator()
    process.says("blocked")
    live.start_coordinator()
    live.client.status(timeout=PATIENCE)
    live.joined(process, "trainer", "running")
    (tmp_path / "unblock").touch()
    process.ends()

    assert live.steps() == list(range(1, 31))
    losses = (record.step for record in followed if "loss" in record.values)
    assert [next(losses) for _ in range(27)] == list(range(4, 31))


def test_a_command_that_outlives_its_coordinator_is_applied_once(live, tmp_path):
    process = live.held_trainer(block_in=3)
    stepping = in_background(live.client.step, "trainer", 5, timeout=PATIENCE)
    process.says("blocked")
    live.kill_coordinator()
    (tmp_path / "unblock").touch()
    live.start_coordinator()
    assert stepping.result(PATIENCE)[0].step == 5
    assert live.client.step("trainer")[0].step == 6


def test_a_worker_may_start_before_its_coordinator(processes, tmp_path):
    process = processes.script("trainer.py", tmp_path / "bus", attach={"start_interrupted": True})
    process.says("no coordinator")
    live = LiveBus(processes, tmp_path / "bus")
    live.joined(process, "trainer", "interrupted")
    live.client.resume("trainer")
    process.ends()
    assert live.steps() == list(range(1, 31))
    live.client.close()


def test_dropped_records_are_counted_wherever_the_user_looks(live, monkeypatch, capsys):
    monkeypatch.setattr("busrun.worker.link.connection.Outbox", functools.partial(Outbox, most_bytes=10_000))
    monkeypatch.setattr("busrun.worker.link.outbox.SPILL_SECONDS", -1)
    monkeypatch.setattr("busrun.transport.spill.write_segment", Mock(side_effect=OSError(28, "No space left")))
    with busrun.attach(state={}, bus=live.path) as run:
        for step in run.batches(range(10_000)):
            run.log(value=step)
        eventually(lambda: "are being dropped" in capsys.readouterr().err)
    dropped = 10_000 - len(live.steps())
    assert f"(No space left). {dropped} were dropped" in capsys.readouterr().err
    assert f"{dropped} records were dropped" in text.status_table(snapshots := live.client.status())
    assert f"{dropped} records dropped" in text.standing(snapshots[0])


def test_a_command_whose_event_died_with_the_coordinator_is_journalled_by_the_next(live):
    live.held_trainer()
    limit = resource.prlimit(live.coordinator.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(live.coordinator.pid, resource.RLIMIT_FSIZE, (1, limit[1]))
    live.client.set("trainer", {"weight": 3})
    for _ in range(2):
        live.kill_coordinator()
        live.start_coordinator()
        live.client.wait("trainer", state="interrupted", timeout=PATIENCE)
        live.steps()
    [event] = json_lines(cli("commands", "--json", "--bus", live.path).stdout)
    assert (event["command"], event["by"], event["fate"]) == ("set", "owner", "applied")


def test_a_worker_that_died_during_an_outage_is_lost(live):
    process = live.held_trainer()
    live.client.metrics()  # The journal has it now.
    live.kill_coordinator()
    process.kill()
    live.start_coordinator()
    assert live.client.status(timeout=PATIENCE)[0].state == "lost"


def test_a_stopped_coordinator_is_an_error_and_not_a_hang(live):
    live.coordinator.send_signal(signal.SIGSTOP)
    with pytest.raises(busrun.BusrunError, match="no coordinator"):
        live.client.status(timeout=0.2)
    with pytest.raises(busrun.BusrunError, match="does not answer"):
        busrun.connect(live.path)
    live.coordinator.send_signal(signal.SIGCONT)
    assert live.client.status() == []


def test_a_preempted_worker_does_not_wait_long_for_a_stopped_coordinator(live):
    process = live.held_trainer()
    live.coordinator.send_signal(signal.SIGSTOP)
    process.terminate()
    process.says("stops at step 0")
    assert process.wait(4.5) == 128 + signal.SIGTERM


def test_a_journal_that_cannot_be_written_does_not_stop_control(live):
    live.held_trainer()
    blocker = sqlite3.connect(live.path / "journal.sqlite", timeout=PATIENCE)
    blocker.execute("BEGIN IMMEDIATE")
    assert live.client.step("trainer", 4)[0].step == 4
    live.coordinator.says("cannot write the journal")
    assert live.client.step("trainer", 4)[0].step == 8
    blocker.close()
    eventually(lambda: live.steps() == list(range(1, 9)))


def test_a_coordinator_takes_over_on_a_disk_that_has_no_room_for_a_new_file(live, monkeypatch):
    live.kill_coordinator()
    monkeypatch.setattr("tempfile.mkstemp", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    serving = in_background((successor := Coordinator(BusDirectory(live.path))).serve)
    try:
        assert live.client.status(timeout=10) == []
    finally:
        successor.stop()
        serving.result(PATIENCE)


def test_late_and_slow_subscribers_get_every_record_once_in_order(live):
    count = 60_000
    slow = live.client.metrics("trainer", follow=True)
    with busrun.attach(state={}, bus=live.path) as run:
        for step in run.batches(range(count)):
            run.log(value=step)
            if step == count // 2:
                first = next(slow)
                late = live.client.metrics("trainer", follow=True)
    expected = [(step + 1, float(step)) for step in range(count)]
    assert [(each.step, each.values["value"]) for each in (first, *(next(slow) for _ in range(count - 1)))] == expected
    assert [(each.step, each.values["value"]) for each in (next(late) for _ in range(count))] == expected
