import json
from pathlib import Path

import pytest

import busrun
from busrun.console.profiles import describe_profiles
from busrun.protocol.profiles import PARTS
from busrun.worker.features.profiling.breakdown import seconds_by_part
from tests import nursery
from tests.inside.conftest import takes
from tests.pure.test_coordinator import snapshot
from tests.ranks import jobs
from tests.support import PATIENCE, SCRIPTS, cli, eventually, in_background, json_lines

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


def event(name, start, end, cat="cpu_op", **args):
    args = {key.replace("_", " "): each for key, each in args.items()}
    return {"ph": "X", "cat": cat, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "args": args}


def parts(*events):
    seconds = seconds_by_part([event("step", 0, 100), event("closing", 100, 200), *events], {"step"})
    assert sum(seconds.values()) == pytest.approx(100)
    return {part: round(each) for part, each in seconds.items() if each}


def test_each_moment_of_a_step_goes_to_one_part():
    assert parts(
        *(event("busrun data", 0, 10), event("busrun forward", 2, 4), event("busrun forward", 10, 30)),
        *(event("aten::index", 31, 32, Sequence_number=7), event("aten::mm", 33, 35, Sequence_number=7)),
        *(event(BACKWARD, 40, 60, Sequence_number=7), event("aten::mm", 40, 60), event("gloo:all_reduce", 50, 75)),
        *(event("Optimizer.step#SGD.step", 80, 85), event("busrun forward", 110, 190)),
    ) == {"data": 10, "forward": 22, "backward": 20, "communication": 15, "optimizer": 5, "other": 28}


def test_an_optimizer_that_runs_the_whole_step_has_only_its_update():
    whole = event("Optimizer.step#SGD.step", 0, 100)
    assert parts(whole, event(BACKWARD, 50, 90)) == {"backward": 40, "optimizer": 10, "other": 50}


def test_a_kernel_belongs_to_the_part_that_launched_it():
    assert parts(
        *(event("busrun forward", 0, 2), event("aten::mm", 1, 2, External_id=1), event(BACKWARD, 2, 4, External_id=2)),
        *(event("gemm", 2, 30, "kernel", External_id=1), event("gemm", 30, 70, "kernel", External_id=2)),
        *(event("ncclDevKernel_AllReduce", 60, 90, "kernel"), event("step", 0, 100, "gpu_user_annotation")),
    ) == {"forward": 30, "backward": 40, "communication": 20, "other": 10}


def test_the_slowest_rank_is_the_one_that_does_not_wait():
    def rank(number, **seconds):
        profile = {"seconds": dict.fromkeys(PARTS, 0.0) | seconds, "trace": f"/{number}.json", "steps": 3}
        return snapshot("a", rank=number, world_size=2), profile

    text = "\n".join(describe_profiles([rank(0, forward=0.1, communication=0.9), rank(1, forward=0.1, data=0.9)]))
    assert "The slowest is rank 1" in text and "Loading data limits it: 90%" in text and "/1.json" in text


def test_a_profile_finds_each_slow_part_and_changes_no_bit(live, slow, processes):
    bus, slow_parts = live.client, [each for each in PARTS if each != "communication"]
    bare = processes.start(SCRIPTS / "slow.py", imported=nursery.WITH_TORCH, BUSRUN_DISABLE=1, EPOCHS=20).ends()
    process = slow("interrupted", EPOCHS=20, PROFILED=1)
    with pytest.raises(busrun.BusrunError, match=r"it holds.*busrun resume trainer"):
        bus.profile("trainer")
    takes(other=0.03, validation=0.2)
    bus.resume("trainer")
    for part in slow_parts:
        takes(**{each: 0.03 * (each == part) for each in slow_parts})
        [profile] = bus.profile("trainer", steps=6)
        assert list(profile["seconds"]) == list(PARTS) and profile["seconds"][part] >= 0.03, profile
    assert "aten::addmm" in {each.get("name") for each in json.loads(Path(profile["trace"]).read_text())["traceEvents"]}
    assert "limits it" in cli("profile", "trainer", "-n", 2, "--bus", live.path).stdout
    takes(other=0, validation=0)
    assert process.ends().splitlines()[-1] == bare.splitlines()[-1]


def test_a_profile_that_is_cut_short_is_refused_and_leaves_the_profiler_free(live, slow):
    def begun(count):
        eventually(lambda: bus.stack("trainer")[0].count("profile from owner") == count)

    bus = live.client
    takes(other=0.02)
    process = slow(WORKERS=1, PROFILED=1)
    with pytest.raises(TimeoutError, match="withdrawn"):
        bus.profile("trainer", 1000, timeout=0.3)
    [line] = json_lines(cli("profile", "trainer", "-n", 11, "--json", "--bus", live.path).stdout)
    assert line["steps"] == 11 and line["seconds"]["other"] >= 0.02
    for cut, why in ((lambda: bus.interrupt("trainer"), "it was held"), (Path("own-profiler").touch, "of its own")):
        for _ in range(6):
            bus.resume("trainer")
        answer = in_background(bus.profile, "trainer", 1000)
        begun(1)
        cut()
        with pytest.raises(busrun.BusrunError, match=f"of the 1000 steps, and then .*{why}"):
            answer.result(PATIENCE)
    with pytest.raises(busrun.BusrunError, match="a profiler of its own running"):
        bus.profile("trainer")
    bus.terminate("trainer")
    process.ends()


def test_ranks_are_profiled_and_inspected_at_one_step(live, ranks):
    bus = live.client
    ranks(2, jobs.train, bus=live.path, epochs=10_000)
    bus.wait("trainer", step=1, timeout=PATIENCE)
    profiles = json_lines(cli("profile", "trainer", "-n", 6, "--json", "--bus", live.path).stdout)
    assert len({each["step"] for each in profiles}) == 1 and len({each["trace"] for each in profiles}) == 2
    assert all(seconds > 0 for each in profiles for seconds in each["seconds"].values())
    # One of busrun's own sends would end after the profiler, and spoil the heap.
    assert not [each for each in profiles if "gloo:send" in Path(each["trace"]).read_text()]
    assert [each["value"] for each in bus.inspect("trainer", "rank")] == [0, 1]
