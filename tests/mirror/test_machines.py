"""Runs that move between machines through their mirror."""

import contextlib
import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

import busrun
from busrun.checkpoint.manifest import entries_in
from tests.mirror import jobs
from tests.support import PATIENCE, assert_identical, cli, eventually, is_gone, json_lines


def history(bus):
    records = json_lines(cli("history", "--bus", bus, "--json").stdout)
    assert records
    return [(each["step"], each["rank"], each["values"]) for each in records]


def history_on(machine):
    [bus] = Path(machine).glob("runs/*/")
    return history(bus)


def mirrored_steps(keys):
    return sorted(int(each.split("-step-")[1].split("/")[0]) for each in keys if each.endswith("/manifest.json"))


def keys_in(folder):
    return [str(each) for each in Path(folder).rglob("*") if each.is_file()]


def test_an_empty_machine_continues_from_s3_with_its_history(ranks, bucket):
    unbroken = ranks.alone(jobs.train, machine="unbroken", own_bus=True)
    keywords = {"environment": bucket.environment | {"BUSRUN_MIRROR": bucket.url}, "own_bus": True}
    assert ranks.alone(jobs.train, machine="first", events={8: "SIGTERM"}, **keywords).exit_codes() == [143]
    assert mirrored_steps(bucket.keys()) == [6, 8]
    shutil.rmtree("first")
    second = ranks.alone(jobs.train, machine="second", **keywords)
    assert_identical(second.results()[0], unbroken.results()[0])
    assert "continuing from step 8" in second.output()
    assert history_on("second") == history_on("unbroken")
    assert mirrored_steps(bucket.keys()) == [18, 20]
    # The machine that comes after the end has nothing to train.
    third = ranks.alone(jobs.train, machine="third", **keywords)
    assert_identical(third.results()[0], unbroken.results()[0])
    assert history_on("third") == history_on("unbroken")


def test_a_bucket_that_is_down_costs_no_step_shows_in_status_and_catches_up(live, ranks, bucket):
    bus, keywords = live.client, {"environment": bucket.environment, "mirror": bucket.url, "bus": live.path}
    started = ranks.alone(jobs.train, machine="first", start_interrupted=True, **keywords)
    eventually(lambda: any(each.mirror and each.mirror.step == 0 for each in bus.status()))
    bucket.go_down()
    assert bus.step("trainer", 12)[0].step == 12
    eventually(lambda: bus.status()[0].mirror.problem)
    assert "its mirror has step 0, and has been behind since" in cli("status", "--bus", live.path).stdout
    bucket.proxy.is_up = True
    eventually(lambda: bus.status()[0].mirror == busrun.protocol.snapshot.Mirrored(step=12))
    eventually(lambda: mirrored_steps(bucket.keys()) == [9, 12])
    [uploader] = psutil.Process(started.processes[0].pid).children()
    started.signal(0, signal.SIGKILL)
    eventually(lambda: is_gone(uploader.pid))


def test_an_empty_machine_that_cannot_see_its_mirror_begins_nothing(ranks, bucket):
    started = ranks.alone(
        jobs.train, machine="first", environment=bucket.environment, mirror="s3://mistyped/run", own_bus=True
    )
    assert started.exit_codes() == [1] and "cannot use the mirror s3://mistyped/run" in started.output()
    assert not list(Path("first/runs").iterdir())


def test_sets_pins_and_aborts_reach_the_mirror_and_survive_a_kill_on_two_ranks(live, ranks, tmp_path):
    bus, keywords = live.client, {"mirror": tmp_path / "mirror", "frozen": 300_000, "start_interrupted": True}
    first = ranks(2, jobs.train, machine="first", bus=live.path, checkpoint_dir="saved", **keywords)
    bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    bus.step("trainer", 2)
    bus.pin("trainer", "warm")
    bus.step("trainer", 11)
    bus.abort("trainer", to=9)
    bus.step("trainer", 1)
    bus.set("trainer", {"lr": 0.5})

    def copy_has_all():
        shutil.rmtree("as it was", ignore_errors=True)
        # The uploader prunes meanwhile, and a copy counts only if it is of one moment.
        with contextlib.suppress(FileNotFoundError, shutil.Error):
            keys = keys_in("mirror")
            shutil.copytree("mirror", "as it was")
            has_set = any("0.5" in each.read_text() for each in Path("as it was").glob("*/index/*.json"))
            return has_set and keys == keys_in("mirror") and mirrored_steps(keys) == [2, 9]

    eventually(copy_has_all)
    bus.resume("trainer")
    expected = first.results()
    keywords = {"mirror": tmp_path / "as it was", "frozen": 300_000, "own_bus": True}
    for result, unbroken in zip(ranks(2, jobs.train, machine="second", **keywords).results(), expected, strict=True):
        assert_identical(result, unbroken)
    assert history_on("second") == history(live.path)
    [pinned] = Path("second").rglob("pin-warm")
    assert (pinned.parent / "rank-1.pt").exists()


def test_one_writer_at_a_time_and_a_machine_that_comes_back_goes_on_from_the_newer_state(ranks, tmp_path):
    keywords = {"mirror": f"file://{tmp_path}/mirror", "checkpoint_dir": "saved", "bus": False}
    unbroken = ranks.alone(jobs.train, machine="unbroken", bus=False)
    first = ranks.alone(jobs.train, machine="first", events={5: "go-on", 7: "SIGTERM"}, **keywords)
    first.says("blocked")
    rival = ranks.alone(jobs.train, machine="second", **keywords)
    assert rival.exit_codes() == [1] and "a live process on" in rival.output()
    Path("go-on").touch()
    assert first.exit_codes() == [143]
    assert ranks.alone(jobs.train, machine="second", events={13: "SIGTERM"}, **keywords).exit_codes() == [143]
    back = ranks.alone(jobs.train, machine="first", **keywords)
    assert_identical(back.results()[0], unbroken.results()[0])
    assert "continuing from step 13" in back.output()
    assert [each.step for each in entries_in(next(Path("first/saved/earlier-runs").iterdir()))] == [6, 7]


def test_another_run_is_refused_and_starting_over_keeps_the_old_one(ranks, tmp_path):
    keywords = {"checkpoint_dir": "saved", "bus": False, "events": {4: "SIGTERM"}}
    mirror = {"mirror": tmp_path / "mirror"}
    one, other = (
        ranks.alone(jobs.train, machine=name, **keywords | more) for name, more in (("one", mirror), ("other", {}))
    )
    assert one.exit_codes() == other.exit_codes() == [143]
    before = [each for each in keys_in("mirror") if "/index/" not in each]
    other = ranks.alone(jobs.train, machine="other", **keywords | mirror)
    assert other.exit_codes() == [1] and "it has another run" in other.output()
    edited = ranks.alone(jobs.train, machine="edited", rate=0.5, **keywords | mirror)
    assert edited.exit_codes() == [1] and "this run was edited" in edited.output()
    assert ranks.alone(jobs.train, machine="edited", rate=0.5, resume="never", **keywords | mirror).exit_codes() == [
        143
    ]
    assert set(before) < set(keys_in("mirror"))
    last = ranks.alone(jobs.train, machine="last", rate=0.5, **keywords | mirror)
    assert last.results() and "continuing from step 4" in last.output()


def folds(mirror):
    results = []
    for fold in range(2):
        model = torch.nn.Linear(1, 1)
        with busrun.attach(state={"model": model}, bus=False, checkpoint_dir=f"fold{fold}", mirror=mirror) as run:
            for _ in run.batches(range(1)):
                model.bias.data.fill_(fold)
        results.append(model.bias.item())
    return results


def test_the_runs_of_one_process_get_a_folder_each(ranks, tmp_path):
    assert ranks.alone(folds, mirror=tmp_path / "mirror").results() == [[0, 1]]
    assert sorted(each.name for each in Path("mirror").iterdir()) == ["trainer", "trainer,run-2"]


def test_a_damaged_head_is_fetched_again(ranks, tmp_path):
    keywords = {"machine": "first", "mirror": tmp_path / "mirror", "checkpoint_dir": "saved", "bus": False}
    assert ranks.alone(jobs.train, events={7: "SIGTERM"}, **keywords).exit_codes() == [143]
    (entries_in(Path("first/saved"))[-1].path / "state.pt").write_bytes(b"damaged")
    again = ranks.alone(jobs.train, **keywords)
    assert again.results() and "continuing from step 7" in again.output()


@pytest.mark.parametrize("harm", ["a file is lost", "a path leads outside"])
def test_what_someone_has_done_to_the_bucket(ranks, tmp_path, harm):
    keywords = {"mirror": tmp_path / "mirror", "checkpoint_dir": "saved", "bus": False}
    assert ranks.alone(jobs.train, machine="first", events={7: "SIGTERM"}, **keywords).exit_codes() == [143]
    if harm == "a file is lost":
        next(Path("mirror").glob("*/*/*-step-7/state.pt")).unlink()
    else:
        [path] = Path("mirror").glob("*/index/*")
        (index := json.loads(path.read_text()))["contents"]["texts"]["waiting/../../outside"] = "text"
        path.write_text(json.dumps(index))
    second = ranks.alone(jobs.train, machine="second", **keywords)
    assert second.exit_codes() == [0 if harm == "a file is lost" else 1] and not list(tmp_path.rglob("outside"))
    assert ("continuing from step 6" if harm == "a file is lost" else "is no file of a checkpoint") in second.output()
