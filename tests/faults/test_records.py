"""No record is dropped while there is a disk to put it on."""

import shutil

import pytest

import busrun
from tests.faults import jobs
from tests.faults.conftest import kill, paused
from tests.support import LiveBus, cli, eventually, json_lines


def history(path, *options):
    done = cli("history", "--json", "--metric", "a", "--bus", path, *options)
    assert done.returncode == 0, done.stderr
    return [(each["step"], each["rank"]) for each in json_lines(done.stdout)], done.stderr


def all_of(steps, size=0):
    return [(step, rank) for step in range(1, steps + 1) for rank in range(size or 1)]


@pytest.mark.parametrize("size", [0, 2])
def test_a_run_that_never_met_its_coordinator_has_a_history(workers, size):
    live = workers.live
    live.kill_coordinator()
    worker = workers.start(size, steps=7, checkpoint_dir="elsewhere")
    assert worker.results()[0] == 7 and "are part of the history" in worker.output()
    assert history(live.path, "trainer") == (all_of(7, size), "")
    live.start_coordinator()
    live.wait_for_coordinator()
    assert len(live.steps(timeout=60)) == len(all_of(7, size))
    assert list((live.path / "spill").rglob("*.spill")) == []


def test_a_long_outage_takes_no_memory_and_a_worker_with_no_bus_directory_delivers_by_itself(workers):
    live, file = workers.live, shutil.copy(workers.live.path / "bus.json", "alone.json")
    live.kill_coordinator()
    worker = workers.start(steps=900, wide=200, events={900: ("pause", "end")}, bus=file, checkpoint_dir="own")
    go_on = paused("end")
    eventually(lambda: len(list(live.path.parent.glob("own/spill/*/*.spill"))) > 2, "the records to be spilled")
    live.start_coordinator()
    eventually(lambda: live.client.status(timeout=60) is not None and shutil.copy(live.path / "bus.json", file))
    live.client.wait("trainer", step=899, state="running")
    go_on()
    worker.results()
    assert live.steps() == list(range(1, 901))
    assert list(live.path.parent.glob("own/spill/*/*")) == []


def test_records_go_to_the_workers_own_disk_when_the_buss_is_full(disk, ranks, processes):
    options = {"steps": 5, "bus": disk.path / "bus", "checkpoint_dir": "own"}
    with disk.full():
        worker = ranks.alone(jobs.train, **options)
        assert worker.results() == [5] and "join the history when this worker is started again" in worker.output()
    live = LiveBus(processes, disk.path / "bus")
    ranks.alone(jobs.train, **options).results()
    assert live.steps() == [1, 2, 3, 4, 5]
    live.client.close()


def test_a_damaged_spill_is_named(workers):
    live = workers.live
    live.kill_coordinator()
    workers.start(steps=3).results()
    path = min(live.path.glob("spill/*/*.spill"))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "history is incomplete" in history(live.path)[1]
    live.start_coordinator()
    live.wait_for_coordinator()
    with pytest.warns(UserWarning, match="history is incomplete"):
        assert live.steps("*", timeout=60) == []


@pytest.mark.parametrize("victims", ["journal.*", "journal.sqlite-wal"])
def test_a_journal_that_is_deleted_under_its_coordinator_comes_back_whole(workers, victims):
    live = workers.live
    workers.held()
    live.client.step("trainer", 3)
    for path in {*live.path.glob(victims), live.path / "journal.length"}:
        path.unlink()
    live.client.step("trainer", 2)
    eventually((live.path / "journal.length").exists)
    assert live.steps() == [1, 2, 3, 4, 5]
    live.kill_coordinator()
    assert history(live.path) == (all_of(5), "")


def test_a_live_workers_later_records_count_in_a_journal_that_has_lost_everything(workers):
    live, worker = workers.live, workers.held()
    live.client.step("trainer", 3)
    assert live.steps() == [1, 2, 3]
    live.kill_coordinator()
    for path in live.path.glob("journal.sqlite*"):
        path.write_bytes(b"")
    live.start_coordinator()
    live.client.wait("trainer", state="interrupted", timeout=60)
    live.client.step("trainer", 2)
    steps, told = history(live.path)
    # The worker sends earlier ones again if their receipt has died with the coordinator.
    assert len(steps) >= 2 and steps == all_of(5)[-len(steps) :] and "history is incomplete" in told
    kill(worker)


def test_no_checkpoint_passes_unscored_weights_that_a_full_disk_has_left_in_memory(workers, disk):
    bus, folder = workers.bus, disk.path / "own"
    workers.held(checkpoint_dir=folder)
    workers.held(job=jobs.evaluate, follows="trainer", every=2, score="all")
    bus.step("trainer", 1)
    eventually((folder / "waiting" / "evaluators.json").exists)
    with disk.full():
        bus.step("trainer", 1)
        with pytest.raises(busrun.BusrunError, match="No space left"):
            bus.checkpoint("trainer")
    bus.checkpoint("trainer")
    assert len(list(folder.glob("waiting/step-2-*/label.json"))) == 1
