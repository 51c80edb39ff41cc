"""Where an Ignite engine stands in its run and in its data, and how a new process gets there.

The engine loads as it would without busrun. To come back, the pass over the data that was under way is begun again with
the random state that it began with, and gone through up to its position.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ignite.engine import DeterministicEngine

from busrun.adapters.loader import ResumableLoader
from busrun.data import indexed, replayed
from busrun.data.feed import length_of
from busrun.data.samples import collated_size
from busrun.data.survey import private_generators
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.randomness import GLOBAL_GENERATORS, Generators, randomness_kept

_MONAIS_STATE = ("best_metric", "best_metric_epoch")


class Position:
    """A piece of state. Loading only takes note, since that is repeated on the way back."""

    def __init__(self, engine: Any, doubt: Callable[[str], None]) -> None:
        self._engine, self._doubt = engine, doubt
        self._seeks_by_itself = isinstance(engine, DeterministicEngine)
        self._saved: Mapping[str, Any] | None = None
        self._pass: dict[str, Any] | None = None
        self._is_open = False
        self._batch = 0
        self._take_loader()

    def state_dict(self) -> dict[str, Any]:
        if self._saved and not self._is_open:
            return dict(self._saved)
        state = self._engine.state
        return {
            "iteration": state.iteration,
            "epoch_length": state.epoch_length,
            "values": {key: getattr(state, key) for key in self._value_keys()},
            "pass": self._pass,
            "private": self._private.states(),
            "loader": self._loader.state_dict() if self._has_state else None,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        vars(self._engine.state).update(saved["values"])

    @property
    def saved_iteration(self) -> int:
        return int(self._saved["iteration"]) if self._saved else 0

    def go_back(self, epoch: int, batch: int) -> bool:
        """Set the engine's counters. True if that is in the middle of an epoch."""
        assert self._saved
        state, length = self._engine.state, self._saved["epoch_length"]
        if batch and None not in (length, state.epoch_length) and length != state.epoch_length:
            raise BusrunError(
                f"the checkpoint was made with {length} batches an epoch, and this engine has {state.epoch_length}. "
                f"Restore the data set and batch size, or {START_OVER}."
            )
        if state.epoch_length not in (None, length):
            self._saved = {**self._saved, "pass": None, "loader": None}
        state.iteration, state.epoch, state.epoch_length = self._saved["iteration"], epoch, state.epoch_length or length
        self._batch = batch
        return batch > 0

    def begin_epoch(self) -> None:
        """After its opening handlers."""
        if not self._is_open and not self._open_data():
            return
        # After an epoch that was cut short, other code has run between `iter` and the first batch, which both draw.
        if self._pass and not self._pass["batches"]:
            self._pass["random_at_first"] = self._all.states()

    def _open_data(self) -> bool:
        """In a run's first epoch, where the engine is about to begin on its data. True if a pass is under way."""
        self._is_open, saved = True, self._saved
        self._take_loader()
        if self._loader is None:
            return False
        self._check_loader()
        if not saved or self._seeks_by_itself:
            self.begin_pass()
            return False
        if self._has_state and saved["loader"]:
            self._loader.load_state_dict(saved["loader"])
        if self._has_state or not saved["pass"]:
            self.begin_pass()
            batches = None
        else:
            self._pass = dict(saved["pass"])
            with randomness_kept():
                batches = self._replay(self._pass)
            # A thread that loads ahead is drawing from them now, and was ahead when they were saved.
            if not (_loads_ahead(self._loader) and 0 < self._pass["batches"] != length_of(self._loader)):
                self._private.restore(saved["private"])
        self._engine.state.dataloader = _FirstPass(self._engine.state, batches, self._batch)
        return batches is not None

    def begin_pass(self) -> None:
        if self._engine.state.dataloader is not self._loader:
            self._take_loader()
        self._pass = {"random": self._all.states(), "batches": 0, "epoch": self._sampler_epoch()}

    def count_batch(self) -> int | None:
        """The samples in the batch that has just been trained on, if the loader tells."""
        state = self._engine.state
        if state.dataloader is not self._loader:
            if not self._seeks_by_itself:
                self._doubt("the script has given its engine other data in mid-run, whose order busrun cannot repeat.")
            self._take_loader()
            self._pass = None
        if self._pass is None:
            return None
        self._pass["batches"] += 1
        if self._sizes:
            samples, size = self._sizes
            number = self._loader.batch if self._is_resumable else self._pass["batches"]
            return int(min(size, samples - (number - 1) * size))
        return self._size_of(state.batch) if self._size_of else None

    def _take_loader(self) -> None:
        self._loader = loader = self._engine.state.dataloader
        self._has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._is_resumable = isinstance(loader, ResumableLoader)
        private = {} if self._has_state else private_generators({"loader": loader})
        self._private, self._all = Generators(private), Generators(GLOBAL_GENERATORS | private)
        self._has_generators = bool(private)
        is_counted = (indexed.is_indexed(loader) or self._is_resumable) and loader.batch_size
        samples = length_of(loader.sampler) if is_counted else None
        self._sizes = (samples, loader.batch_size) if samples else None
        self._size_of = collated_size(loader)

    def _check_loader(self) -> None:
        loader = self._loader
        if self._seeks_by_itself:
            self._doubt("a DeterministicEngine seeds itself anew in the middle of an epoch. A plain Engine is exact.")
        if self._has_state:
            return
        if isinstance(loader, Iterator):
            self._doubt("the engine's data is an iterator, which has to give the same batches in each process.")
        if any(each.persistent_workers and not indexed.draws_nothing(each) for each in replayed.inner_loaders(loader)):
            self._doubt(
                "the loader has persistent workers, whose random state busrun cannot restore. If they draw random "
                "numbers, wrap it in busrun.adapters.resumable()."
            )

    def _replay(self, under_way: Mapping[str, Any]) -> Iterator[Any]:
        loader, done = self._loader, under_way["batches"]
        is_exact = isinstance(loader, list | tuple | range) or indexed.is_indexed(loader)
        # A sampler may draw from a generator of its own as it ends.
        if is_exact and done == length_of(loader) and not self._has_generators:
            return iter(())
        self._all.restore(under_way["random"])
        # A pass may have begun in an earlier epoch.
        epoch = self._sampler_epoch()
        self._set_sampler_epoch(under_way["epoch"])
        batches: Iterator[Any] = iter(loader)
        self._all.restore(under_way.get("random_at_first", {}))
        replayed.replay(batches, done, done=0)
        self._set_sampler_epoch(epoch)
        return batches

    def _sampler_epoch(self) -> int | None:
        epoch = getattr(getattr(self._loader, "sampler", None), "epoch", None)
        return epoch if isinstance(epoch, int) else None

    def _set_sampler_epoch(self, epoch: int | None) -> None:
        if epoch is not None and hasattr(self._loader.sampler, "set_epoch"):
            self._loader.sampler.set_epoch(epoch)

    def _value_keys(self) -> list[str]:
        state = self._engine.state
        keys = (*self._engine.state_dict_user_keys, *_MONAIS_STATE, *["seed"] * self._seeks_by_itself)
        return [key for key in keys if hasattr(state, key)]


def _loads_ahead(loader: Any) -> bool:
    monai = sys.modules.get("monai.data")
    return monai is not None and isinstance(loader, monai.ThreadDataLoader)


class _FirstPass:
    """Stands in for the loader until the engine has begun to iterate it."""

    def __init__(self, state: Any, batches: Iterator[Any] | None, batch: int) -> None:
        self._state, self._batches, self._batch = state, batches, batch
        self._loader = state.dataloader

    def __iter__(self) -> Iterator[Any]:
        state, iteration = self._state, self._state.iteration
        state.dataloader = self._loader
        batches = iter(self._loader) if self._batches is None else self._batches
        if state.epoch_length and iteration % state.epoch_length == self._batch:
            return batches

        def put_back() -> Iterator[Any]:
            state.iteration = iteration
            yield from ()

        # The engine takes its place in the epoch from this, which is wrong once an epoch has been cut short.
        state.iteration = self._batch
        return itertools.chain(put_back(), batches)
