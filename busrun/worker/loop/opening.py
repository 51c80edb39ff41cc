"""Opening an epoch's batches at the place that the loop has come to, with its variables restored on the way."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from busrun.data.feed import Feed
from busrun.data.loader_order import LoaderOrder
from busrun.data.resharing import Seen, rest_of_epoch
from busrun.data.seeded_order import SeededOrder
from busrun.found.node import ABSENT
from busrun.notices import warn
from busrun.worker.run_state import RunState


def open_feed(state: RunState, loader: Any, set_epoch: bool) -> Feed:
    seen = state.returning_to and state.returning_to.content.get("seen")
    if seen and Seen(*seen).is_reshared:
        with state.way_back:
            return _open_reshared(state, loader, set_epoch, Seen(*seen))
    if isinstance(state.data, LoaderOrder):
        with state.way_back:
            return _open_in_loaders_order(state, state.data, loader)
    assert isinstance(state.data, SeededOrder)
    return _open_seeded(state, state.data, loader, set_epoch)


def iterator_at_checkpoint(
    state: RunState,
    loader: Any,
    replay: Callable[[], Iterator[Any]],
    placing: contextlib.AbstractContextManager[Any] | None,
) -> Iterator[Any]:
    """The loader's iterator as it stood among the epoch's batches, with all else restored.

    Found state puts it in place inside `placing`, which gives the iterator to set if no other will do. With none, or
    where that fails, `replay` goes through the batches again, from the state that they had begun with.
    """
    found = state.found
    if found and placing:
        with placing as found.search.source:
            state.restore("checkpoint", loader, places_source=True)
        if found.search.source is not ABSENT:
            return cast(Iterator[Any], found.search.source)
        state.restore("feed", loader)
    iterator = replay()
    state.restore("checkpoint", loader)
    if found:
        found.search.source = iterator
    return iterator


def _open_seeded(state: RunState, data: SeededOrder, loader: Any, set_epoch: bool) -> Feed:
    found, progress, has_opening_code = state.found, state.worker.progress, state.loop.kind == "epochs"
    is_found = state.returning_to is not None and state.found_in(state.returning_to) is not None
    if state.returning_to:
        restored = state.restore("feed" if state.returning_to.position["batch"] else "checkpoint", loader)
        loader = restored if has_opening_code else loader
    if found:
        found.begin_feed(loader, has_opening_code)
    reset = functools.partial(state.restore, "feed", loader) if is_found else None
    feed = data.open(loader, progress.epoch, progress.batch, set_epoch, reset)
    if state.returning_to and is_found and progress.batch:
        # What the loop's body, and not the loader itself, has changed in the loader.
        state.restore_found(state.returning_to, "checkpoint", lambda: None, loader)
    return feed


def _open_in_loaders_order(state: RunState, data: LoaderOrder, loader: Any) -> Feed:
    found, checkpoint, has_opening_code = state.found, state.returning_to, state.loop.kind == "epochs"
    is_unrestored = checkpoint is not None and checkpoint.position["mid_epoch"]
    if checkpoint:
        restored = state.restore("feed" if is_unrestored else "checkpoint", loader)
        loader = restored if has_opening_code and not isinstance(loader, Iterator) else loader
    if found:
        found.begin_feed(loader, has_opening_code)

    def place(replay: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        nonlocal is_unrestored
        if not (checkpoint and is_unrestored):
            return replay()
        is_unrestored, placing = False, contextlib.nullcontext(ABSENT) if state.is_placed(checkpoint) else None
        return iterator_at_checkpoint(state, loader, replay, placing)

    feed, source = data.open(loader, state.worker.progress.batch, place)
    if is_unrestored:
        state.restore("checkpoint", loader)
    if found and source is not None:
        found.search.source = source
    return feed


def _open_reshared(state: RunState, loader: Any, set_epoch: bool, seen: Seen) -> Feed:
    data, progress = state.data, state.worker.progress
    # First: the script's variables may hold this loader's iterator, which is then put where rank 0's was.
    rest = rest_of_epoch(loader, seen, is_alone=state.worker.ranks.size == 1)
    state.restore("checkpoint")
    if rest is None:
        warn(f"epoch {progress.epoch} starts from its beginning, since its loader has no DistributedSampler now.")
        progress.batch = 0
        data.forget_loader()
        if isinstance(data, LoaderOrder):
            return data.open(loader, 0, lambda replay: replay())[0]
        assert isinstance(data, SeededOrder)
        return data.open(loader, progress.epoch, 0, set_epoch)
    feed, progress.batch = rest
    if state.found:
        state.found.begin_feed((), state.loop.kind == "epochs")
    data.close_feed()
    data.epochs.begin_reshared(feed.notes)
    data.feed = feed
    return feed
