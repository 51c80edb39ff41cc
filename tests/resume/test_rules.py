"""When a run continues, when it is refused, and what busrun says beforehand."""

import random
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import busrun
from tests.resume import loaders

SHELF = Path("checkpoints")


def train(epochs=2, lr=0.1, gamma=0.5, width=2, data=None, stop_at=None, leave_after=None, params=None, **attach):
    """The steps that this start made, and the run."""
    model = torch.nn.Linear(width, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
    state, made = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, []
    with busrun.attach(state=state, params=params, ignore=["made"], checkpoint_dir=SHELF, **attach) as run:
        for epoch in run.epochs(epochs):
            for _ in run.batches(range(3) if data is None else data):
                optimizer.step()
                made.append(run.step + 1)
                if run.step + 1 == stop_at:
                    run.terminate("enough")
            scheduler.step()
            if epoch == leave_after:
                break
    return made, run


def files():
    return {path: path.read_bytes() for path in SHELF.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:the run is extended")
def test_a_completed_run(capsys):
    assert train()[0] == [1, 2, 3, 4, 5, 6]
    before = files()
    made, run = train()
    assert (made, run.outcome, run.step) == ([], "completed", 6)
    assert "trains no further" in capsys.readouterr().err
    with pytest.raises(busrun.BusrunError, match="reached 2 epochs already, so it cannot end at 1"):
        train(epochs=1)
    assert files() == before
    assert train(epochs=3)[0] == [7, 8, 9]


def test_a_run_that_broke_out_of_its_epochs_is_complete():
    assert train(epochs=5, leave_after=0)[0] == [1, 2, 3]
    assert train(epochs=5, leave_after=0)[0] == []


def test_a_terminated_run(capsys):
    train(stop_at=4)
    made, run = train(epochs=5)
    assert (made, run.outcome, run.step) == ([], "terminated", 4)
    assert "was terminated at step 4 (enough)" in capsys.readouterr().err
    assert train(resume="always")[0] == [5, 6]


def test_a_run_that_was_terminated_with_no_checkpoint_stays_terminated(live):
    process = live.held_trainer()
    live.client.step("trainer", 3)
    assert live.client.terminate("trainer", checkpoint=False)[0].checkpoint.endswith("-step-0")
    process.ends()
    assert "trains no further" in live.trainer().ends()
    assert live.steps() == [1, 2, 3]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"lr": 0.25}, r"optimizer.param_groups\[0\].lr: was 0.1, is 0.25"),
        ({"gamma": 0.75}, "scheduler.gamma: was 0.5, is 0.75"),
        ({"params": {"noise": 2}}, r"params\['noise'\]: was \(not set\), is 2"),
    ],
)
def test_edited_settings_are_never_resumed_silently(edit, named, capsys):
    train(stop_at=4)
    before = files()
    with pytest.raises(busrun.BusrunError, match=f"(?s){named}.*--resume.*--fresh"):
        train(**edit)
    assert files() == before
    assert train(**edit, resume="always")[0] == [5, 6]
    assert "the checkpoint overrides these edits" in capsys.readouterr().err
    assert train(**edit)[0] == []


def test_edited_arguments_are_refused_but_the_runs_length_is_free(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", __file__, raising=False)
    monkeypatch.setattr(sys, "argv", ["train.py", "--dropout", "0.1", "--epochs", "2"])
    train()
    sys.argv[-1] = "7"
    assert train()[0] == []
    sys.argv[2] = "0.2"
    with pytest.raises(busrun.BusrunError, match=r"arguments: was --dropout 0\.1, is --dropout 0\.2"):
        train()


def test_changed_source_only_warns(monkeypatch, tmp_path):
    script = tmp_path / "train.py"
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    script.write_text("one")
    train(stop_at=1)
    script.write_text("other")
    with pytest.warns(UserWarning, match="source has changed"):
        assert train(resume="always")[0] == [2, 3, 4, 5, 6]


def test_a_fresh_start_keeps_the_old_run_aside(monkeypatch):
    train()
    before = sorted(content for content in files().values() if content)
    monkeypatch.setenv("BUSRUN_RESUME", "never")
    assert train(lr=0.3, width=5)[0] == [1, 2, 3, 4, 5, 6]
    assert sorted(content for path, content in files().items() if "earlier-runs" in path.parts) == before


def test_a_notebook_cell_can_run_again_on_the_same_objects():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epochs in (2, 2, 3):
        with busrun.attach(state={"model": model, "optimizer": optimizer}, checkpoint_dir=SHELF) as run:
            for _ in run.epochs(epochs):
                optimizer.param_groups[0]["lr"] /= 2
    assert optimizer.param_groups[0]["lr"] == 0.1 / 8
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(busrun.BusrunError, match=r"was 0\.1, is 0\.5"):
        busrun.attach(state={"model": model, "optimizer": optimizer}, checkpoint_dir=SHELF).__enter__()


def test_another_model_or_data_set_is_refused_even_on_request():
    train(data=DataLoader(range(12), 4), stop_at=2)
    before = files()
    with pytest.raises(busrun.BusrunError, match=r"state\['model'\].*weight is \[1, 2\] there and \[1, 3\] here"):
        train(width=3, resume="always")
    with pytest.raises(busrun.BusrunError, match="12 samples, and this loader has 11"):
        train(data=DataLoader(range(11), 4), resume="always")
    with pytest.raises(busrun.BusrunError, match="3 batches an epoch, and this loader has 6"):
        train(data=DataLoader(range(12), 2), resume="always")
    assert files() == before


class LateGenerator(loaders.Augmented):
    def __getitem__(self, index):
        self.generator = getattr(self, "generator", None) or np.random.default_rng(0)
        return self.generator.random()


class AsksItsWorker(loaders.Augmented):
    def __getitem__(self, index):
        return torch.utils.data.get_worker_info().seed % 100


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: DataLoader(LateGenerator(), 4), "creates the random generator dataset.generator"),
        (lambda: DataLoader(AsksItsWorker(), 4, num_workers=1), "which loader worker"),
    ],
)
def test_it_says_beforehand_why_a_resume_may_not_be_exact(build, cause):
    with pytest.warns(UserWarning, match=f"a resume may not be exact: .*{cause}"):
        train(data=build())


@pytest.mark.parametrize("name", ["prefetching", "busrun-flush"])
def test_a_thread_that_starts_during_a_fetch_is_a_doubt_unless_it_is_busruns(name, recwarn):
    over = threading.Event()

    class Starting(loaders.Prefetcher):
        def __iter__(self):
            threading.Thread(target=over.wait, name=name, daemon=True).start()
            return super().__iter__()

    train(data=Starting(DataLoader(loaders.Augmented(), 4)))
    over.set()
    assert any("a thread of its own" in str(each.message) for each in recwarn) == (name == "prefetching")


def test_every_thread_of_a_worker_is_named_as_busruns(live, monkeypatch):
    names, start = set(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (names.add(thread.name), start(thread)))
    train(bus=live.path, checkpoint_every="1h")
    assert names > {"busrun-flush", "busrun-timer"}
    assert all(name.startswith("busrun-") for name in names), names


def test_it_says_when_a_resume_is_not_exact():
    train(data=loaders.REPLAYED["stream"](0), stop_at=2)
    with pytest.warns(UserWarning, match="not exact|not be exact") as caught:
        train(data=loaders.REPLAYED["stream"](2), stop_at=3, resume="always")
    assert "num_workers was 0 and is 2" in str(caught[0].message)

    # The first checkpoint is made before any batch is loaded.
    with busrun.attach(state={}, checkpoint_dir="early") as run:
        run.terminate("at once")
        list(run.batches(loaders.REPLAYED["stream"](2)))
    assert torch.load(next(Path("early").glob("*/state.pt")))["data"]["notes"]["workers"] == 2

    train(data=[1, 2, 3], stop_at=1, resume="never")
    with pytest.warns(UserWarning, match="begins with another batch"):
        train(data=[3, 1, 2], resume="always")


def test_a_worker_init_function_finds_the_users_data_set():
    class Marked(loaders.Augmented):
        def __getitem__(self, index):
            return self.mark

    def mark(worker):
        torch.utils.data.get_worker_info().dataset.mark = worker + 10

    with busrun.attach(state={}) as run:
        batches = list(run.batches(DataLoader(Marked(), 11, num_workers=2, worker_init_fn=mark)))
    assert [batch.tolist() for batch in batches] == [[10] * 11, [11] * 11]


@pytest.mark.parametrize("stop_at", [255, 256, 257, 512, 700])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_long_epoch_is_entered_anywhere(stop_at, drop_last):
    def order(stop=None, **attach):
        torch.manual_seed(0)
        seen = []
        with warnings.catch_warnings(action="error"), busrun.attach(ignore="seen", resume="always", **attach) as run:
            for batch in run.batches(DataLoader(range(1401), 2, shuffle=True, drop_last=drop_last)):
                seen += batch.tolist()
                if run.step + 1 == stop:
                    run.terminate("enough")
        return seen

    whole = order()
    assert len(set(whole)) == 1401 - drop_last
    assert order(stop_at, checkpoint_dir=SHELF) + order(checkpoint_dir=SHELF) == whole


def test_the_order_follows_the_users_seeds_and_nothing_else():
    def order(seed, own_seed=None, **attach):
        torch.manual_seed(seed)
        random.seed()
        generator = None if own_seed is None else torch.Generator().manual_seed(own_seed)
        with busrun.attach(state={}, **attach) as run:
            return [each.item() for each in run.batches(DataLoader(range(20), shuffle=True, generator=generator))]

    assert order(1) == order(1, name="other", checkpoint_dir=SHELF) != order(2)
    assert order(1, own_seed=5) == order(2, own_seed=5) != order(2, own_seed=6)
