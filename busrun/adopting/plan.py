"""From a script to the new content of each file that has to change. Pure."""

import ast
import collections
from collections.abc import Sequence
from pathlib import Path

from busrun.adopting.frameworks import Job, find_jobs
from busrun.adopting.loops import Candidate, candidate_at, find_candidates, gathered_calls, losses_in
from busrun.adopting.outline import Outline, last_name
from busrun.adopting.rewriting import Edits, rewrite
from busrun.adopting.sources import Source
from busrun.protocol.errors import BusrunError, UsageError

Place = tuple[Path | None, int]
"""A line, of the script unless it names a file."""

_MOST_LISTED = 20
_ENTRIES = frozenset({"epochs", "batches", "steps", "attach", "Trainer", "Callback"})


def adopt(sources: Sequence[Source], places: Sequence[Place]) -> dict[Source, bytes]:
    """Nothing for a script that uses busrun already."""
    outline, edits = Outline(sources), collections.defaultdict[Source, Edits](Edits)
    if not places and _uses_busrun(outline):
        return {}
    jobs, (candidates, is_certain) = find_jobs(outline), find_candidates(outline)
    if places:
        chosen = [each for place in places for each in _at(place, outline, jobs, candidates)]
    else:
        # A framework's job has loops of its own only to prepare its data, or in its step.
        chosen = [*jobs] or [*candidates]
        if len(chosen) != 1 or not (jobs or is_certain):
            raise BusrunError(_cannot_tell(outline.script, chosen))
    for each in chosen:
        _edit_job(each, outline, edits) if isinstance(each, Job) else _edit_loops(each, outline, edits)
    return {source: content for source, each in edits.items() if (content := rewrite(source, each)) != source.content}


def _uses_busrun(outline: Outline) -> bool:
    imported = {
        each.asname or each.name.partition(".")[0]
        for source in {each.source for each in outline.calls}
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for each in node.names
        if (getattr(node, "module", None) or each.name).partition(".")[0] == "busrun"
    }
    spelled = (
        ((ast.unparse(each.node).partition("(")[0], last_name(each.node)) for each in outline.calls) if imported else ()
    )
    return any(name in _ENTRIES and whole.partition(".")[0] in imported for whole, name in spelled)


def _at(place: Place, outline: Outline, jobs: list[Job], found: list[Candidate]) -> Sequence[Job | Candidate]:
    file, line = place[0] or outline.script.path, place[1]

    def is_in(source: Source) -> bool:
        return source.path.resolve() in (file.resolve(), (outline.script.path.parent / file).resolve())

    if named := [
        each
        for each in jobs
        if is_in(each.site.source) and each.site.statement.lineno <= line <= (each.site.statement.end_lineno or 0)
    ]:
        return named
    for loop, site in outline.loops:
        if is_in(loop.source) and loop.node.lineno == line:
            return candidate_at(loop, site, outline, found)
    raise UsageError(
        f"no `for` or `while` begins on line {line} of {file}.{_listed([*jobs] or [*found], outline.script)}"
    )


def _cannot_tell(script: Source, candidates: Sequence[Job | Candidate]) -> str:
    if not candidates:
        return (
            f"{script.path} has no loop, and no Lightning, Transformers or Ignite trainer. If it calls a package that "
            "trains, adopt the file that has the loop."
        )
    return f"cannot tell which loop of {script.path} trains.{_listed(candidates, script)}"


def _listed(candidates: Sequence[Job | Candidate], script: Source) -> str:
    lines = []
    for each in candidates[:_MOST_LISTED]:
        source, node = (
            (each.site.source, each.site.statement) if isinstance(each, Job) else (each.loop.source, each.loop.node)
        )
        text = ast.unparse(node) if isinstance(each, Job) else each.loop.head
        lines.append(f"\n  --line {'' if source is script else f'{source.path}:'}{node.lineno}    {text[:100]}")
    return f" Name it, or each one if several train:{''.join(lines)}" if lines else ""


def _edit_loops(candidate: Candidate, outline: Outline, edits: dict[Source, Edits]) -> None:
    wrappers = {loop: each for loop, each in candidate.wrappers().items() if "busrun." not in loop.head}
    for loop, wrapper in wrappers.items():
        if isinstance(loop.node, ast.While) and loop.node.orelse:
            raise BusrunError(f"the `while` at {loop} has an `else`. Make it `for _ in busrun.steps():` by hand.")
        edits[loop.source].loops[loop.node] = wrapper
        edits[loop.source].imports = ["busrun"]
    for site in gathered_calls(wrappers, outline):
        edits[site.source].listed.append(site.node)
    found = losses_in(candidate, outline) if candidate.loop in wrappers else []
    is_one = len({name for _, names in found for name in names}) == 1
    for site, names in found:
        keys = ["loss"] if is_one else [each.removeprefix("self.").replace(".", "_") for each in names]
        if not any(ast.unparse(each).startswith("busrun.log(") for each in site.block):
            values = ", ".join(f"{key}={name}" for key, name in dict(zip(keys, names, strict=True)).items())
            edits[site.source].after[site.statement] = f"busrun.log({values})"
            edits[site.source].imports = ["busrun"]


def _edit_job(job: Job, outline: Outline, edits: dict[Source, Edits]) -> None:
    site, module = job.site, f"busrun.adapters.{job.framework}"
    place = site.block.index(site.statement)
    if any(
        module in ast.unparse(each)
        for each in site.block[max(place - 1, 0) : place + 2]
        if not isinstance(each, ast.Import)
    ):
        return
    if job.framework == "ignite":
        edits[site.source].after[site.statement] = f"{module}.attach({job.variable})"
    else:
        _add_callback(job, edits[site.source], f"{module}.Callback()")
    edits[site.source].imports = [module]


def _add_callback(job: Job, edits: Edits, callback: str) -> None:
    site, call = job.site, job.site.node
    assert isinstance(call, ast.Call)
    given = [each.value for each in call.keywords if each.arg in ("callbacks", None)]
    is_spelled = all(isinstance(each, ast.List | ast.Tuple) or ast.unparse(each) == "None" for each in given)
    if is_spelled and not any(isinstance(each, ast.Starred) for each in call.args):
        edits.callbacks[call] = callback
    elif job.variable:
        method = "callbacks.append" if job.framework == "lightning" else "add_callback"
        edits.after[site.statement] = f"{job.variable}.{method}({callback})"
    else:
        raise BusrunError(f"cannot tell which callbacks the trainer at {job} has. Add {callback} to them by hand.")
