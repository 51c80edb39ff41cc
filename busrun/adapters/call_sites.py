"""Where in its script a stage is trained, by which a restart knows it after passing over earlier ones."""

import ast
import contextlib
import linecache
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

import xxhash

from busrun.checkpoint.manifest import STAGE
from busrun.files import write_atomically
from busrun.found.exits import nodes_of
from busrun.found.interpreter import read_variables
from busrun.found.kinds import Sorter
from busrun.protocol.model import Invalid, Model

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class StageNote(Model):
    """In its checkpoint directory."""

    site: str
    """A hash of the lines that led to the call, and of the variables of the loops around those."""
    sources: dict[str, str]
    """The hashes of the files with those lines."""
    run: str | None = None
    """Which run of it has ended, if one has."""


def stages_to_pass(site: str, notes: Sequence[StageNote | None]) -> int:
    """`notes` are of the stage that is next in order, and of all after it. None stands for one that tells nothing."""
    sites = [each and each.site for each in notes]
    if not notes or None in sites:
        return 0
    if site in sites:
        return sites.index(site)
    # It is none of them. It must not get the result of one that has ended, nor the place of a later one.
    return len(notes) if notes[0] and notes[0].run else 0


def note_of_caller() -> StageNote:
    sorter = Sorter()
    frames = [each for each in traceback.walk_stack(sys._getframe()) if sorter.is_own_file(each[0].f_code.co_filename)]
    files = {frame.f_code.co_filename for frame, _ in frames}
    return StageNote(site=_hash([_site_in(*each) for each in frames]), sources={each: _source(each) for each in files})


def read_note(directory: Path) -> StageNote | None:
    """None also if the script has been edited, since its lines are then others."""
    with contextlib.suppress(OSError, Invalid):
        note = StageNote.from_json((directory / STAGE).read_bytes())
        return note if all(_source(file) == text for file, text in note.sources.items()) else None
    return None


def write_note(directory: Path, note: StageNote) -> None:
    # Without it, stages go by their order.
    with contextlib.suppress(OSError, ValueError):
        write_atomically(directory / STAGE, note.to_json().encode())


def _site_in(frame: FrameType, line: int) -> object:
    around = [each for each in nodes_of(frame.f_code.co_filename) if _spans(each, line)]
    last_function = max((place for place, each in enumerate(around) if isinstance(each, _FUNCTIONS)), default=0)
    around = around[last_function:]
    # `if resuming: fit(ckpt_path=...)` and its `else: fit()` are one stage.
    choices = [
        each.lineno for each in around if isinstance(each, ast.Try) or (isinstance(each, ast.If) and each.orelse)
    ]
    names = sorted({name for each in around for name in _loop_variables(each)})
    values = read_variables(frame, names) if frame.f_code.co_name != "<module>" else frame.f_globals
    plain = {name: values[name] for name in names if isinstance(values.get(name), int | float | str | Path)}
    return frame.f_code.co_name, min(choices, default=line), plain


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _loop_variables(node: ast.AST) -> Iterator[str]:
    for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
        yield from (each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name))


def _source(file: str) -> str:
    return _hash(linecache.getlines(file))


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
