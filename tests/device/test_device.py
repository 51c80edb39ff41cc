"""The code for GPUs, on a simulated accelerator."""

from pathlib import Path

import pytest

import busrun
from busrun.worker.moving import moves_between
from tests.device import jobs
from tests.ranks.test_fence import at_one_step
from tests.support import PATIENCE, assert_identical, eventually

WEIGHT_BYTES = 4 * jobs.WIDTH**2


def test_a_resume_is_exact_with_the_devices_own_random_state_also_on_another_device(on_device):
    unbroken = on_device(jobs.train)
    assert on_device(jobs.train, stop_at=3, checkpoint_dir="saved").exit_codes() == [143]
    moved = on_device(jobs.train, device="toy:1", stop_at=6, checkpoint_dir="saved")
    assert moved.exit_codes() == [143] and "be exact" not in moved.output()
    last = on_device(jobs.train, checkpoint_dir="saved", gpu_model="Toy 2")
    assert_identical(last.results()[0], unbroken.results()[0])
    assert "the model of GPU: was Toy 1, is Toy 2" in last.output()


def test_log_never_waits_for_the_device_and_takes_the_value_of_its_moment(live, on_device):
    started = on_device(jobs.log_while_busy, bus=live.path)
    started.says("busy")
    eventually(lambda: live.client.status()[0].step == 40)
    assert live.steps() in ([], [1])
    Path("go-on").touch()
    assert started.results() == [(0, 0)]
    assert [each.values["counter"] for each in live.client.metrics()] == list(range(1, 51))


def test_offloaded_ranks_free_the_device_wait_for_room_and_go_on_averaging(live, on_device):
    bus, unbroken = live.client, on_device(jobs.train, 2)
    started = on_device(jobs.train, 2, bus=live.path, start_interrupted=True)
    bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    assert at_one_step(bus.step("trainer", 3), 2) == 3
    weights = bus.weights("trainer")
    # The gradient and Adam's moments. The script's view keeps the weight there, and DDP its bucket.
    assert all(each.gpu_memory < 2.5 * WEIGHT_BYTES for each in bus.interrupt("trainer", offload=True))
    assert_identical(bus.weights("trainer"), weights)
    bus.checkpoint("trainer")
    bus.resume("trainer")
    results, expected = started.results(), unbroken.results()
    for rank in range(2):
        assert_identical(results[rank], expected[rank])
    assert results[0]["0.weight"].equal(results[1]["0.weight"]) and results[0]["view"].equal(results[0]["0.weight"][0])


def test_a_device_with_no_room_leaves_the_worker_holding(live, on_device):
    bus, unbroken = live.client, on_device(jobs.train)
    started = on_device(jobs.train, bus=live.path, start_interrupted=True)
    bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    bus.step("trainer", 3)
    bus.interrupt("trainer", offload=True)
    Path("capacity").write_text(str(2 * WEIGHT_BYTES))
    eventually(lambda: not Path("capacity").exists())
    with pytest.raises(busrun.BusrunError, match=r"still holds: .*out of memory"):
        bus.resume("trainer")
    Path("capacity").write_text(str(10**9))
    eventually(lambda: not Path("capacity").exists())
    bus.resume("trainer")
    assert_identical(started.results()[0], unbroken.results()[0])


def test_an_error_on_the_device_is_a_failure_with_its_traceback(live, on_device):
    assert on_device(jobs.train, bus=live.path, fail_at=4).exit_codes() == [1]
    [snapshot] = live.client.status()
    assert snapshot.state == "failed" and "the simulated device has failed" in snapshot.traceback


def test_a_trainer_takes_the_device_is_interrupted_exactly_and_gives_it_back(on_device):
    [(device, expected, weights, on_cpu, is_given_back)] = on_device(jobs.trainer_class).results()
    assert (device, is_given_back) == ("toy", True)
    assert_identical(weights, expected)
    assert_identical(on_cpu, expected)


@pytest.mark.parametrize(
    ("old", "new", "moves"),
    [
        (["cuda:0"], ["cuda:0"], {}),
        (["cuda:0"], ["cuda:1"], {"cuda:0": "cuda:1", "cuda:1": "cuda:0"}),
        (["cuda:0", "cuda:1"], ["cuda:1", "cuda:2"], {"cuda:0": "cuda:1", "cuda:1": "cuda:2", "cuda:2": "cuda:0"}),
        (["cuda:0"], ["xpu:0"], {}),
        (["cuda:0"], [], {}),
    ],
)
def test_devices_trade_places(old, new, moves):
    assert moves_between(old, new) == moves
