"""Running a Trainer again, and carrying its state or weights into another."""

import itertools
import signal
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import busrun
from busrun.checkpoint.manifest import entries_in
from tests.support import assert_identical
from tests.trainer.parts import BATCHES, at_step, make, make_evaluator, parts, traced, unbroken


@pytest.mark.parametrize("directory", [None, "saved"])
def test_running_again_continues_refuses_or_counts_from_zero(directory):
    epochs = []
    expected = unbroken(7, scheduler=None)
    trainer = make(checkpoint_dir=directory, scheduler=None)
    trainer.add_hook("epoch_start", lambda each: epochs.append(each.epoch))
    trainer.run(max_epochs=5)
    torch.rand(3)
    trainer.run(max_epochs=7)
    assert_identical(trainer.weights(), expected)
    with pytest.raises(ValueError, match="reached 7 epochs"):
        trainer.run(max_epochs=4)
    trainer.run(max_epochs=7)
    trainer.run(max_epochs=9, steps=2)
    trainer.run(max_epochs=2, restart=True)
    assert epochs == [*range(7), *range(7), 7, 0, 1]
    assert trainer.step == 2 * BATCHES
    if directory:
        aside = sorted(Path("saved/earlier-runs").iterdir())
        assert [entries_in(each)[-1].step for each in (*aside, Path("saved"))] == [35, 37, 10]


def test_weights_that_were_changed_between_two_runs_are_those_that_train_on():
    trainer, seen = make(checkpoint_dir="saved", scheduler=None), []
    trainer.run(1)
    trainer.update_weights({"0.bias": torch.ones(8)}, only="0.bias")
    trainer.add_hook("batch_start", lambda each: seen.append(each.model[0].bias.sum().item()))
    trainer.run(2)
    assert seen[0] == 8


@pytest.mark.filterwarnings("ignore:the run is extended")
@pytest.mark.parametrize("same_process", [True, False])
def test_a_run_that_ended_at_a_step_goes_on_exactly(same_process):
    trainer = make(checkpoint_dir="saved")
    trace = traced(trainer, ["epoch_end"])
    for limit in (7, 10):
        trainer.run(max_steps=limit)
        assert (trainer.step, trainer.outcome, len(trace)) == (limit, "completed", limit // BATCHES)
        if not same_process:
            trainer = make(checkpoint_dir="saved")
            trainer.add_hook("epoch_end", trace.append)
    trainer.run(max_epochs=3)
    assert_identical(trainer.weights(), unbroken(3))


def test_a_callers_iterator_takes_the_loaders_place():
    def batches(first):
        return ((torch.full((2, 4), float(number)), torch.zeros(2).long()) for number in itertools.count(first))

    trainer, seen = make(), []
    trainer.add_hook("batch_end", lambda each: seen.append(int(each.batch[0][0, 0])))
    trainer.run(data=batches(0), steps=2)
    trainer.run(steps=1)
    trainer.run(data=batches(10), max_steps=5)
    trainer.run(max_steps=6)
    trainer.run(data=itertools.islice(batches(20), 2), steps=9)
    assert (seen, trainer.outcome) == ([0, 1, 2, 10, 11, 12, 20, 21], "completed")
    with pytest.raises(busrun.BusrunError, match="used up after one epoch"):
        make().run(2, data=itertools.islice(batches(0), 2))


@pytest.mark.parametrize("taken", ["interrupted", "batch_end", "epoch_end", "finished"])
def test_a_state_continues_in_another_trainer(taken):
    metrics = {"auroc": torchmetrics.AUROC("multiclass", num_classes=2)}
    whole = make(metrics=metrics)
    expected = whole.run(2)
    trainer, states = make(metrics=metrics), []
    if taken in ("interrupted", "finished"):
        trainer.run(2, steps=7) if taken == "interrupted" else trainer.run(1)
        states.append(trainer.state_bytes())
    else:
        trainer.add_hook(taken, lambda each: states.append(each.state_bytes()))
        trainer.run(2)
    for content in states:
        other = make(metrics=metrics)
        other.run(1, steps=1)
        other.load_state_bytes(content)
        assert other.run(2) == expected
        assert_identical(other.weights(), whole.weights())


def test_a_state_that_cannot_be_taken_or_loaded_says_why():
    trainer = make()
    before, content = trainer.weights(), make(model=nn.Linear(4, 2)).state_bytes()
    with pytest.raises(busrun.BusrunError, match="does not fit, so nothing was loaded"):
        trainer.load_state_bytes(content)
    # The first file's entry in the archive says at this place how it is compressed.
    method = content.index(b"PK\1\2") + 10
    for damaged in (content[:-30], content[:method] + b"\x08" + content[method + 1 :]):
        with pytest.raises(ValueError, match="not the bytes"):
            trainer.load_state_bytes(damaged)
    with pytest.raises(ValueError, match="use update_weights"):
        trainer.load_state_dict(before)
    assert_identical(trainer.weights(), before)
    trainer.add_hook("backward", lambda each: each.state_dict())
    with pytest.raises(ValueError, match="middle of a step"):
        trainer.run(1)


def test_weights_go_through_a_filter_and_a_file():
    trainer, other = make(), make()
    trainer.run(1)
    head = trainer.weights("2")
    assert list(head) == list(trainer.weights(lambda name: name[0] == "2")) == ["2.weight", "2.bias"]
    before = other.weights()
    with pytest.raises(busrun.BusrunError, match=r"missing: 0\.bias, 0\.weight"):
        other.update_weights(head)
    with pytest.raises(busrun.BusrunError, match="shapes"):
        other.update_weights({"0.bias": torch.ones(8), "2.bias": torch.ones(3)}, strict=False)
    with pytest.raises(ValueError, match="matches none"):
        other.weights("head.*")
    assert_identical(other.weights(), before)
    assert other.update_weights({**head, "stranger": torch.ones(1)}, strict=False) == list(head)
    assert_identical(other.weights(), before | head)
    assert other.update_weights(trainer.weights(), only=["*.bias"]) == ["0.bias", "2.bias"]

    trainer.save_model("model.safetensors", round=7)
    for path in (".", "model.safetensors/inside"):
        with pytest.raises(busrun.BusrunError, match="cannot write"):
            trainer.save_model(path)
    assert other.load_model("model.safetensors") == 7
    assert_identical(other.weights(), trainer.weights())


def test_a_weight_that_is_tied_to_an_updated_one_follows_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    make_evaluator(model=model).update_weights({"0.weight": torch.ones(2, 2)}, strict=False)
    assert model[1].weight.sum() == 4


def test_ctrl_c_leaves_a_run_that_the_next_call_continues():
    trainer = make()
    at_step(trainer, 7, lambda: signal.raise_signal(signal.SIGINT))
    trainer.add_hook("epoch_start", lambda each: each.model[0].bias.data.mul_(0.5))
    with pytest.raises(KeyboardInterrupt):
        trainer.run(3)
    assert trainer.step == 7
    trainer.run()
    whole = make()
    whole.add_hook("epoch_start", lambda each: each.model[0].bias.data.mul_(0.5))
    whole.run(3)
    assert_identical(trainer.weights(), whole.weights())


@pytest.mark.filterwarnings("ignore:the run is extended")
@pytest.mark.parametrize("stop", [3, 12, 18])
def test_a_script_with_several_runs_starts_again_where_it_stopped(stop):
    def script(directory, stop=None):
        trainer, made = make(checkpoint_dir=directory, ignore="made"), itertools.count(1)
        trainer.add_hook("batch_end", lambda _: next(made) == stop and signal.raise_signal(signal.SIGINT))
        trainer.run(2)
        trainer.run(3)
        trainer.run(1, restart=True)
        return trainer.weights(), next(made) - 1

    expected, _ = script("whole")
    with pytest.raises(KeyboardInterrupt):
        script("saved", stop)
    for made in (20 - stop, 0):
        weights, steps = script("saved")
        assert steps == made
        assert_identical(weights, expected)


def test_a_cell_that_runs_again_takes_over_from_the_interrupted_trainer():
    make(checkpoint_dir="saved").run(3, steps=7)
    trainer = make(checkpoint_dir="saved")
    trace = traced(trainer, ["resume", "batch_end"])
    trainer.run(3)
    assert trace[:2] == [("resume", 1, 7), ("batch_end", 1, 8)]
    assert_identical(trainer.weights(), unbroken(3))


@pytest.mark.parametrize("steps", [0, 3])
def test_a_loaded_state_wins_over_the_directory_and_keeps_its_run_aside(steps):
    source = make()
    if steps:
        source.run(1, steps=steps)
    state = source.state_dict()
    make(checkpoint_dir="saved").run(4)
    trainer = make(checkpoint_dir="saved", checkpoint_every=1)
    trainer.load_state_dict(state)
    trainer.run(2)
    assert_identical(trainer.weights(), unbroken(2))
    assert entries_in(next(Path("saved/earlier-runs").iterdir()))[-1].step == 4 * BATCHES


def test_the_best_weights_travel_with_the_state():
    rule = {"metric": "val_loss", "mode": "max", "patience": 9}
    source, receiver = (make(checkpoint_dir=name, early_stopping=rule, scheduler=None) for name in ("one", "other"))
    source.run(2)
    receiver.load_state_bytes(source.state_bytes())
    source.load_best()
    for _ in range(2):
        receiver.load_best()
        assert_identical(receiver.weights(), source.weights())
        receiver.run(max_steps=11) if receiver.step == 10 else None
    assert receiver.best.path == str(Path("other/best").absolute())


@pytest.mark.filterwarnings("ignore:the run is extended")
def test_a_script_that_changes_things_between_its_runs_starts_again_exactly():
    def script(directory, stop=None):
        trainer = make(checkpoint_dir=directory, params={"weight": 1.0})
        trainer.add_hook("regularizer", lambda each: setattr(each, "loss", each.loss * each.params["weight"]))
        trainer.add_hook("batch_end", lambda each: each.params["weight"] == 1 and each.step == 3 and each.terminate())
        trainer.add_hook("batch_end", lambda each: each.step == stop and signal.raise_signal(signal.SIGINT))
        trainer.run(2)
        trainer.optimizer.param_groups[0]["lr"], trainer.params["weight"] = 0.2, 3.0
        trainer.run(3, restart=True, data=data)
        assert trainer.params["weight"] == 3
        return trainer.weights()

    data = DataLoader(parts()[3], 4)
    expected = script("whole")
    with pytest.raises(KeyboardInterrupt):
        script("saved", stop=7)
    assert_identical(script("saved"), expected)
