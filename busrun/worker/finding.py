"""Beginning to look for a script's state."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from busrun.found.borders import Borders
from busrun.found.interpreter import is_supported
from busrun.found.state import FoundState
from busrun.notices import warn
from busrun.protocol.errors import UsageError
from busrun.state.registry import Registry
from busrun.worker.options import Options

_NOT_HERE = "busrun cannot find a loop's state under this Python: it takes CPython 3.11 to 3.14, with the GIL"


def find_state(
    options: Options,
    is_needed: bool,
    roots: Callable[[], Mapping[str, Any]] | None = None,
    opened_up: Mapping[int, Container[str]] | None = None,
    blockless_caller: str | None = None,
) -> FoundState | None:
    """It `is_needed` if the script names no state. By default it begins at the caller's variables."""
    if is_supported():
        return FoundState(options.settings.ignore, roots, opened_up, blockless_caller)
    if is_needed and not options.is_bare:
        raise UsageError(f"{_NOT_HERE}. Use one of those, or name all that the loop carries in state=.")
    if options.checkpoint_directory() or options.wants_own_bus:
        warn(f"a resume may not be exact: {_NOT_HERE}. Only what is in state= is saved.")
    return None


def find_frameworks_state(
    options: Options, roots: Callable[[], Mapping[str, Any]], borders: Borders
) -> FoundState | None:
    if is_supported():
        return FoundState(options.settings.ignore, roots, borders=borders)
    if not options.is_bare:
        raise UsageError(f"{_NOT_HERE}. A framework's job needs one of those.")
    return None


def found_registry(found: FoundState | None, besides: Mapping[str, Any] | None = None) -> Registry:
    if found is None:
        return Registry(besides or {})
    state, schedulers = found.search.find_principals()
    registry = Registry({**state, **(besides or {})}, is_found=True)
    # Found state saves them. The registry tells by their settings whether the run was edited.
    registry.schedulers |= schedulers
    return registry
