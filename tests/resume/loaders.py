"""The kinds of loader that people pass to `batches`. Each gives (inputs, indices)."""

import queue
import random
import threading

import numpy as np
import torch
from torch.utils import data

SIZE = 22
module_generator = np.random.default_rng()


class Augmented(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded.append(int(index))
        return torch.full((4,), float(index) / SIZE) + torch.rand(4) + np.random.randn() + random.gauss(0, 1), index


class Transform:
    """Like MONAI's: one generator, on the class."""

    R = np.random.RandomState()

    def __call__(self, inputs):
        return inputs + self.R.rand()


class PrivatelyAugmented(Augmented):
    def __init__(self):
        super().__init__()
        self.transforms = [Transform()]
        self.generator = torch.Generator().manual_seed(1)

    def __getitem__(self, index):
        inputs, index = super().__getitem__(index)
        return self.transforms[0](inputs) + torch.rand(4, generator=self.generator) + module_generator.random(), index


class Stream(data.IterableDataset):
    def __iter__(self):
        info, source = data.get_worker_info(), Augmented()
        shard = list(range(SIZE))[info.id :: info.num_workers] if info else list(range(SIZE))
        random.shuffle(shard)
        return (source[index] for index in shard)


class InPlaceSampler(data.Sampler):
    """Each epoch's order depends on all the earlier ones."""

    def __init__(self):
        self.indices, self.passes, self.random = list(range(SIZE)), 0, random.Random(5)

    def __len__(self):
        return SIZE

    def __iter__(self):
        self.random.shuffle(self.indices)
        yield from ((index + self.passes) % SIZE for index in self.indices)
        self.passes += 1


class LazyBatchSampler:
    def __iter__(self):
        for _ in range(5):
            yield np.random.choice(SIZE, random.randint(2, 4)).tolist()


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        batches = iter(self.loader)
        ahead = next(batches)
        for batch in batches:
            yield ahead
            ahead = batch
        yield ahead


class ThreadedPrefetcher(Prefetcher):
    def __iter__(self):
        batches = queue.Queue()

        def fill():
            for batch in self.loader:
                batches.put(batch)
            batches.put(None)

        threading.Thread(target=fill, daemon=True).start()
        return iter(batches.get, None)


def mixing_collate(samples):
    inputs, indices = data.default_collate(samples)
    return inputs + inputs[torch.randperm(len(inputs))] * random.random(), indices


def accelerated(workers):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(data.DataLoader(Augmented(), 4, shuffle=True, num_workers=workers))


def tensors():
    return data.TensorDataset(torch.arange(SIZE * 4.0).view(SIZE, 4) / SIZE, torch.arange(SIZE))


def indexed(dataset=Augmented, **options):
    def build(workers):
        built = {key: value() if key.endswith(("sampler", "generator")) else value for key, value in options.items()}
        built["persistent_workers"] = bool(workers) and options.get("persistent_workers", False)
        sized = {} if "batch_sampler" in options else {"batch_size": 4}
        return data.DataLoader(dataset(), num_workers=workers, **sized, **built)

    return build


# For these, num_workers may change from one start to the next.
INDEXED = {
    "shuffled": indexed(shuffle=True),
    "in order, dropping the last": indexed(drop_last=True),
    "own generator": indexed(shuffle=True, generator=lambda: torch.Generator().manual_seed(3)),
    "weighted": indexed(sampler=lambda: data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)),
    "distributed": indexed(sampler=lambda: data.DistributedSampler(range(SIZE), num_replicas=1, rank=0)),
    "in place": indexed(sampler=InPlaceSampler),
    "lazy batches": indexed(batch_sampler=LazyBatchSampler),
    "mixing collate": indexed(shuffle=True, collate_fn=mixing_collate),
    "persistent": indexed(shuffle=True, persistent_workers=True),
    "private generators": indexed(PrivatelyAugmented, shuffle=True),
    "tensors": indexed(tensors, shuffle=True),
}
REPLAYED = {
    "stream": lambda workers: data.DataLoader(Stream(), 4, num_workers=workers, persistent_workers=bool(workers)),
    "list": lambda _: [tensors()[start : start + 4] for start in range(0, SIZE, 4)],
    "prefetcher": lambda workers: Prefetcher(INDEXED["own generator"](workers)),
    "threaded prefetcher": lambda workers: ThreadedPrefetcher(INDEXED["shuffled" if workers else "tensors"](workers)),
    "accelerate": accelerated,
}
LOADERS = INDEXED | REPLAYED
