"""Which run the functions of `busrun` itself mean: the innermost that is open."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from busrun.worker.run import Run

logs: list[Callable[[dict[str, Any]], None]] = []
"""Of each open worker, a Trainer's and an adapter's too. The innermost comes first, since `[0]` is quickest."""
runs: "list[Run]" = []
