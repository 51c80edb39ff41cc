import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

import busrun
from busrun.adapters import resumable


class Noisy(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + torch.rand(())


class Stream(IterableDataset):
    def __iter__(self):
        return (index + torch.rand(()) for index in range(7))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=BatchSampler(RandomSampler(range(7)), 2, False)),
    "stream": lambda: DataLoader(Stream(), 2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_it_continues_from_any_batch_and_saving_changes_nothing(kind):
    def epochs(loader, count):
        for _ in range(count):
            for batch in loader:
                states.append(loader.state_dict())
                yield batch.tolist()

    states = []
    unbroken = list(epochs(resumable(LOADERS[kind]()), 3))
    assert len(unbroken) == 12
    assert unbroken[:4] != unbroken[4:8]
    for done, state in enumerate(states[:8], 1):
        torch.rand(done)
        loader = resumable(LOADERS[kind]())
        loader.load_state_dict(state)
        assert list(epochs(loader, 3))[: 12 - done] == unbroken[done:]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("is_registered", [False, True])
def test_busruns_own_loop_takes_it_as_the_loader_that_it_wraps(kind, is_registered):
    def train(loader, epochs, directory=None):
        torch.manual_seed(0)
        state = {"seen": [], "loader": loader if directory and is_registered else None}
        with busrun.attach(state=state, checkpoint_dir=directory) as run:
            for _ in run.epochs(epochs):
                state["seen"].extend(batch.tolist() for batch in run.batches(loader))
        return state["seen"]

    train(resumable(LOADERS[kind]()), 2, "saved")
    assert train(resumable(LOADERS[kind]()), 3, "saved") == train(LOADERS[kind](), 3)


def test_it_takes_only_a_data_loader():
    with pytest.raises(busrun.BusrunError, match="not a list"):
        resumable([1, 2])
