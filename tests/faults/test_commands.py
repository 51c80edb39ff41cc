"""An acknowledged command survives a kill, and a refused one has changed nothing."""

import shutil
from pathlib import Path

import pytest
import torch

import busrun
from tests.faults import jobs
from tests.faults.conftest import checkpoint_steps, kill
from tests.support import eventually

WEIGHTS = {"weight": torch.ones(1, 2), "bias": torch.tensor([5.0])}


def column(bus, key):
    return [each.values.get(key) for each in bus.metrics("trainer") if each.rank == 0]


@pytest.mark.parametrize("size", [0, 2])
def test_loaded_weights_and_a_calls_changes_survive_a_kill(workers, size):
    bus, first = workers.bus, workers.held(size)
    bus.step("trainer", 3)
    bus.call("trainer", "look")
    assert checkpoint_steps(workers.live.path / "checkpoints" / "trainer") == [0], "a look needs no checkpoint"
    bus.load_weights("trainer", WEIGHTS)
    bus.call("trainer", "note", {"text": "kept"})
    kill(first)
    workers.held(size)
    assert bus.call("trainer", "look") == [[["kept"], 6.0]] * (size or 1)


@pytest.mark.parametrize("size", [0, 2])
def test_on_a_full_disk_changes_are_refused_whole_and_a_terminate_stays(workers, disk, size):
    bus, options = workers.bus, {"checkpoint_dir": disk.path / "own"}
    first = workers.held(size, **options)
    bus.step("trainer", 2)
    before = bus.call("trainer", "look")
    with disk.full():
        for command, arguments in (("set", [{"a": 1}]), ("load_weights", [WEIGHTS]), ("call", ["note", {"text": "x"}])):
            with pytest.raises(busrun.BusrunError, match=r"refused: .*No space left"):
                getattr(bus, command)("trainer", *arguments)
        assert (bus.call("trainer", "look"), bus.status()[0].params["a"]) == (before, 0)
        bus.terminate("trainer", checkpoint=False)
        first.results()
    again = workers.start(size, **options)
    assert again.results()[0] == 0 and "this run was terminated" in again.output()


def test_commands_push_no_checkpoint_out_and_an_abort_undoes_them(workers):
    bus = workers.bus
    workers.held(keep=2)
    bus.step("trainer", 5)
    bus.checkpoint("trainer")
    before = bus.call("trainer", "look")
    for step in range(4):
        bus.step("trainer", 1 + step % 2)
        bus.call("trainer", "note", {"text": "x"})
    # Of the commands' own, the last `keep` stay: a rollback cannot make a call again.
    assert checkpoint_steps(workers.live.path / "checkpoints" / "trainer") == [0, 5, 9, 11]
    assert (bus.abort("trainer")[0].step, bus.call("trainer", "look")) == (5, before)


def test_a_function_with_no_signature_can_be_called(workers):
    workers.held()
    assert workers.bus.call("trainer", "builtin") == [True]
    with pytest.raises(busrun.BusrunError, match="builtin raised TypeError"):
        workers.bus.call("trainer", "builtin", {"x": 1})


def test_a_failed_call_that_cannot_be_undone_holds_all_ranks(workers):
    workers.held(2)
    with pytest.raises(busrun.BusrunError, match=r"half grown.*could not be undone"):
        workers.bus.call("trainer", "grow")
    assert all("could not be undone" in each.reason for each in workers.bus.interrupt("trainer"))


def test_checkpoints_that_are_deleted_are_made_up_for_at_once(workers):
    worker, folder = workers.held(), workers.live.path / "checkpoints"
    workers.bus.step("trainer", 2)
    workers.bus.set("trainer", {"a": 4})
    shutil.rmtree(folder)
    eventually(lambda: checkpoint_steps(folder / "trainer") == [2])
    kill(worker)
    workers.held()
    assert [(each.step, each.params["a"]) for each in workers.bus.status()] == [(2, 4)]


def test_with_no_place_for_its_checkpoints_a_worker_refuses_what_has_to_be_written(workers, tmp_path):
    worker = workers.held(checkpoint_dir=tmp_path / "disk" / "own")
    shutil.rmtree(tmp_path / "disk")
    (tmp_path / "disk").touch()
    with pytest.raises(busrun.BusrunError, match="the checkpoint directory is gone"):
        workers.bus.terminate("trainer", checkpoint=False)
    with pytest.raises(busrun.BusrunError, match="have ended, but a restart would continue the run"):
        workers.bus.terminate("trainer", force=True)
    worker.exit_codes()


def test_a_forced_end_on_a_full_disk_stays(workers, disk):
    first = workers.held(checkpoint_dir=disk.path / "own")
    with disk.full():
        assert workers.bus.terminate("trainer", force=True)[0].forced
        first.exit_codes()
    workers.start(checkpoint_dir=disk.path / "own").says("this run was terminated")


@pytest.mark.parametrize(("size", "fails_on"), [(0, 0), (2, 1)])
def test_a_call_that_fails_is_undone_on_all_ranks(workers, size, fails_on):
    workers.held(size)
    before = workers.bus.call("trainer", "look")
    with pytest.raises(busrun.BusrunError, match="half done") as refusal:
        workers.bus.call("trainer", "note", {"text": "x", "fails_on": fails_on})
    assert "applied" not in str(refusal.value)
    assert workers.bus.call("trainer", "look") == before


def test_sets_made_while_lost_steps_are_repeated_join_the_earlier_ones(workers):
    bus, worker = workers.bus, workers.held()
    bus.step("trainer", 4)
    bus.set("trainer", {"a": 1, "b": 1})
    for _ in range(2):
        kill(worker)
        worker = workers.held()
        if bus.step("trainer", 2)[0].params["b"] == 0:
            bus.set("trainer", {"b": 2})
    bus.step("trainer", 4)
    assert (column(bus, "a"), column(bus, "b")) == ([0, 0, 0, 0, 1, 1], [0, 0, 2, 2, 2, 2])


@pytest.mark.parametrize("harm", ["damage", "delete", "delete all"])
def test_a_set_outlives_harm_to_the_files(workers, harm):
    bus, worker, folder = workers.bus, workers.held(), workers.live.path / "checkpoints" / "trainer"
    bus.step("trainer", 2)
    if harm == "delete all":
        shutil.rmtree(folder)
    bus.set("trainer", {"a": 4})
    kill(worker)
    since = folder / "since.json"
    if harm == "damage":
        since.write_text(since.read_text().replace('"a":4', '"a":5'))
    elif harm == "delete":
        since.unlink()
    workers.held()
    assert bus.step("trainer", 3)[0].params["a"] == 4


def test_commands_that_are_beyond_saving_stop_a_restart_until_it_is_asked_for(workers):
    worker, folder = workers.held(), workers.live.path / "checkpoints" / "trainer"
    workers.bus.set("trainer", {"a": 4})
    kill(worker)
    for path in folder.glob("since.*"):
        path.write_text("?")
    workers.start().says("Continue without those with --resume")
    assert workers.start(steps=2, resume="always").results() == [2]


def test_a_set_before_a_lazy_models_first_checkpoint_survives(workers):
    worker = workers.held(is_lazy=True)
    workers.bus.set("trainer", {"a": 3})
    kill(worker)
    workers.held(is_lazy=True)
    assert workers.bus.step("trainer")[0].metrics["a"] == 3


def test_an_evaluator_keeps_what_commands_changed_until_it_has_finished(workers):
    bus, worker = workers.bus, workers.held(job=jobs.evaluate)
    bus.set("evaluator", values := {"a": 2, "lr": 0.5, "max_iter": 3})
    with pytest.raises(busrun.BusrunError, match="max_iter takes a whole number"):
        bus.set("evaluator", {"max_iter": 2.5})
    bus.load_weights("evaluator", WEIGHTS)
    kill(worker)
    worker = workers.held(job=jobs.evaluate)
    assert (bus.call("evaluator", "look"), bus.terminate("evaluator")[0].params) == ([5.0], values)
    worker.results()
    workers.held(job=jobs.evaluate)
    assert bus.status()[0].params == {"a": 0, "lr": 1}


def test_the_history_has_the_rate_in_effect(workers):
    workers.held()
    workers.bus.step("trainer")
    workers.bus.set("trainer", {"lr": 0.25})
    workers.bus.step("trainer", 2)
    assert column(workers.bus, "lr_effective") == [None, 0.25, 0.125]


@pytest.mark.parametrize(("size", "failures", "saved"), [(0, 1, [0, 4, 6]), (0, 2, [0, 5, 6]), (2, 2, [0, 5, 6])])
def test_a_state_dict_that_fails_costs_that_save_at_most(workers, size, failures, saved):
    events = {4: ("fail_saves", failures, size // 2)}
    worker = workers.start(size, steps=6, events=events, checkpoint_every=4, checkpoint_dir="own")
    assert worker.results()[0] == 6 and "not now" in worker.output()
    assert checkpoint_steps("own") == saved


def test_a_state_dict_that_goes_on_failing_makes_the_worker_hold(workers):
    worker = workers.start(steps=20, events={4: ("fail_saves", 99)}, checkpoint_every=4)
    [held] = workers.bus.wait("trainer", state="interrupted")
    assert held.step == 7 and "not now" in held.reason
    Path("failures-0").unlink()
    workers.bus.resume("trainer")
    assert worker.results() == [20]
