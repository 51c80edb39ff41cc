"""One line for a job that another framework runs: the modules `ignite` (MONAI too), `lightning` and `transformers`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from busrun.adapters.loader import resumable

__all__ = ["resumable"]


def __getattr__(name: str) -> Any:
    """So that `import busrun` is enough, and loads no framework."""
    if name == "resumable":
        return _load("loader").resumable
    if name in ("ignite", "lightning", "transformers"):
        return _load(name)
    raise AttributeError(f"module 'busrun.adapters' has no attribute {name!r}; it has ignite, lightning, transformers")


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"busrun.adapters.{name}")
