"""The training loaders of one `fit` of Lightning's, which it may make anew for an epoch, and its passes over them."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

from busrun.adapters.framework import TrainingData
from busrun.adapters.loader import ResumableLoader
from busrun.adapters.training import Training
from busrun.data import wrappers
from busrun.data.passes import Source
from busrun.protocol.model import SCALARS
from busrun.state.randomness import Generators, global_states, randomness_kept, restore_global_states

_MOST_ITEMS = 10_000


class FitData(TrainingData):
    def __init__(self, trainer: Any, training: Training) -> None:
        self.reload: dict[str, Any] | None = None
        """The epoch for which the loaders in hand were made, and the random state and the maker's own before that."""
        self.wanted_reload: Mapping[str, Any] | None = None
        """The same of the checkpoint."""
        self._trainer, self._loop, self._training = trainer, trainer.fit_loop, training
        self._set_up_plainly, self._load_states = self._loop.setup_data, self._loop._load_combined_loader_states
        self._has_new_pass = False

    def replacements(self) -> dict[str, Any]:
        """For the fit loop's methods that make its loaders."""
        return {"setup_data": self._set_up_data, "_load_combined_loader_states": self._prepare}

    def loader(self) -> Any:
        loaders = self._loop._combined_loader.flattened
        return loaders[0] if len(loaders) == 1 else tuple(loaders)

    def length(self) -> int | None:
        return batches if isinstance(batches := self._loop.max_batches, int) else None

    def iterate(self) -> Iterator[Any]:
        fetcher: Iterator[Any] = iter(self._loop._data_fetcher)
        return fetcher

    def source(self, iterator: Any) -> Source:
        # A length does not tell: `limit_train_batches` gives a stream one. With none, the fetcher is a batch ahead.
        is_stream = any(map(wrappers.is_stream, iterator.combined_loader.flattened))
        is_plain = iterator.length is not None and not is_stream
        return Source(
            iterator, self.length(), is_plain, is_stream, lambda: iterator.combined_loader._iterator.iterators
        )

    def batches_ahead(self) -> int:
        return len(self._loop._data_fetcher.batches) if self._training.passes.is_under_way else 0

    def placing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._loop._data_fetcher)

    def begin_pass(self) -> None:
        self._training.prepare_pass(self.loader())
        self._training.take_pass(self.iterate())

    def _set_up_data(self) -> None:
        loop = self._loop
        if loop._combined_loader is None or loop._should_reload_train_dl:
            is_repeated = self._trainer.reload_dataloaders_every_n_epochs
            maker = _small_state_of(loop._data_source.instance) if is_repeated else None
            self.reload = {"epoch": self._trainer.current_epoch, "random": global_states(), "maker": maker}
        self._set_up_plainly()

    def _prepare(self) -> None:
        """It has made its loaders, and begins on them next."""
        if isinstance(loader := self.loader(), ResumableLoader):
            loader.place_at(self._trainer.current_epoch)
        self._load_states()
        self._training.prepare_pass(loader)
        self._has_new_pass = True

    def take_first_pass(self) -> None:
        """Lightning has begun it before any hook."""
        if not self._training.passes.is_under_way:
            self._training.prepare_pass(self.loader())
        self._training.take_pass(self._loop._data_fetcher)
        self._has_new_pass = False

    def take_new_pass(self) -> None:
        """After an epoch's opening hooks, if Lightning has begun one."""
        if self._has_new_pass:
            self._training.take_pass(self._loop._data_fetcher)
        elif self._trainer.current_epoch == 0 and not self._training.passes.is_under_way:
            # On another number of ranks. Lightning takes it that the first epoch's pass has begun.
            self.begin_pass()
        self._has_new_pass = False

    def make_loaders_again(self, even_if_due: bool = False) -> None:
        """On the way back, those that Lightning had made for an earlier epoch and was still using."""
        loop, wanted = self._loop, self.wanted_reload
        if not (self._training.state.returning_to and wanted and self._trainer.reload_dataloaders_every_n_epochs):
            return
        if (self.reload and self.reload["epoch"] == wanted["epoch"]) or (
            loop._should_reload_train_dl and not even_if_due
        ):
            return
        with randomness_kept(), patch.object(loop.epoch_progress.current, "completed", wanted["epoch"]):
            restore_global_states(wanted["random"])
            loop._combined_loader = None
            with _as_it_was(loop._data_source.instance, wanted.get("maker") or {"values": {}, "random": {}}):
                loop.setup_data()
        self._has_new_pass = False


def _small_state_of(maker: object) -> dict[str, Any] | None:
    """What its `train_dataloader` may count with, take from or draw from. Found state has that only of this epoch."""

    def is_small(value: Any) -> bool:
        items = value if type(value) is list and len(value) <= _MOST_ITEMS else [value]
        return all(type(each) in SCALARS for each in items)

    if not hasattr(maker, "train_dataloader"):
        return None
    values = {name: copy.copy(each) for name, each in vars(maker).items() if is_small(each)}
    return {"values": values, "random": Generators(vars(maker)).states()}


@contextlib.contextmanager
def _as_it_was(maker: object, saved: Mapping[str, Any]) -> Iterator[None]:
    own = vars(maker) if saved["values"] or saved["random"] else {}
    generators, now = Generators(own), {name: own[name] for name in saved["values"] if name in own}
    states = generators.states()
    own.update(copy.deepcopy(saved["values"]))
    generators.restore(saved["random"])
    try:
        yield
    finally:
        own.update(now)
        generators.restore(states)


class Fetcher:
    """Stands in for Lightning's in its loop over batches."""

    # Both are used at each step, and so go through no Python.
    __next__, done = property(operator.attrgetter("_fetch")), property(operator.attrgetter("_fetcher.done"))

    def __init__(self, fetcher: Any, begin: Callable[[], None], fetch: Callable[[], Any]) -> None:
        vars(self).update(_fetcher=fetcher, _begin=begin, _fetch=fetch)

    def __iter__(self) -> "Fetcher":
        self._begin()
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._fetcher, name, value)
