"""A trainer whose framework writes the model and the optimizer in a format of its own.

busrun's checkpoint then holds the rest: the position, the history's lineage, params and the random state.
"""

from collections.abc import Mapping
from typing import Any

from busrun.adapters.hosted import Adapter
from busrun.protocol.arguments import FOR_SITES
from busrun.protocol.errors import UsageError
from busrun.state.registry import Registry
from busrun.worker.loop.driver import LoopDriver


class Framework(LoopDriver):
    # A callback cannot unwind its framework's loop.
    lacks = frozenset({"abort", "mirror", *FOR_SITES})
    makes_steps = True


class NativeCallback(Adapter):
    def __init__(self, *, state: Mapping[str, Any] | None = None, role: str = "trainer", **keywords: Any) -> None:
        """It takes the keywords of `busrun.attach`. `state` is for what the framework does not save by itself."""
        if role != "trainer":
            raise UsageError(
                "this callback is for trainers. To score their weights, use busrun.attach(role='evaluator', ...) or "
                "busrun.Evaluator."
            )
        super().__init__("trainer", keywords)
        self._state = {} if state is None else state
        Registry(self._state)

    def _registry(self, native: Mapping[str, Any], own: Mapping[str, Any]) -> Registry:
        if taken := self._state.keys() & {*native, *own}:
            raise UsageError(f"state[{min(taken)!r}] is one that the callback registers by itself. Leave it out.")
        registry = Registry({**native, **own, **self._state})
        registry.saved_natively = set(native)
        return registry
