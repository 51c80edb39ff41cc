"""Keeping Python's garbage collector out of work that makes many objects, and no cycles to speak of."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """A full collection goes through all that torch has imported, which takes a tenth of a second."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For imports. What they make goes straight to the oldest generation, and is not gone through twice on its way."""
    with collection_paused():
        yield
        # Not if the script has frozen objects of its own, which this would thaw.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
