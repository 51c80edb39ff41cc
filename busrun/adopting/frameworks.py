"""Finding the trainer of a Lightning, Transformers or Ignite job. Pure."""

import ast
import re
from dataclasses import dataclass
from typing import Literal

from busrun.adopting.outline import Outline, Site
from busrun.adopting.sources import Source

Framework = Literal["lightning", "transformers", "ignite"]

_TRAINERS: tuple[tuple[Framework, str], ...] = (
    ("lightning", r"(lightning|lightning\.pytorch|pytorch_lightning)(\.trainer)*\.Trainer"),
    ("transformers", r"(transformers|trl|sentence_transformers)\.(\w+\.)*\w*Trainer"),
    ("ignite", r"ignite\.engine\.(\w+\.)?(create_supervised_trainer|Engine)|monai\.engines\.(\w+\.)?\w*Trainer"),
)


@dataclass(frozen=True)
class Job:
    framework: Framework
    site: Site
    """Where its trainer is made."""
    variable: str | None

    def __str__(self) -> str:
        return f"{self.site.source.path}:{self.site.node.lineno}"


def find_jobs(outline: Outline) -> list[Job]:
    jobs, names = [], {source: _full_names(source) for source in {each.source for each in outline.calls}}
    for site in outline.calls:
        assert isinstance(site.node, ast.Call)
        first, dot, rest = ast.unparse(site.node.func).partition(".")
        name = names[site.source].get(first, first) + dot + rest
        framework = next((each for each, pattern in _TRAINERS if re.fullmatch(pattern, name)), None)
        if framework and (site.source is outline.script or outline.ways_to(site)):
            jobs.append(Job(framework, site, next(map(ast.unparse, site.targets), None)))
    # An Engine may as well evaluate, and a Trainer only test.
    training = [each for each in jobs if _trains(each, outline)]
    return training or [each for each in jobs if each.framework != "ignite"]


def _calls_on(job: Job, method: str, outline: Outline) -> list[Site]:
    spelled = f"{job.variable}.{method}"
    return [each for each in outline.calls if each.source is job.site.source and ast.unparse(each.node.func) == spelled]  # type: ignore[attr-defined]


def _trains(job: Job, outline: Outline) -> bool:
    if job.framework != "ignite":
        return bool(_calls_on(job, "fit" if job.framework == "lightning" else "train", outline))
    spelled = ast.unparse(job.site.statement).lower()
    is_named_so = "train" in spelled.replace("train_eval", "") and "eval" not in (job.variable or "")
    has_epochs = any("max_epochs" in ast.unparse(each.node) for each in _calls_on(job, "run", outline))
    return job.variable is not None and (is_named_so or has_epochs)


def _full_names(source: Source) -> dict[str, str]:
    """Of what it has imported, and of its subclasses of that."""
    names: dict[str, str] = {}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Import):
            names |= {each.asname: each.name for each in node.names if each.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.ClassDef) and node.bases:
            first, dot, rest = ast.unparse(node.bases[0]).partition(".")
            names[node.name] = names.get(first, first) + dot + rest
    return names
