"""Ignite's `DiskSaver` refuses a folder that has files. Those of the run that is being continued are no cause.

That is known only when the engine runs, so from this module's import on, the refusal waits until then, or until
the saver's first write.
"""

from pathlib import Path
from typing import Any

from ignite.handlers import DiskSaver

_check_plainly, _save_plainly = DiskSaver._check_and_setup, DiskSaver.__call__
_refusals: dict[Path, ValueError] = {}
_is_continued: bool | None = None
"""None while no engine runs."""


def begin_run(is_continued: bool) -> None:
    global _is_continued
    _is_continued, refusals = is_continued, [*_refusals.values()]
    _refusals.clear()
    if refusals and not is_continued:
        raise refusals[0]


def end_run() -> None:
    global _is_continued
    _is_continued = None


def _check(dirname: Path, create_dir: bool, require_empty: bool) -> None:
    _check_plainly(dirname, create_dir, False)
    try:
        _check_plainly(dirname, create_dir, require_empty and not _is_continued)
    except ValueError as refusal:
        if _is_continued is not None:
            raise
        _refusals[dirname] = refusal


def _save(saver: Any, *arguments: Any, **keywords: Any) -> None:
    if refusal := _refusals.get(saver.dirname):
        raise refusal
    _save_plainly(saver, *arguments, **keywords)


DiskSaver._check_and_setup = staticmethod(_check)  # type: ignore[method-assign]
DiskSaver.__call__ = _save  # type: ignore[method-assign,assignment]
