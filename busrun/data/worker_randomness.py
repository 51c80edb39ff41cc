"""The random state of a DataLoader's workers. All but the first two functions run in those.

A worker is some batches ahead of the script. So it notes its state before each batch, and a checkpoint takes the one
before the first batch that the script has yet to get, with the indices from there on.
"""

import collections
import contextlib
import io
from typing import Any

import torch

from busrun.data.survey import private_generators
from busrun.protocol.errors import BusrunError
from busrun.state.plain import freeze, thaw
from busrun.state.randomness import GLOBAL_GENERATORS, Generators
from busrun.state.staging import Staging
from busrun.torch_compat import loader_iterators


def have_it_noted(iterator: Any) -> None:
    """From the tasks on that its workers get next."""
    if loader_iterators.has_workers(iterator) and not loader_iterators.reads_stream(iterator):
        loader_iterators.tell_workers(iterator, _begin_noting, loader_iterators.most_tasks_ahead(iterator))


def put_workers_back(iterator: Any, states: list[bytes], may_load: bool) -> None:
    """For one that has no task on its way."""
    tasks = [unpack(each)["tasks"] for each in states]
    loader_iterators.ask_workers(iterator, _put_back, [(each, may_load) for each in states])
    have_it_noted(iterator)
    loader_iterators.send_tasks(iterator, tasks)


class _Noting:
    """Stands in for a fetcher's `fetch`."""

    def __init__(self, fetcher: Any, most: int) -> None:
        self.notes: collections.deque[tuple[Any, dict[str, Any]]] = collections.deque(maxlen=most)
        self._fetch, self._generators = fetcher.fetch, _generators_of(fetcher)

    def __call__(self, indices: Any) -> Any:
        self.notes.append((indices, self._generators.noted_states()))
        return self._fetch(indices)


def _begin_noting(fetcher: Any, most: int) -> None:
    if not isinstance(fetcher.fetch, _Noting):
        fetcher.fetch = _Noting(fetcher, most)


def state_before(fetcher: Any, count: int) -> bytes | None:
    """Before its last `count` batches. None if that is not known."""
    generators = _generators_of(fetcher)
    if not count:
        return pack({"states": generators.states(), "tasks": []})
    notes = list(fetcher.fetch.notes)[-count:] if isinstance(fetcher.fetch, _Noting) else []
    # A data set may make a generator as it loads.
    if len(notes) < count or notes[0][1].keys() != generators.states().keys():
        return None
    try:
        return pack(
            {"states": {name: read() for name, read in notes[0][1].items()}, "tasks": [indices for indices, _ in notes]}
        )
    except BusrunError:
        return None


def _put_back(fetcher: Any, saved: tuple[bytes, bool]) -> bytes:
    states = unpack(saved[0])["states"]
    if saved[1] and states.keys() - _generators_of(fetcher).states().keys():
        # For the data set to make the generators that it makes as it loads. It need not have a sample 0.
        with contextlib.suppress(Exception):
            fetcher.fetch([0] if fetcher.auto_collation else 0)
    _generators_of(fetcher).restore(states)
    if isinstance(fetcher.fetch, _Noting):
        fetcher.fetch.notes.clear()
    return b""


def pack(content: dict[str, Any]) -> bytes:
    torch.save(freeze(content, "", Staging().copy), file := io.BytesIO())
    return file.getvalue()


def unpack(content: bytes) -> Any:
    return thaw(torch.load(io.BytesIO(content), weights_only=True))


def _generators_of(fetcher: Any) -> Generators:
    return Generators(GLOBAL_GENERATORS | private_generators({"sources": (fetcher.dataset, fetcher.collate_fn)}))
