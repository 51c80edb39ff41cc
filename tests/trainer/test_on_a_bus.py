"""The classes as workers, and `call`."""

from pathlib import Path

import pytest
import torch

import busrun
from busrun.checkpoint.files import read_checkpoint
from busrun.examples.fashion import DEBIAN_FOLDER, read_idx
from tests.support import PATIENCE, ROOT, assert_identical, cli, eventually, in_background, json_lines
from tests.trainer.parts import at_step, make, make_evaluator, traced, unbroken


class Talkative(busrun.Trainer):
    @busrun.expose
    def sample(self, count=1):
        self.model.eval()
        return {"step": self.step, "draws": torch.rand(count)}

    @busrun.expose
    def score(self):
        return self.evaluate("val")

    def secret(self):
        raise AssertionError("this is not exposed")


def test_a_trainer_that_is_stepped_and_called_over_the_bus_ends_as_an_unbroken_one(live):
    whole, bus = make(), live.client
    expected = traced(whole)
    whole.run(2)
    functions = {"echo": lambda text: text, "fail": lambda: 1 / 0, "odd": object, "large": lambda: [[]] * 60_000}
    trainer = make(Talkative, bus=live.path, start_interrupted=True, functions=functions)
    trace = traced(trainer)
    done = in_background(trainer.run, 2)
    bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    for step in range(1, 10):
        assert bus.step("trainer")[0].step == step
        assert trace[-1][::2] == ("interrupt", step)
        [result] = bus.call("trainer", "sample", {"count": 2})
        assert (result["step"], len(result["draws"])) == (step, 2)
    assert list(bus.call("trainer", "score")[0]) == ["loss"]
    assert cli("call", "trainer", "echo", "text=a\x1b[0m", "--bus", live.path).stdout == "a\\x1b[0m\n"
    assert json_lines(cli("call", "trainer", "echo", "text=[1, nan]", "--json", "--bus", live.path).stdout)[0][
        "result"
    ] == [1, "NaN"]
    for name, arguments, message in (
        ("secret", {}, "valid ones are: echo, fail, large, odd, sample, score"),
        ("sample", {"cuont": 1}, r"sample\(count=1\) cannot be called so"),
        ("fail", {}, "fail raised ZeroDivisionError"),
        ("odd", {}, "has run, but its result cannot cross"),
        ("large", {}, "has run, but its result cannot cross"),
    ):
        with pytest.raises(busrun.BusrunError, match=message):
            bus.call("trainer", name, arguments)
    bus.resume("trainer")
    done.result(PATIENCE)
    assert [each for each in trace if each[0] not in ("interrupt", "resume")] == expected
    assert_identical(trainer.weights(), whole.weights())
    records = bus.metrics("trainer")
    assert [each.step for each in records] == list(range(1, 11))
    assert records[-1].values.keys() == {"loss", "train_loss", "val_loss"}


def test_a_trainer_whose_run_has_returned_says_so_and_keeps_an_operators_hold(live):
    trainer, bus = make(bus=live.path, scheduler=None), live.client
    trainer.run(2, steps=3)
    [snapshot] = bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    assert "until its script calls run() again" in snapshot.reason
    with pytest.raises(TimeoutError, match="withdrawn"):
        bus.checkpoint("trainer", timeout=0.1)
    assert bus.interrupt("trainer", timeout=PATIENCE)[0].step == 3
    done = in_background(trainer.run)
    assert bus.checkpoint("trainer")[0].step == 3
    bus.abort("trainer", to=0)
    bus.resume("trainer")
    done.result(PATIENCE)
    trainer.run(3)
    assert_identical(trainer.weights(), unbroken(3, scheduler=None))
    assert live.steps() == list(range(1, 16))
    trainer.run(1, restart=True)
    assert live.steps() == list(range(1, 6))


@pytest.mark.parametrize("event", ["batch_end", "interrupt", "terminate"])
def test_a_hook_that_raises_fails_the_worker_and_leaves_the_checkpoint_whole(live, event):
    def explode(each):
        if each.step == 7:
            raise ArithmeticError("the hook exploded")

    trainer = make(bus=live.path, checkpoint_every=4)
    trainer.add_hook(event, explode)
    if event != "batch_end":
        at_step(trainer, 7, getattr(trainer, event))
    with pytest.raises(ArithmeticError):
        trainer.run(2)
    [snapshot] = live.client.status("trainer")
    assert (snapshot.state, "in explode" in snapshot.traceback) == ("failed", True)
    assert read_checkpoint(Path(snapshot.checkpoint)).step == (7 if event == "terminate" else 4)
    again = make(bus=live.path, resume="always")
    again.run(2)
    assert_identical(again.weights(), unbroken(2))


def test_an_evaluator_follows_and_one_inside_a_hook_stays_off_the_bus(live, monkeypatch):
    monkeypatch.setenv("BUSRUN_BUS", str(live.path))
    data = make_evaluator()._splits.loader("val", False)
    evaluator = make_evaluator(follows="trainer", score="all", data={"test": data, "val": data}, split=["test", "val"])
    done = in_background(evaluator.run)
    live.client.wait("evaluator", state="waiting", timeout=PATIENCE)
    trainer, local = make(), []
    trainer.add_hook("epoch_end", lambda each: local.append(make_evaluator_of(each.model, data).run()["loss"]))
    trainer.run(3)
    assert done.result(PATIENCE).keys() == {"loss", "accuracy", "val_loss", "val_accuracy"}
    scores = live.client.metrics("evaluator")
    assert [(each.step, each.values["loss"]) for each in scores] == list(zip((5, 10, 15), local, strict=True))
    assert [each.worker for each in live.client.status()] == ["evaluator", "trainer"]


def make_evaluator_of(model, data):
    return busrun.Evaluator(model=model, data=data, loss=torch.nn.functional.cross_entropy)


def test_a_script_that_ends_while_interrupted_leaves_a_checkpoint(processes):
    script = (
        "from tests.trainer.parts import make; make(checkpoint_dir='saved').run(2, steps=7); alone = make(bus=False); "
        "alone.run(steps=1)"
    )
    assert (
        processes.start("-c", script, PYTHONPATH=ROOT)
        .ends()
        .endswith("stops at step 7. Start it again to continue from there.\n")
    )
    trainer = make(checkpoint_dir="saved", resume="always")
    trainer.run(2)
    assert_identical(trainer.weights(), unbroken(2))


@pytest.mark.long
@pytest.mark.skipif(not Path(DEBIAN_FOLDER).is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_fashion_mnist_config_reaches_its_accuracy_and_stops_early(processes):
    run = processes.busrun("run", ROOT / "configs" / "fashion-mnist.toml")
    eventually(lambda: "trainer: running" in run.output)
    assert run.wait(170) == 0, run.output
    assert "early stopping: val_accuracy did not improve" in run.output
    scores = json_lines(cli("history", "evaluator", "--json").stdout)
    assert [each["step"] for each in scores[:5]] == [860, 1720, 2580, 3440, 4300]
    best = json_lines(Path("runs/fashion-mnist/checkpoints/trainer/best/score.json").read_text().replace("\n", ""))[0]
    assert next(each["values"]["accuracy"] for each in scores if each["step"] == best["step"]) >= 0.87


def test_missing_or_damaged_images_say_how_to_get_them(tmp_path):
    (tmp_path / "cut").write_bytes(b"\0\0\x08\x01\0\0\0\x09abc")
    (tmp_path / "text.gz").write_text("not an archive")
    for name in ("cut", "text", "absent"):
        with pytest.raises(busrun.BusrunError, match="apt install dataset-fashion-mnist"):
            read_idx(tmp_path, name)
    with pytest.raises(busrun.BusrunError, match=r"no folder nowhere.*apt install"):
        busrun.examples.fashion.Trainer(folder="nowhere")
