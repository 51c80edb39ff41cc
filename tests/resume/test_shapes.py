"""Things that ordinary scripts do around their loop. Each resumes exactly, or busrun says why not."""

import contextlib
import itertools
import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import busrun
from tests.support import PATIENCE, assert_identical, in_background

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")


class Script:
    """Four batches an epoch. Subclasses add one habit each."""

    accumulate = 1

    def __init__(self):
        torch.manual_seed(0)
        self.data = TensorDataset(torch.randn(16, 3))
        self.loader = DataLoader(self.data, 4, shuffle=True)
        self.model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 1))
        self.optimizer = torch.optim.SGD(self.model[2].parameters(), lr=0.1, momentum=0.9)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.set_up()

    def set_up(self):
        pass

    def opening(self, epoch):
        pass

    def batches(self, run):
        return run.batches(self.loader, self.accumulate)

    def step(self, batch):
        self.model(batch[0]).square().mean().backward()
        self.optimizer.step()
        self.model.zero_grad()

    def closing(self):
        pass

    def after_loop(self):
        pass

    def run(self, stop_at=None, epochs=3, **attach):
        with contextlib.suppress(SystemExit), busrun.attach(state=self.state, **attach) as run:
            for epoch in run.epochs(epochs):
                self.opening(epoch)
                for batch in self.batches(run):
                    self.step(batch)
                    if run.step + 1 == stop_at:
                        signal.raise_signal(signal.SIGUSR1)
                if self.closing() == "break":
                    break
            self.after_loop()
        return self.model.state_dict()


class ValidatesWithPersistentWorkers(Script):
    def set_up(self):
        self.validation = DataLoader(self.data, 8, num_workers=1, persistent_workers=True)

    def closing(self):
        list(self.validation)


class SharesOneGenerator(ValidatesWithPersistentWorkers):
    def set_up(self):
        generator = torch.Generator().manual_seed(1)
        self.loader, self.validation = (DataLoader(self.data, 4, shuffle=True, generator=generator) for _ in range(2))


class Unfreezes(Script):
    def opening(self, epoch):
        if epoch == 1:
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.01})


class LeavesGradientsBehind(Script):
    def set_up(self):
        self.state["other"] = torch.optim.SGD(self.model[0].parameters(), lr=0.1)

    def step(self, batch):
        for optimizer in (self.optimizer, self.state["other"]):
            self.model(batch[0]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


class CountsBatches(Script):
    def batches(self, run):
        counted = enumerate((batch for batch in run.batches(self.loader)), run.batch)
        return ([batch[0] * number] for number, batch in counted)


class Resizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, inputs):
        self.seen = inputs.detach().amax(0)
        return inputs

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *rest)


class ObservesForQuantization(Script):
    def set_up(self):
        self.model.append(Resizing())


EXACT = [
    ValidatesWithPersistentWorkers,
    SharesOneGenerator,
    Unfreezes,
    LeavesGradientsBehind,
    CountsBatches,
    ObservesForQuantization,
]


@pytest.mark.parametrize("script", EXACT)
@pytest.mark.parametrize("stop_at", [2, 4, 6, 9])
def test_it_resumes_exactly(script, stop_at, tmp_path):
    script().run(stop_at, checkpoint_dir=tmp_path)
    assert_identical(script().run(checkpoint_dir=tmp_path), script().run())


def held(live, script, **attach):
    worker = in_background(script.run, bus=live.path, start_interrupted=True, checkpoint_every=1, keep=99, **attach)
    live.client.wait("trainer", state="interrupted")
    return worker


@pytest.mark.parametrize("script", [Unfreezes, LeavesGradientsBehind, CountsBatches])
def test_it_aborts_exactly(live, script):
    unbroken = script().run()
    worker = held(live, script())
    for steps, back_to in ((7, 5), (5, 6), (1, 2)):
        live.client.step("trainer", steps)
        live.client.abort("trainer", to=back_to)
    live.client.resume("trainer")
    assert_identical(worker.result(PATIENCE), unbroken)


class StopsEarly(Script):
    closings = 0

    def closing(self):
        self.closings += 1
        return "break" if self.closings == 2 else None


def test_an_abort_runs_closing_code_only_if_it_must_and_never_completes_the_run(live):
    script = StopsEarly()
    worker = held(live, script)
    live.client.step("trainer", 7)
    assert (live.client.abort("trainer", to=5)[0].step, script.closings) == (5, 1)
    with pytest.raises(busrun.BusrunError, match="Start it again to continue from there"):
        live.client.abort("trainer", to=2)
    with pytest.raises(busrun.BusrunError, match="left its loop"):
        worker.result(PATIENCE)
    assert_identical(Script().run(bus=live.path), Script().run())


def test_a_final_test_does_not_reach_into_added_epochs(tmp_path):
    class Tests(Script):
        def after_loop(self):
            self.model.eval()
            list(self.loader)

    Tests().run(epochs=1, checkpoint_dir=tmp_path)
    assert_identical(Tests().run(checkpoint_dir=tmp_path), Script().run())


def test_closing_code_that_needs_a_pass_is_explained(tmp_path):
    class Prints(Script):
        passes = 0

        def step(self, batch):
            self.passes += 1

        def closing(self):
            print(1 / self.passes)

    Prints().run(4, ignore="self.passes", checkpoint_dir=tmp_path)
    with pytest.raises(ZeroDivisionError, match="without going through this epoch's batches"):
        Prints().run(ignore="self.passes", checkpoint_dir=tmp_path)


class Items(torch.utils.data.Dataset):
    def __init__(self, data):
        self.items, self.scale = list(data), 1.0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return [self.items[index][0] * self.scale]


class ShufflesInPlace(Script):
    def set_up(self):
        self.loader = DataLoader(Items(self.data), 4)

    def opening(self, epoch):
        random.Random(epoch).shuffle(self.loader.dataset.items)


class SlicesOneStream(Script):
    def set_up(self):
        self.stream = (batch for _ in itertools.count() for batch in self.loader)

    def batches(self, run):
        return run.batches(itertools.islice(self.stream, 3))


class SplitsAtRandom(Script):
    seeds = itertools.count()

    def set_up(self):
        self.loader = DataLoader(
            random_split(self.data, [12, 4], torch.Generator().manual_seed(next(self.seeds)))[0], 3
        )


class LoadsTheBest(Script):
    def after_loop(self):
        nn.init.zeros_(self.model[0].bias)


@pytest.mark.parametrize(
    ("script", "first", "warning"),
    [
        (SplitsAtRandom, {"stop_at": 2}, "another subset"),
        (SplitsAtRandom, {"epochs": 1}, "another subset"),
        (LoadsTheBest, {"epochs": 1}, "changed the weights after its loop"),
    ],
)
def test_it_says_why_it_may_not(script, first, warning, tmp_path):
    with pytest.warns(UserWarning, match=warning):
        script().run(**first, checkpoint_dir=tmp_path)
        script().run(checkpoint_dir=tmp_path)


@pytest.mark.parametrize("script", [ShufflesInPlace, SlicesOneStream])
def test_data_that_carries_over_from_one_epoch_to_the_next_resumes(script, tmp_path):
    script().run(7, checkpoint_dir=tmp_path)
    assert_identical(script().run(checkpoint_dir=tmp_path), script().run())


def test_an_end_that_is_worked_out_from_the_present_step_is_doubted(tmp_path):
    def chunks(stop_at):
        with contextlib.suppress(SystemExit), busrun.attach(state={}, checkpoint_dir=tmp_path) as run:
            while run.step < 15:
                for _ in run.batches(range(9), until_step=run.step + 5):
                    if run.step + 1 == stop_at:
                        signal.raise_signal(signal.SIGUSR1)

    chunks(stop_at=8)
    with pytest.warns(UserWarning, match="has moved from 10 to 13 steps"):
        chunks(stop_at=None)
