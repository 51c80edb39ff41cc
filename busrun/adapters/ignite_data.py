"""An Ignite engine's passes over its loader, of which one may last for several epochs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ignite.engine import DeterministicEngine

from busrun.adapters.framework import TrainingData
from busrun.adapters.training import Training
from busrun.data import wrappers
from busrun.data.feed import length_of
from busrun.data.passes import Source


class EngineData(TrainingData):
    def __init__(self, engine: Any, training: Training) -> None:
        self._engine, self._training, self._plain_iterate = engine, training, engine._setup_dataloader_iter

    def replacements(self) -> dict[str, Any]:
        """For the engine's methods that begin a pass."""
        engine = self._engine
        methods = {
            "_setup_dataloader_iter": self.begin_pass,
            "set_data": functools.partial(self._set_data, engine.set_data),
        }
        if isinstance(engine, DeterministicEngine):
            methods["_setup_seed"] = functools.partial(self._seed_pass, engine._setup_seed)
            methods["_setup_engine"] = functools.partial(self._set_up, engine._setup_engine)
        return methods

    def loader(self) -> Any:
        return self._engine.state.dataloader

    def length(self) -> int | None:
        return length_of(self.loader())

    def iterate(self) -> Iterator[Any]:
        self._plain_iterate()
        return self._engine._dataloader_iter  # type: ignore[no-any-return]

    def source(self, iterator: Iterator[Any]) -> Source:
        loader, parts = self.loader(), wrappers.parts_of(iterator)
        is_plain = loader is None or wrappers.is_plain(iterator)
        return Source(iterator, self.length(), is_plain, wrappers.is_stream(loader), lambda: parts)

    def begin_pass(self) -> None:
        self._training.prepare_pass(self.loader())
        self._plain_iterate()
        self._take_pass()

    def _set_data(self, set_plainly: Callable[[Any], None], data: Any) -> None:
        self._training.prepare_pass(data)
        set_plainly(data)
        self._take_pass()

    def _seed_pass(self, seed_plainly: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        seed_plainly(*arguments, **keywords)
        self._training.prepare_pass(self.loader())

    def _set_up(self, set_up_plainly: Callable[[], None]) -> None:
        set_up_plainly()
        self._take_pass()

    def _take_pass(self) -> None:
        self._training.take_pass(self._engine._dataloader_iter)
        self._engine._dataloader_iter = self._training.passes
