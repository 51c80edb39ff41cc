"""DataLoader and its iterators."""

from collections.abc import Sequence
from multiprocessing.process import BaseProcess

from torch.utils.data import dataloader

IteratorWithWorkers = dataloader._MultiProcessingDataLoaderIter
COLLATING = "torch.utils.data._utils.collate"
ITERATION_METHODS = ("__iter__", "_get_iterator")


def workers_of(iterator: object) -> Sequence[BaseProcess]:
    return getattr(iterator, "_workers", ())


def has_iterator(loader: object) -> bool:
    return vars(loader)["_iterator"] is not None


def is_worker_loop(target: object) -> bool:
    """Whether a process with that target is a loader's worker, torch's or torchdata's."""
    return getattr(target, "__name__", None) == "_worker_loop" and str(target.__module__).startswith("torch")
