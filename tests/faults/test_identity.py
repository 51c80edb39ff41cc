"""A run is known by what it is, and not by its path."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import busrun
from busrun import files
from busrun.checkpoint import manifest as checkpoint
from busrun.coordinator.directory_guard import AlreadyRunning
from busrun.coordinator.server import Coordinator
from busrun.protocol.errors import NoCoordinator, UsageError, WrongKey
from busrun.transport.directory import BusDirectory
from tests.faults import jobs
from tests.faults.conftest import Workers, checkpoint_steps, paused
from tests.support import LiveBus, cli, eventually, every_other, json_lines


@pytest.mark.parametrize("size", every_other([0, 2]))
@pytest.mark.parametrize("fate", ["renamed", "deleted"])
def test_a_run_whose_path_goes_to_another_keeps_to_itself(workers, processes, ranks, tmp_path, fate, size):
    path, first = workers.live.path, workers.held(size)
    workers.bus.step("trainer", 3)
    path.rename("moved") if fate == "renamed" else shutil.rmtree(path)
    second = Workers(LiveBus(processes, path), ranks)
    second.held()

    workers.bus.step("trainer", 2)
    [saved, *_] = workers.bus.checkpoint("trainer")
    [home] = tmp_path.glob("moved" if fate == "renamed" else "bus.deleted-*")
    assert Path(saved.checkpoint).parent == home / "checkpoints" / "trainer"
    eventually((home / "bus.json").exists)
    assert cli("terminate", "trainer", "--bus", home).returncode == 0
    assert first.results()[0] == 5
    assert {each["step"] for each in json_lines(cli("history", "--json", "--bus", home).stdout)} == {1, 2, 3, 4, 5}
    assert checkpoint_steps(path / "checkpoints" / "trainer") == [0]
    assert ([each.state for each in second.bus.status()], second.live.steps()) == (["interrupted"], [])
    second.bus.close()


@pytest.mark.parametrize("leaves_the_folder", [False, True])
def test_a_cut_off_worker_does_not_join_the_next_bus_of_that_path(workers, processes, leaves_the_folder):
    path = workers.live.path
    worker = workers.start(steps=9, events={3: ("pause", "deletion")}, checkpoint_dir="own")
    go_on = paused("deletion")
    workers.live.kill_coordinator()
    for each in list(path.iterdir()) if leaves_the_folder else [path]:
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    second = LiveBus(processes, path)
    with pytest.raises(NoCoordinator):
        workers.bus.status(timeout=1)
    assert second.client.status() == []
    go_on()
    assert worker.results() == [9]
    assert second.steps("*") == []
    second.client.close()


def test_a_checkpoint_directory_that_another_run_has_taken_is_left_to_it(ranks, tmp_path):
    first = ranks.alone(jobs.train, steps=9, events={3: ("pause", "deletion")}, checkpoint_dir="own")
    go_on = paused("deletion")
    shutil.rmtree("own")
    ranks.alone(jobs.train, steps=4, checkpoint_dir="own").results()
    go_on()
    first.results()
    [displaced] = tmp_path.glob("own.displaced-*")
    assert (checkpoint_steps("own"), checkpoint_steps(displaced)) == ([0, 4], [9])
    assert str(displaced) in first.output()


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("{")])
def test_the_connection_file_is_put_back_and_nobody_waits_for_it(workers, harm):
    file, worker = workers.live.path / "bus.json", workers.held()
    before = file.read_text()
    harm(file)
    assert workers.bus.weights("trainer").keys() == {"weight", "bias"}
    eventually(lambda: file.exists() and file.read_text() == before)
    workers.bus.terminate("trainer")
    worker.results()


def test_a_copy_is_another_bus(workers, processes):
    live = workers.live
    workers.held()
    copy = shutil.copytree(live.path, "copy", ignore=shutil.ignore_patterns("*-shm"))
    for name in (copy, f"{copy}/bus.json"):
        with pytest.raises(NoCoordinator, match="it is a copy"):
            busrun.connect(name, timeout=0).resume("trainer", timeout=0)
    live.kill_coordinator()
    address = json.loads((live.path / "bus.json").read_text())["address"]
    processes.busrun("coordinator", "--bus", copy, "--bind", address).says("Listening")
    with busrun.connect(copy, timeout=60) as other:
        with pytest.raises(WrongKey, match="a copy of it"):
            busrun.connect(live.path).resume("trainer")
        assert [each.state for each in other.status()] == ["lost"]


def test_a_bus_that_a_worker_makes_is_private(ranks, tmp_path):
    ranks.alone(jobs.train, steps=1, bus="new").results()
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("gs://bucket/x"), "file:///tmp/x", "simplecache::s3://x"])
def test_a_url_is_no_path(url, tmp_path):
    for keyword in ("checkpoint_dir", "bus"):
        with pytest.raises(UsageError, match="is a URL"):
            busrun.attach(state={}, **{keyword: url})
    for arguments in (["coordinator", "--bus", url], ["init", url], ["history", "--tensorboard", url]):
        assert "is a URL" in cli(*arguments).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("victim", ["digest", "load", "read_bytes", "iterdir"])
@pytest.mark.parametrize("passes", [True, False])
def test_a_read_error_condemns_no_checkpoint(monkeypatch, victim, passes):
    def first_step(epochs):
        with busrun.attach(state={"model": torch.nn.Linear(1, 1)}, checkpoint_dir="own") as run:
            return min(run.step for _ in run.epochs(epochs) for _ in run.batches(range(3)))

    owner = {"digest": checkpoint, "load": torch}.get(victim, Path)
    real, errors = getattr(owner, victim), [errno.EIO, errno.ESTALE] * (1 if passes else 99)

    def failing(path, **options):
        if errors and "own" in Path(path).parts:
            raise OSError(errors.pop(), "it does not answer")
        return real(path, **options)

    first_step(1)
    with monkeypatch.context() as patch:
        patch.setattr(files, "_RETRY_SECONDS", (0, 0))
        patch.setattr(owner, victim, failing)
        if passes:
            assert first_step(2) == 3
        else:
            with pytest.raises(busrun.BusrunError, match=r"it does not answer\. Nothing was changed"):
                first_step(2)
    assert first_step(3) == (6 if passes else 3)
    assert not Path("own/damaged").exists()


def test_a_coordinator_whose_lock_file_is_deleted_is_not_taken_for_gone(live):
    (live.path / "coordinator.lock").unlink()
    with pytest.raises(AlreadyRunning):
        Coordinator(BusDirectory(live.path))
    eventually((live.path / "coordinator.lock").exists)
    assert live.client.status() == [] and not list(live.path.parent.glob("*.deleted*"))
