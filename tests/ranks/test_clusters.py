"""What launchers, file systems and older wrappers do to a worker."""

import errno
import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import busrun
from busrun import heartbeat, locks
from busrun.transport.directory import BusDirectory
from tests.ranks import jobs
from tests.support import PATIENCE, assert_identical, cli


def flat_shards(stop=None, uses_own_parameters=False, **attach):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(
        jobs.new_model(), device_id=torch.device("cpu"), use_orig_params=uses_own_parameters
    )
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(dist.get_rank())
    with busrun.attach(**attach) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(3)):
                optimizer.zero_grad()
                model(torch.randn(4, 5)).square().mean().backward()
                optimizer.step()
                if run.step + 1 == stop:
                    os.kill(os.getpid(), signal.SIGTERM)
    return model.state_dict()


@pytest.mark.parametrize("uses_own_parameters", [False, True])
def test_fully_sharded_data_parallel_is_steered_and_resumes_exactly(live, ranks, uses_own_parameters):
    bus, keywords = live.client, {"uses_own_parameters": uses_own_parameters}
    unbroken = ranks(2, flat_shards, **keywords)
    first = ranks(2, flat_shards, stop=4, bus=live.path, start_interrupted=True, **keywords)
    bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    bus.step("trainer", 2)
    assert bus.weights("trainer")["3.weight"].shape == (67, 67)
    bus.abort("trainer")
    assert_identical(bus.weights("trainer"), jobs.new_model().state_dict())
    bus.resume("trainer")
    assert first.exit_codes() == [143] * 2
    if uses_own_parameters:
        more = ranks(3, flat_shards, bus=live.path, **keywords)
        assert more.exit_codes() == [1] * 3 and "Start it on 2" in more.output()
    for result, expected in zip(
        ranks(2, flat_shards, bus=live.path, **keywords).results(), unbroken.results(), strict=True
    ):
        assert_identical(result, expected)


def one_never_attaches(seconds, dies):
    dist.barrier()
    time.sleep(seconds * dist.get_rank())
    if dies and dist.get_rank():
        os._exit(3)
    with busrun.attach(state={}):
        return jobs.all_reduced(torch.ones(1)).item()


def test_a_rank_that_dies_before_attach_ends_the_others_and_a_late_one_does_not(ranks):
    died, late = ranks(2, one_never_attaches, seconds=0, dies=True), ranks(2, one_never_attaches, seconds=3, dies=False)
    assert died.exit_codes() == [1, 3] and "rank 1 has ended before it came to attach" in died.output(0)
    assert late.results() == [2, 2]


def test_tasks_of_srun_with_no_process_group_are_refused_unless_told_apart(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    with pytest.raises(busrun.BusrunError, match="one of srun's 2 tasks"), busrun.attach(checkpoint_dir="saved"):
        pass
    with busrun.attach(state={}, checkpoint_dir="fold-1") as run:
        pass
    assert run.outcome == "completed"


def test_a_directory_in_which_nothing_can_be_renamed_is_refused_at_the_start():
    unsupported = OSError(errno.ENOSYS, "Function not implemented")
    with (
        mock.patch.object(Path, "rename", side_effect=unsupported),
        pytest.raises(busrun.BusrunError, match=r"cannot be renamed .* mirror"),
        busrun.attach(state={}, checkpoint_dir="saved"),
    ):
        pass
    assert not list(Path("saved").glob(".partial*"))


@pytest.fixture
def other_host(monkeypatch):
    """Holds a lock as a process does whose host has locks of its own: only its beat shows. Gives a way to kill it."""
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.4)
    is_dead = threading.Event()

    def hold(lock):
        lock.parent.mkdir(exist_ok=True)
        lock.touch()
        holder = lock.with_name(f"{lock.name}.holder").open("wb", buffering=0)

        def beat():
            os.pwrite(holder.fileno(), heartbeat.beat().replace(b'"host": "', b'"host": "other-'), 0)

        def keep_beating():
            with holder:
                while not is_dead.wait(0.02):
                    beat()

        beat()
        (thread := threading.Thread(target=keep_beating)).start()
        return lambda: (is_dead.set(), thread.join())

    yield hold
    is_dead.set()


def test_a_writer_on_a_host_with_locks_of_its_own_keeps_others_out_until_it_dies(other_host):
    kill = other_host(Path("saved", "lock"))
    with pytest.raises(busrun.BusrunError, match="another process is writing"), busrun.attach(checkpoint_dir="saved"):
        pass
    kill()
    with busrun.attach(state={}, checkpoint_dir="saved") as run:
        assert b"other-" not in Path("saved", "lock.holder").read_bytes()
    assert run.outcome == "completed" and not Path("saved", "lock.holder").read_bytes()


def test_a_coordinator_on_such_a_host_counts_as_live(other_host):
    bus = BusDirectory(Path("bus").absolute())
    kill = other_host(bus.lock)
    assert bus.has_coordinator() and "already running" in cli("coordinator", "--bus", "bus").stderr
    kill()
    assert not bus.has_coordinator()
