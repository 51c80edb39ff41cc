"""A fingerprint of each thing that a trainer carries, by the name that its script gives it."""

import collections
import os
import re
import traceback
from collections.abc import Iterator, Mapping

import torch

from busrun.data.fingerprint import fingerprint
from busrun.data.loader_order import LoaderOrder
from busrun.data.own_position import would_begin_if_asked
from busrun.protocol.probing import BATCH, Kind
from busrun.state.randomness import global_states
from busrun.state.shards import is_sharded
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.run_state import RunState

# What launchers tell each process.
_OF_THE_PROCESS = re.compile(r"BUSRUN_|TORCHELASTIC_|MASTER_|PYTHONHASHSEED")
_MOST_PARTS = 100

Values = Iterator[tuple[str, Kind, int]]


class Carried:
    def __init__(self, state: RunState, driver: LoopDriver) -> None:
        self._state, self._driver = state, driver

    def fingerprints(self, batches: int | None) -> dict[str, tuple[Kind, int]]:
        """Causes come before their effects, so that the first difference is the one to mend."""
        return {name: (kind, number) for name, kind, number in self._all(batches)}

    def as_if_bare(self, batches: int | None) -> dict[str, int]:
        """What can be told with no search, which a bare run does not make."""
        state = self._state
        if not isinstance(state.data, LoaderOrder):
            return {}
        values = {f"the random state of {name}": fingerprint(each) for name, each in global_states().items()}
        modules = (
            [] if state.worker.registry.optimizers or state.loop.number else state.worker.registry.modules.values()
        )
        weights = [*state.last_update.parameters(), *(each for module in modules for each in module.parameters())]
        return {
            BATCH: batches or 0,
            **values,
            "the weights": fingerprint(
                [each.detach() for each in weights if not (is_sharded(each) or torch.nn.parameter.is_lazy(each))]
            ),
        }

    def _all(self, batches: int | None) -> Values:
        worker = self._state.worker
        progress = worker.progress
        yield "the position in the data", "training", fingerprint((progress.epoch, progress.batch))
        if batches is not None:
            yield BATCH, "training", batches
        for name, state in global_states().items():
            yield f"the random state of {name}", "training", fingerprint(state)
        yield from _in_parts("run.params", worker.tuning.params)
        if best := worker.best:
            yield "run.best", "carried", fingerprint((best.step, best.value))
        for name, value in self._driver.verified_state().items():
            yield name, "training", fingerprint(value)
        yield from self._found()
        yield from self._registered()
        for key, text in os.environ.items():
            if not _OF_THE_PROCESS.match(key):
                yield f"os.environ[{key!r}]", "environment", fingerprint(text)

    def _found(self) -> Values:
        if (found := self._state.found) is None:
            return
        # With no module, whichever tensors the script has are its weights, and must not pass for durations.
        weights = set() if self._state.worker.registry.modules else _variables_with_tensors()
        for path, number in found.search.fingerprints().items():
            yield (
                path,
                "ignored" if found.search.is_ignored(path) else "training" if path in weights else "carried",
                number,
            )

    def _registered(self) -> Values:
        registry = self._state.worker.registry
        names = {key: f"the {key}" if registry.is_found else piece.path for key, piece in registry.pieces.items()}
        for key, piece in registry.pieces.items():
            # Found state has the others. Only its own `state_dict` may know what an object holds.
            is_wanted = self._state.found is None or (piece.kind == "object" and not would_begin_if_asked(piece.value))
            if key in registry.schedulers:
                yield names[key], "training", fingerprint(piece.read())
            elif is_wanted and key not in registry.modules | registry.optimizers and key != self._driver.key:
                yield from _in_parts(names[key], piece.read())
        for key, optimizer in registry.optimizers.items():
            yield f"the settings of {names[key]}", "training", fingerprint(optimizer.read()["param_groups"])
        for key in (*registry.modules, *registry.optimizers):
            yield names[key], "training", fingerprint(registry.pieces[key].read())


def _variables_with_tensors() -> set[str]:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return {name for each in frames for name, value in each.f_locals.items() if issubclass(type(value), torch.Tensor)}


def _in_parts(path: str, value: object) -> Values:
    """So that a duration does not hide the total that is kept beside it."""
    if isinstance(value, Mapping) and len(value) <= _MOST_PARTS:
        for key, item in value.items():
            yield from _in_parts(f"{path}[{key!r}]", item)
    elif isinstance(value, set | frozenset):
        yield path, "carried", fingerprint(sorted(map(fingerprint, value)))
    else:
        yield path, "carried", fingerprint(list(value) if isinstance(value, collections.deque) else value)
