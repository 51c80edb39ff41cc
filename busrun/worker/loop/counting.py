"""Whether the script numbers the batches by itself, as with `enumerate(run.batches(loader), run.batch)`."""

import gc
from collections.abc import Iterator

_MOST_WRAPPERS = 3


def is_counted(batches: Iterator[object]) -> bool:
    """Such a count would go on through an abort, unless the script comes to its `for` line again."""
    wrappers: list[object] = [batches]
    for _ in range(_MOST_WRAPPERS):
        wrappers = [each for each in gc.get_referrers(*wrappers) if issubclass(type(each), Iterator)]
        if any(type(each) is enumerate for each in wrappers):
            return True
        if not wrappers:
            break
    return False
