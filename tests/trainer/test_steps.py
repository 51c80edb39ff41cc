"""What a Trainer computes, against the plain loop that it stands for."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler

import busrun
from busrun.notices import BusrunWarning
from tests.support import assert_identical, eventually, in_background
from tests.trainer.parts import BATCHES, EVENTS, SAMPLES, make, make_evaluator, parts, traced, unbroken


def penalty(model):
    return 0.1 * model[0].weight.square().sum()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_norm": 0.1, "regularizer": penalty, "schedule": "step"},
        {"schedule": "manual", "timers": True, "measure": True, "metrics": ["accuracy"]},
        {"precision": "bf16"},
        {"precision": "fp16", "clip_norm": 0.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_trainer_gives_the_weights_of_the_plain_loop(options):
    model, optimizer, scheduler, data = parts()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(options.get("precision"))
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    loader = DataLoader(data, 4, shuffle=True)
    with busrun.attach(state={"model": model}) as run:
        for _ in run.epochs(3):
            for inputs, targets in run.batches(loader):
                with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                    loss = cross_entropy(model(inputs), targets) + (penalty(model) if "regularizer" in options else 0)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                if "clip_norm" in options:
                    nn.utils.clip_grad_norm_(model.parameters(), options["clip_norm"])
                scaler.step(optimizer)
                scaler.update()
                if options.get("schedule") == "step":
                    scheduler.step()
            if "schedule" not in options:
                scheduler.step()
    assert_identical(unbroken(3, **options), model.state_dict())


def test_an_accumulated_step_is_that_of_one_large_batch_however_the_samples_are_dealt():
    def weights(batch_size, accumulate):
        model, _, _, data = parts()
        model[1].p = 0.0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        trainer = make(
            model=model,
            optimizer=optimizer,
            scheduler=None,
            data=data,
            shuffle=False,
            batch_size=batch_size,
            accumulate=accumulate,
        )
        trainer.run(2)
        assert trainer.step == 4
        return trainer.weights()

    torch.testing.assert_close(weights(4, 3), weights(12, 1))


def test_every_kind_of_data_trains_alike():
    points, labels = parts()[3].tensors
    expected = unbroken(2)
    assert_identical(unbroken(2, data=parts()[3], batch_size=4), expected)
    arrays = {"y": labels.numpy().astype(np.int32), "x": points.double().numpy()}
    assert_identical(unbroken(2, data={"train": arrays}, batch_size=4), expected)
    assert_identical(unbroken(2, data=lambda: arrays, batch_size=4), expected)


def test_splits_from_a_function_are_validated_on_when_a_run_is_given_its_own_data():
    data = parts()[3]
    assert "val_loss" in make(data=lambda: {"val": data}).run(1, data=data)


def test_a_samplers_epoch_is_set():
    data = parts()[3]
    loader, seen = DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0)), []
    trainer = make(data=loader)
    trainer.add_hook("epoch_end", lambda _: seen.append(loader.sampler.epoch))
    trainer.run(3)
    assert seen == [0, 1, 2]


def test_scores_give_each_sample_the_same_weight():
    model, _, _, data = parts()
    output, targets = model.eval()(data.tensors[0]).detach(), data.tensors[1]
    metrics = {
        "accuracy": "accuracy",
        "auroc": torchmetrics.AUROC("multiclass", num_classes=2),
        "recall": torchmetrics.Recall("multiclass", num_classes=2, average=None),
        "margin": lambda output, _: output[:, 0].mean(),
    }
    recall = metrics["recall"].clone()(output, targets)
    expected = {
        "loss": cross_entropy(output, targets).item(),
        "accuracy": (output.argmax(1) == targets).float().mean().item(),
        "auroc": metrics["auroc"].clone()(output, targets).item(),
        "recall_0": recall[0].item(),
        "recall_1": recall[1].item(),
        "margin": output[:, 0].mean().item(),
    }
    evaluator = make_evaluator(metrics=metrics)
    for _ in range(2):
        assert evaluator.run() == pytest.approx(expected, abs=1e-6)
        assert evaluator.step == BATCHES
    assert evaluator.model.training
    assert make(metrics=metrics, batch_size=4).evaluate("val") == pytest.approx(expected, abs=1e-6)
    first_two = cross_entropy(output[:8], targets[:8]).item()
    assert evaluator.run(max_steps=2)["loss"] == pytest.approx(first_two)
    assert make(batch_size=4).evaluate(data, steps=2)["loss"] == pytest.approx(first_two)


def test_schedulers_step_on_a_metric_or_by_their_kind():
    model, optimizer, _, _ = parts()
    plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    trainer = make(model=model, optimizer=optimizer, scheduler=plateau, schedule="flat")
    trainer.add_hook("epoch_end", lambda each: each.log(flat=1.0))
    trainer.run(3)
    assert optimizer.param_groups[0]["lr"] == 0.05 / 4

    schedulers = {"plateau": ReduceLROnPlateau(optimizer), "cycle": OneCycleLR(optimizer, 0.1, total_steps=50)}
    metrics = make(model=model, optimizer=optimizer, scheduler=schedulers, schedule={"plateau": "val_loss"}).run(1)
    assert (schedulers["cycle"].last_epoch, schedulers["plateau"].best) == (BATCHES, metrics["val_loss"])


def test_several_models_and_optimizers_all_learn():
    class Pair(busrun.Trainer):
        def build_model(self):
            return {"encoder": nn.Linear(4, 3), "head": nn.Linear(3, 2)}

        def build_optimizer(self):
            return {key: torch.optim.SGD(model.parameters(), lr=0.1) for key, model in self.models.items()}

        def build_data(self):
            return parts()[3]

        def on_forward(self):
            self.loss = cross_entropy(self.models["head"](self.models["encoder"](self.batch[0])), self.batch[1])

    trainer = Pair(checkpoint_dir="saved")
    before = {key: trainer.weights(key=key)["weight"] for key in trainer.models}
    trainer.run(1)
    assert not any(torch.equal(before[key], model.weight) for key, model in trainer.models.items())
    assert set(trainer.state_dict()["state"]) > {"encoder", "encoder_optimizer", "head", "head_optimizer"}


def test_hooks_run_in_order_and_can_be_replaced_and_removed():
    calls = []

    class Own(busrun.Trainer):
        def on_epoch_end(self):
            calls.append("method")

        def on_evaluate_epoch_end(self):
            calls.append(f"scored {sorted(self.metrics)}")

    def first(_):
        calls.append("first")
        return False

    trainer = make(Own)
    trace = traced(trainer)
    trainer.add_hook("epoch_end", first)
    trainer.add_hook("epoch_end", lambda _: calls.append("second"))
    trainer.run(1)
    step = ["batch_start", "forward", "regularizer", "backward", "update", "batch_end"]
    assert [each[0] for each in trace] == ["fit_start", "epoch_start", *step * BATCHES, "epoch_end", "fit_end"]
    assert [each[2] for each in trace if each[0] == "batch_end"] == [1, 2, 3, 4, 5]
    assert calls == ["scored ['loss']", "method", "first", "second"]

    calls.clear()
    trainer.replace_hook("epoch_end", lambda _: calls.append("other"), old=first)
    trainer.remove_hook("epoch_end")
    trainer.remove_hook("update", trainer.on_update)
    trainer.replace_hook("forward", lambda each: setattr(each, "loss", each.model[0].bias.sum() * 0 + 7))
    before = trainer.weights()
    assert trainer.run(2) == {"train_loss": 7, "val_loss": 7}
    assert calls == ["scored ['loss']", "other", "second"]
    assert_identical(trainer.weights(), before)


def test_fine_tuning_has_its_own_optimizer_and_hooks_and_leaves_the_run_alone():
    trainer, rates = make(), []
    own = traced(trainer)
    trainer.add_hook("batch_end", lambda each: rates.append(each.optimizer.param_groups[0]["lr"]), mode="fine_tune")
    trainer.run(2, steps=3)
    before, events = trainer.weights(), len(own)
    assert "loss" in trainer.fine_tune(steps=7, optimizer={"lr": 0.001})
    assert (rates, len(own), trainer.step) == ([0.001] * 7, events, 3)
    assert not torch.equal(before["0.weight"], trainer.model[0].weight)
    trainer.fine_tune(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.25), data="val")
    assert rates[7:] == [0.25]
    trainer.update_weights(before)
    trainer.run()
    assert_identical(trainer.weights(), unbroken(2))


def test_measures_timers_and_the_bar(capsys):
    trainer = make(measure=True, timers=True, progress=True)
    trainer.run(1)
    assert trainer.measures == {"parameters": 58, "model_bytes": 232, "flops_per_sample": 2 * (4 * 8 + 8 * 2)}
    assert {phase for phase, seconds in trainer.seconds.items() if seconds > 0} == {
        "data",
        "forward",
        "backward",
        "update",
    }
    assert "step 5/5" in capsys.readouterr().err


def test_a_failed_count_of_flops_warns_once_and_training_goes_on():
    def refuse(module, _inputs):
        assert module.training

    trainer = make(measure=True, validate=False)
    trainer.model.register_forward_pre_hook(refuse)
    with pytest.warns(BusrunWarning, match="cannot count the model's FLOPs") as caught:
        trainer.run(2)
    assert (len(caught), trainer.measures["parameters"]) == (1, 58)
    assert_identical(trainer.weights(), unbroken(2))


def test_data_is_built_by_one_process_at_a_time(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    holder = "from busrun.trainer.splits import _one_process_at_a_time as one; one(lambda: input('building\\n'))"
    with subprocess.Popen(
        [sys.executable, "-c", holder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as other:
        assert other.stdout.readline() == b"building\n"
        built = []
        done = in_background(make(data=lambda: built.append(1) or parts()[3]).run, 1)
        eventually(lambda: "waiting for another process" in capsys.readouterr().err)
        assert not built
        other.communicate(b"\n")
    assert "train_loss" in done.result(60)


class Misspelt(busrun.Trainer):
    def on_epoch_ned(self):
        pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make().add_hook("batch_ned", print), f"nearest is 'batch_end'.*{', '.join(sorted(EVENTS))}"),
        (lambda: make().add_hook("batch_end", print, mode="finetune"), "nearest is 'fine_tune'"),
        (lambda: make().add_hook("batch_end", None), "a hook is a function"),
        (lambda: make().remove_hook("batch_end", print), "has no hook print"),
        (lambda: make_evaluator().add_hook("backward", print), "unknown hook 'backward'"),
        (lambda: make(Misspelt), "nearest is 'on_epoch_end'"),
        (lambda: make(metrics=["acuracy"]), "nearest is 'accuracy'"),
        (lambda: make(metrics=[torchmetrics.MeanMetric(), torchmetrics.MeanMetric()]), "the same name"),
        (lambda: make(validate=parts()[3]), "takes a split's name"),
        (lambda: make(acumulate=2), "nearest is 'accumulate'"),
        (lambda: make(schedule="epcoh"), "nearest is 'epoch'"),
        (lambda: make(scheduler=ReduceLROnPlateau(parts()[1])), "steps on a metric"),
        (lambda: make(scheduler=ReduceLROnPlateau(parts()[1]), schedule="val_los").run(1), "nearest is 'val_loss'"),
        (lambda: make(scheduler=None, schedule="step"), "there is none"),
        (lambda: make(regularizer=0.1), "takes a function"),
        (lambda: make(data=list(parts()[3])).run(1), "holds single samples"),
        (lambda: make(precision="half"), "bf16, fp16, fp32"),
        (lambda: make(device="cuda:99"), "cannot use device"),
        (lambda: make(model=None), "needs a model"),
        (lambda: make(loss=None).run(1), "there is no loss"),
        (lambda: make().run(), "say how far"),
        (lambda: make().evaluate("tset"), "valid ones are: train, val"),
        (lambda: make().fine_tune(optimizer={"rate": 1}), "unknown setting of Adam"),
        (lambda: make(data={"x": np.zeros((3, 4)), "y": np.zeros(SAMPLES)}).run(1), "x has 3, y has 18"),
        (lambda: make(data=[{"picture": torch.zeros(1)}]).run(1), "a dict of picture.*override on_forward"),
        (lambda: make(state={"optimizer": {}}).run(1), "uses itself"),
    ],
)
def test_a_mistake_is_named_with_the_way_out(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_fine_tuning_inside_a_step_leaves_its_gradients_and_takes_other_batches_each_time():
    trainer, firsts = make(accumulate=2), []
    trainer.add_hook("backward", lambda each: each.fine_tune(steps=1, optimizer={"lr": 0.0}))
    trainer.add_hook(
        "batch_start", lambda each: firsts.append((each.step, each.batch[0].sum().item())), mode="fine_tune"
    )
    trainer.run(1)
    assert_identical(trainer.weights(), unbroken(1, accumulate=2))
    assert {step for step, _ in firsts} == {0} and len(set(firsts)) > BATCHES


def test_fine_tuning_starts_from_the_rate_before_the_schedule():
    trainer, rates = make(), []
    trainer.run(2)
    trainer.add_hook("fit_start", lambda each: rates.append(each.optimizer.param_groups[0]["lr"]), mode="fine_tune")
    trainer.fine_tune(steps=1)
    assert rates == [0.05]


def test_fine_tuning_and_evaluating_return_the_numbers_that_their_hooks_log():
    trainer = make()
    trainer.run(1)
    assert trainer.fine_tune(steps=0) == {}
    for event in ("batch_end", "epoch_end", "fit_end"):
        trainer.add_hook(event, lambda each, event=event: each.log({event: 1}, note="x"), ["fine_tune", "evaluate"])
    with pytest.warns(BusrunWarning, match="cannot log 'note'") as caught:
        assert set(trainer.fine_tune()) == set(trainer.evaluate()) == {"loss", "batch_end", "epoch_end", "fit_end"}
    assert len(caught) == 1


def test_data_that_is_used_up_is_not_scored_in_silence():
    with pytest.raises(busrun.BusrunError, match="used up after one pass"):
        make(data={"train": parts()[3], "val": iter(DataLoader(parts()[3], 4))}).run(2)


def test_a_run_too_short_for_its_metric_only_warns_and_part_of_a_name_is_an_error():
    with pytest.warns(BusrunWarning, match="has not been logged so far"):
        make(early_stopping={"metric": "val_loss", "mode": "min"}).run(max_steps=2)
    trainer = make(metrics="accuracy", early_stopping={"metric": "val_acc", "mode": "max"})
    with pytest.raises(ValueError, match="nearest is 'val_accuracy'"):
        trainer.run(30)
    assert trainer.epoch == 1


def test_all_that_a_step_touches_goes_to_the_device():
    @dataclasses.dataclass
    class Batch:
        points: torch.Tensor

    def check(each):
        assert (each.batch.points.device.type, each.samples) == ("meta", 3)

    other = nn.Linear(1, 1)
    evaluator = make_evaluator(device="meta", state={"other": other}, data=[Batch(torch.ones(3, 4))], metrics=None)
    evaluator.replace_hook("forward", check)
    evaluator.run()
    assert (other.weight.is_meta, evaluator.step) == (True, 1)
