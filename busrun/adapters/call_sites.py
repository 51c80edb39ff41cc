"""Where in its script a stage is trained, by which a restart knows it after passing over earlier ones."""

import ast
import contextlib
import linecache
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from busrun.checkpoint.manifest import STAGE
from busrun.checkpoint.stage_note import Site, StageNote, read_stage_note
from busrun.files import write_atomically
from busrun.found.fingerprints import digest
from busrun.found.interpreter import read_variables
from busrun.found.kinds import Sorter
from busrun.found.syntax import name_called, nodes_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def stages_to_pass(site: Site, notes: Sequence[StageNote | None]) -> int:
    """`notes` are of the stage that is next in order, and of all after it. None stands for one that tells nothing.

    A site may differ by chance, as by a temporary path. So a stage is passed over only for a sure sign of a later one.
    """
    sites = [each.site for each in notes if each]
    if len(sites) < len(notes):
        return 0
    if site in sites:
        return sites.index(site)
    counters = {each.counters for each in sites if each.lines == site.lines}
    return len(notes) if counters and site.counters not in counters and notes[0] and notes[0].run else 0


def note_of_caller() -> StageNote:
    sorter = Sorter()
    frames = [each for each in traceback.walk_stack(sys._getframe()) if sorter.is_own_file(each[0].f_code.co_filename)]
    files, parts = {frame.f_code.co_filename for frame, _ in frames}, [_site_in(*each) for each in frames]
    lines, counters, values = (_hash([each[place] for each in parts]) for place in range(3))
    site = Site(lines=lines, counters=counters, values=values)
    return StageNote(site=site, sources={each: _source(each) for each in files})


def read_note(directory: Path) -> StageNote | None:
    """None also if the script has been edited, since its lines are then others."""
    note = read_stage_note(directory)
    return note if note and all(_source(file) == text for file, text in note.sources.items()) else None


def write_note(directory: Path, note: StageNote) -> None:
    # Without it, stages go by their order.
    with contextlib.suppress(OSError, ValueError):
        write_atomically(directory / STAGE, note.to_json().encode())


def _site_in(frame: FrameType, line: int) -> tuple[object, object, object]:
    around = [each for each in nodes_of(frame.f_code.co_filename) if _spans(each, line)]
    last_function = max((place for place, each in enumerate(around) if isinstance(each, _FUNCTIONS)), default=0)
    around = around[last_function:]
    # `if resuming: fit(ckpt_path=...)` and its `else: fit()` are one stage.
    choices = [
        each.lineno for each in around if isinstance(each, ast.Try) or (isinstance(each, ast.If) and each.orelse)
    ]
    loops = [
        loop for each in around for loop in ([each] if isinstance(each, ast.For) else getattr(each, "generators", ()))
    ]
    names = sorted({name for loop in loops for name in _names_in(loop.target)})
    values = read_variables(frame, names) if frame.f_code.co_name != "<module>" else frame.f_globals
    plain = {name: values[name] for name in names if isinstance(values.get(name), int | float | str | Path)}
    counters = [plain.get(name) for loop in loops for name in _counters_of(loop.target, loop.iter)]
    return (frame.f_code.co_name, min(choices, default=line)), counters, plain


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or 0)


def _counters_of(target: ast.expr, iterable: ast.expr) -> list[str]:
    is_literal = isinstance(iterable, ast.Tuple | ast.List) and all(isinstance(x, ast.Constant) for x in iterable.elts)
    if is_literal or name_called(iterable) == "range":
        return _names_in(target)
    return _names_in(target.elts[0]) if name_called(iterable) == "enumerate" and isinstance(target, ast.Tuple) else []


def _names_in(target: ast.expr) -> list[str]:
    return [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]


def _source(file: str) -> str:
    return _hash(linecache.getlines(file))


def _hash(value: object) -> str:
    return f"{digest(value):016x}"
