"""Reading where a DataLoader's iterator stands, and putting it there. Its workers need no preparation for that."""

import collections
import contextlib
import copy
import functools
import itertools
import queue
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader
from torch.utils.data._utils.pin_memory import pin_memory

LOADER_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
ANY_LOADER_ITERATOR = dataloader._BaseDataLoaderIter
MADE_FROM = ("_dataset", "_index_sampler", "_collate_fn", "_worker_init_fn")
_SETTINGS = ("_num_workers", "_auto_collation", "_drop_last", "_persistent_workers", "_pin_memory", "_timeout")
_SAMPLER, _STREAM = "_sampler_iter", "dataset_iter"
_ANSWER = -1
_held_tasks: "weakref.WeakKeyDictionary[Any, list[tuple[Any, Any]]]" = weakref.WeakKeyDictionary()

InWorker = Callable[[Any, Any], bytes | None]
"""Gets the worker's fetcher, which has `dataset`, `collate_fn` and `fetch`, and an argument."""


def reads_stream(iterator: Any) -> bool:
    return isinstance(iterator._dataset, IterableDataset)


def has_workers(iterator: Any) -> bool:
    return bool(iterator._num_workers) and not iterator._shutdown


def parts_of(iterator: Any) -> dict[str, Any]:
    parts = {name: vars(iterator).get(name) for name in (*MADE_FROM, _SAMPLER)}
    if reads_stream(iterator) and not iterator._num_workers:
        parts[_STREAM] = iterator._dataset_fetcher.dataset_iter
    return parts


def copied_to_workers(iterator: Any) -> tuple[Any, Any]:
    return iterator._dataset, iterator._collate_fn


@functools.cache
def after_workers_start(listener: Callable[[Any], None]) -> None:
    """From now on, it gets each iterator that has started some."""
    kind = dataloader._MultiProcessingDataLoaderIter
    start_plainly = kind.__init__

    def start(self: Any, loader: Any) -> None:
        start_plainly(self, loader)
        listener(self)

    kind.__init__ = start  # type: ignore[method-assign]


def stream_of(parts: Mapping[str, Any]) -> Any:
    return parts.get(_STREAM)


def without_stream(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in parts.items() if name != _STREAM}


def set_parts(iterator: Any, parts: Mapping[str, Any]) -> None:
    if _SAMPLER in parts:
        iterator._sampler_iter = parts[_SAMPLER]
    if _STREAM in parts:
        iterator._dataset_fetcher.dataset_iter, iterator._dataset_fetcher.ended = parts[_STREAM], False


def settings_of(iterator: Any) -> list[Any]:
    return [*(vars(iterator)[name] for name in _SETTINGS), vars(iterator).get("_prefetch_factor")]


def place_of(iterator: Any) -> dict[str, Any]:
    return {
        "given": iterator._num_yielded,
        "seed": iterator._base_seed,
        "is_over": bool(iterator._num_workers and iterator._shutdown),
        "is_idle": has_workers(iterator) and not any(iterator._workers_status),
    }


def collation_of(iterator: Any) -> Any:
    return iterator._collate_fn


def tasks_ahead(iterator: Any) -> list[int]:
    """For each worker, how many batches it has been asked for that the script has yet to get."""
    counts = collections.Counter(worker for worker, *_ in iterator._task_info.values())
    return [counts[worker] for worker in range(iterator._num_workers)]


def most_tasks_ahead(iterator: Any) -> int:
    """Of one worker."""
    return int(iterator._prefetch_factor)


def is_stream(parts: Mapping[str, Any]) -> bool:
    return isinstance(parts["_dataset"], IterableDataset)


def is_made_from(iterator: Any, parts: Mapping[str, Any], settings: Sequence[Any]) -> bool:
    """And can still load."""
    own = vars(iterator)
    is_alike = all(own.get(name) is parts[name] for name in MADE_FROM) and settings_of(iterator) == list(settings)
    return is_alike and not own.get("_shutdown")


def empty(settings: Sequence[Any]) -> Any:
    """One that is of no use until it is remade."""
    iterator = object.__new__(LOADER_ITERATORS[bool(settings[0])])
    vars(iterator).update(_num_workers=0, _shutdown=True)
    return iterator


def index_source_of(iterator: Any) -> Any:
    return vars(iterator).get("_index_sampler")


def loader_like(iterator: Any) -> DataLoader[Any]:
    """One that would make such an iterator."""
    return _loader_with(parts_of(iterator), settings_of(iterator), is_empty=False)


def _loader_with(parts: Mapping[str, Any], settings: Sequence[Any], is_empty: bool) -> DataLoader[Any]:
    dataset, sampler, collate, start = (parts[name] for name in MADE_FROM)
    workers, is_batched, drop_last, is_persistent, pins, timeout, ahead = settings
    loader = DataLoader(
        dataset,
        batch_size=1 if is_batched else None,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=pins,
        timeout=timeout,
        worker_init_fn=start,
        generator=torch.Generator(),
        prefetch_factor=ahead,
        persistent_workers=is_persistent,
    )
    vars(loader).update({"batch_sampler" if is_batched else "sampler": () if is_empty else sampler})
    vars(loader)["drop_last"] = drop_last
    return loader


def remake(iterator: Any, parts: Mapping[str, Any], settings: Sequence[Any], seed: int, is_empty: bool) -> None:
    """In place, as if a loader with these had just made it. One that `is_empty` asks its workers for nothing."""
    loader = _loader_with(parts, settings, is_empty)
    if iterator._num_workers:
        _held_tasks.pop(iterator, None)
        iterator._shutdown_workers()
    kind = LOADER_ITERATORS[bool(loader.num_workers)]
    vars(iterator).clear()
    # torch draws the workers' seed and starts them in one call.
    iterator.__class__ = type(kind.__name__, (kind,), {"_base_seed": property(lambda _: seed, lambda _, __: None)})
    iterator.__init__(loader)
    iterator.__class__ = kind
    iterator._base_seed, iterator._index_sampler = seed, parts["_index_sampler"]


def waiting_batches(iterator: Any) -> list[Any]:
    """A copy of what its workers have been asked for, in order. It waits until they have loaded that."""
    _collect(iterator)
    return copy.deepcopy([batch for _, (_, batch) in sorted(iterator._task_info.items())])


def set_waiting_batches(iterator: Any, batches: Sequence[Any], given: int) -> None:
    iterator._num_yielded = given
    if not iterator._num_workers:
        return
    _drop_held_tasks(iterator)
    _collect(iterator)
    count, sent = iterator._num_workers, given + len(batches)
    if iterator._pin_memory:
        batches = [pin_memory(each, iterator._pin_memory_device) for each in batches]
    iterator._task_info = {number: (number % count, batch) for number, batch in enumerate(batches, given)}
    loads = collections.Counter(number % count for number in range(given, sent))
    iterator._rcvd_idx, iterator._send_idx, iterator._workers_num_tasks = given, sent, [loads[n] for n in range(count)]
    iterator._worker_queue_idx_cycle = itertools.islice(itertools.cycle(range(count)), sent % count, None)


def send_tasks(iterator: Any, by_worker: Sequence[Sequence[Any]]) -> None:
    """Indices, as they were dealt out before, to one that has no batch waiting."""
    left = [collections.deque(each) for each in by_worker]
    while any(left):
        worker, number = next(iterator._worker_queue_idx_cycle), iterator._send_idx
        if not left[worker]:
            continue
        iterator._index_queues[worker].put((number, left[worker].popleft()))
        iterator._task_info[number] = (worker,)
        iterator._workers_num_tasks[worker] += 1
        iterator._send_idx, iterator._tasks_outstanding = number + 1, iterator._tasks_outstanding + 1


@contextlib.contextmanager
def holding_first_tasks() -> Iterator[None]:
    """An iterator that is made meanwhile draws its first indices, and has them loaded only once a batch is wanted.

    So one that is then put at a later place has loaded nothing in vain.
    """
    kind = dataloader._MultiProcessingDataLoaderIter
    put_index, reset_plainly = kind._try_put_index, kind._reset
    try_get_data: Any = kind._try_get_data

    def hold(self: Any) -> None:
        if self._num_yielded or self._rcvd_idx or (self._send_idx and self not in _held_tasks):
            return put_index(self)
        queues, held = self._index_queues, _held_tasks.setdefault(self, [])
        self._index_queues = [_Holder(each, held) for each in queues]
        try:
            return put_index(self)
        finally:
            self._index_queues = queues

    def get(self: Any, *arguments: Any) -> Any:
        _send_held_tasks(self)
        return try_get_data(self, *arguments)

    def reset(self: Any, *arguments: Any, **keywords: Any) -> None:
        # Persistent workers have to get the tasks of one pass before they hear of the next.
        _send_held_tasks(self)
        reset_plainly(self, *arguments, **keywords)

    kind._try_put_index, kind._try_get_data, kind._reset = hold, get, reset  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind._try_put_index, kind._try_get_data, kind._reset = put_index, try_get_data, reset_plainly  # type: ignore[method-assign]
        for iterator in list(_held_tasks):
            _send_held_tasks(iterator)


class _Holder:
    def __init__(self, tasks: Any, held: list[tuple[Any, Any]]) -> None:
        self.put = lambda task: held.append((tasks, task))


def _send_held_tasks(iterator: Any) -> None:
    for tasks, task in _held_tasks.pop(iterator, ()):
        if not iterator._shutdown:
            tasks.put(task)


def _drop_held_tasks(iterator: Any) -> None:
    iterator._tasks_outstanding -= len(_held_tasks.pop(iterator, ()))


def tell_workers(iterator: Any, function: InWorker, argument: object) -> None:
    """As `ask_workers`, with no answer to wait for."""
    for tasks in iterator._index_queues:
        tasks.put(_Question(None, function, argument))


def ask_workers(iterator: Any, function: InWorker, arguments: Sequence[Any]) -> list[bytes]:
    """Each worker calls `function` with its own argument, after the tasks that it has."""
    _send_held_tasks(iterator)
    if not reads_stream(iterator):
        _collect(iterator)
    for number, (tasks, argument) in enumerate(zip(iterator._index_queues, arguments, strict=True)):
        tasks.put(_Question(number, function, argument))
    answers: dict[int, bytes] = {}
    while len(answers) < len(arguments):
        number, answer = iterator._get_data()
        if number < 0:
            answers[_ANSWER - number] = answer
        else:
            # The end of a stream, for a task that was sent before that was known.
            iterator._tasks_outstanding -= 1
    return [answer for _, answer in sorted(answers.items())]


def _collect(iterator: Any) -> None:
    """As torch keeps a batch that comes out of turn."""
    while iterator._tasks_outstanding:
        number, batch = iterator._get_data()
        iterator._tasks_outstanding -= 1
        iterator._task_info[number] += (batch,)


class _Question:
    """A worker's loop has no place for code of ours, but it runs this when it takes it from its queue."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _answer, self._arguments


def _answer(number: int | None, function: InWorker, argument: object) -> None:
    loop = next(
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_worker_loop"
    ).f_locals
    # With no fetcher, the script's `worker_init_fn` has failed, which the first batch is to tell.
    answer = function(loop["fetcher"], argument) if "fetcher" in loop else None
    if number is not None:
        loop["data_queue"].put((_ANSWER - number, answer))
    # On which the loop waits for its next task.
    raise queue.Empty
