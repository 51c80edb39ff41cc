"""Another number of ranks, in mid-epoch."""

import collections
import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import busrun
from busrun.data.resharing import Dealing, rounds_of
from busrun.state.shards import made_whole
from tests.ranks import jobs
from tests.support import assert_identical, long

SAMPLES = 59


class Numbered(jobs.Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], index


def note(epoch, number, length, indices):
    with Path("seen.jsonl").open("a") as file:
        print(json.dumps([epoch, number, length, indices.tolist()]), file=file)


def seen_in(epoch):
    return [each[1:] for each in map(json.loads, Path("seen.jsonl").read_text().splitlines()) if each[0] == epoch]


def counts_in(epoch):
    return collections.Counter(index for *_, indices in seen_in(epoch) for index in indices)


def script(stop=None, wrap="ddp", num_workers=0, **keywords):
    """As people write it: no block, a batch size for all ranks together, and no sampler for one process."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    if wrap == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif size > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    data = Numbered(SAMPLES)
    sampler = DistributedSampler(data, seed=7) if size > 1 else None
    loader = DataLoader(data, 6 // size, shuffle=sampler is None, sampler=sampler, num_workers=num_workers)
    busrun.configure(**keywords)
    passes = []
    for epoch in busrun.epochs(3):
        if sampler:
            sampler.set_epoch(epoch)
        count = 0
        for number, (inputs, indices) in busrun.batches(enumerate(loader)):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            count += 1
            note(epoch, number, len(loader), indices)
            if busrun.current().step + 1 == stop:
                os.kill(os.getpid(), signal.SIGTERM)
        passes.append(count)
    return made_whole(model.state_dict()), passes


@pytest.mark.parametrize(("wrap", "num_workers"), [("ddp", 1), long("ddp", 0), ("fsdp", 0)])
def test_the_rest_of_the_epoch_is_shared_anew_again_and_again(ranks, wrap, num_workers):
    keywords = {"wrap": wrap, "num_workers": num_workers, "checkpoint_dir": "saved"}
    assert ranks(2, script, stop=12, **keywords).exit_codes() == [143] * 2
    second = ranks(3, script, stop=15, **keywords)
    assert second.exit_codes() == [143] * 3, second.output()
    [line] = [each for each in second.output().splitlines() if "exact" in each]
    assert "the rest of epoch 1 is shared anew" in line and "bits may differ" in line
    [(_, passes)] = ranks(int(wrap == "fsdp"), script, **keywords).results()
    assert counts_in(1) == dict.fromkeys(range(SAMPLES), 1)
    assert passes == [10, 10, 10] and seen_in(1)[-1][:2] == [9, 10]
    assert set(counts_in(2)) == set(range(SAMPLES))


def test_a_restart_within_an_epoch_that_was_shared_anew_is_exact(ranks):
    assert ranks(3, script, stop=12, num_workers=1, checkpoint_dir="saved").exit_codes() == [143] * 3
    shutil.copytree("saved", "copy")
    expected = ranks(2, script, num_workers=1, checkpoint_dir="copy").results()
    for stop in (14, 20):
        assert ranks(2, script, stop=stop, num_workers=1, checkpoint_dir="saved").exit_codes() == [143] * 2
    last = ranks(2, script, num_workers=1, checkpoint_dir="saved")
    assert_identical(last.results()[1][0], expected[1][0])
    assert "not exact" not in last.output()


def trainer_class(stop=None):
    class Noting(busrun.Trainer):
        def on_batch_end(self):
            note(self.epoch, None, None, self.batch["y"].flatten().long())
            if self.step + 1 == stop:
                os.kill(os.getpid(), signal.SIGTERM)

    model, data = torch.nn.Linear(1, 1), {"x": torch.ones(SAMPLES, 1), "y": torch.arange(SAMPLES * 1.0)[:, None]}
    parts = {"model": model, "data": data, "loss": torch.nn.MSELoss(), "optimizer": torch.optim.SGD(model.parameters())}
    Noting(**parts, batch_size=4, checkpoint_dir="saved").run(1)


def test_a_trainer_shares_its_epoch_anew(ranks):
    assert ranks(3, trainer_class, stop=2).exit_codes() == [143] * 3
    ranks(2, trainer_class).results()
    assert counts_in(0) == dict.fromkeys(range(SAMPLES), 1)


def carries_its_data(form, stop=None):
    """A loader that the loop has made, or an iterator that it advances."""
    busrun.configure(checkpoint_dir="saved")

    def make():
        return DataLoader(range(48), 2, sampler=DistributedSampler(range(48)))

    def step(epoch, number, indices):
        note(epoch, number, None, indices)
        if busrun.current().step + 1 == stop:
            os.kill(os.getpid(), signal.SIGTERM)

    loader = make()
    if form == "iterator":
        batches = iter(loader)
        for number in busrun.steps(11):
            step(int(number >= 3), number, next(batches))
        return
    for epoch in busrun.epochs(3):
        for indices in busrun.batches(loader):
            step(epoch, None, indices)
        loader = loader if epoch else make()


@pytest.mark.parametrize(("form", "stop"), [("loader", 15), ("iterator", 3)])
def test_no_rank_goes_on_with_rank_0s_old_share(ranks, form, stop):
    assert ranks(2, carries_its_data, form=form, stop=stop).exit_codes() == [143] * 2
    ranks(3, carries_its_data, form=form).results()
    assert counts_in(1) == dict.fromkeys(range(48), 1)
    if form == "loader":
        assert counts_in(2) == counts_in(1)
    else:
        assert {number for number, *_ in seen_in(1)} == set(range(3, 11))


def accumulates_by_hand(stop=None):
    """The gradient counts how often each sample was seen."""
    model = torch.nn.Embedding(24, 1)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters())
    loader = DataLoader(range(24), 2, sampler=DistributedSampler(range(24)))
    busrun.configure(checkpoint_dir="saved")
    for _ in busrun.epochs(1):
        for number, indices in busrun.batches(enumerate(loader, 1)):
            with contextlib.nullcontext() if number == len(loader) else wrapped.no_sync():
                (wrapped(indices).sum() * dist.get_world_size()).backward()
            if number == stop:
                os.kill(os.getpid(), signal.SIGTERM)
        counts = model.weight.grad.flatten().tolist()
        optimizer.step()
    return counts


def test_gradients_that_wait_are_those_of_all_old_ranks(ranks):
    assert ranks(2, accumulates_by_hand, stop=3).exit_codes() == [143] * 2
    assert ranks(3, accumulates_by_hand).results()[0] == [1.0] * 24


def test_an_epoch_with_no_distributed_sampler_starts_again(ranks):
    assert ranks.alone(script, stop=12, checkpoint_dir="saved").exit_codes() == [143]
    second = ranks(2, script, checkpoint_dir="saved")
    assert second.results()[0][1] == [10, 10, 10]
    assert "epoch 1 starts from its beginning" in second.output()


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.booleans())
def test_each_rank_gets_a_batch_in_each_round_and_each_sample_is_dealt_once(count, size, batch, drops, drops_batch):
    rounds = rounds_of(range(count), Dealing(0, size, batch, drops, drops_batch))
    dealt = [sample for each in rounds for sample in each]
    assert all(size <= len(each) <= size * batch for each in rounds)
    if drops or drops_batch:
        assert dealt == list(range(count - count % (size * batch if drops_batch else size)))
    elif batch > 1 and count >= size:
        assert dealt == list(range(count))
    else:
        assert dealt[:count] == list(range(count)) and len(dealt) < count + size
