"""DataLoader and its iterators."""

from collections.abc import Sequence
from multiprocessing.process import BaseProcess

from torch.utils.data import dataloader

IteratorWithWorkers = dataloader._MultiProcessingDataLoaderIter
ITERATION_METHODS = ("__iter__", "_get_iterator")


def workers_of(iterator: object) -> Sequence[BaseProcess]:
    return getattr(iterator, "_workers", ())
