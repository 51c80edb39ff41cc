"""Finding the trainer of a Lightning, Transformers or Ignite job. Pure."""

import ast
import re
from dataclasses import dataclass
from typing import Literal

from busrun.adopting.outline import Outline, Site, last_name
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
            is_assigned = isinstance(site.statement, ast.Assign) and site.statement.value is site.node
            jobs.append(Job(framework, site, ast.unparse(site.statement.targets[0]) if is_assigned else None))  # type: ignore[attr-defined]
    # An Engine may as well evaluate, and a Trainer only test.
    training = [each for each in jobs if _trains(each, outline)]
    return training or [each for each in jobs if each.framework != "ignite"]


def calls_on(job: Job, method: str, outline: Outline) -> list[Site]:
    spelled = f"{job.variable}.{method}"
    return [each for each in outline.calls if each.source is job.site.source and ast.unparse(each.node.func) == spelled]  # type: ignore[attr-defined]


def state_of(job: Job, outline: Outline) -> dict[str, str]:
    """For Ignite, which is told what to save: by key, the expressions that have a value as its engine is made."""
    call = job.site.node
    assert isinstance(call, ast.Call)
    keywords = {
        each.arg: ast.unparse(each.value) for each in call.keywords if isinstance(each.value, ast.Name | ast.Attribute)
    }
    given = [ast.unparse(each) if isinstance(each, ast.Name | ast.Attribute) else None for each in call.args]
    given = given[3:] if last_name(call).endswith("Trainer") else given if last_name(call) != "Engine" else []
    model, optimizer = [*given, None, None][:2]
    state = {
        "model": keywords.get("model") or keywords.get("network") or model,
        "optimizer": keywords.get("optimizer") or optimizer,
    }
    made = {
        target.id: last_name(each.node)
        for each in outline.calls
        if each.source is job.site.source
        and each.function in (None, job.site.function)
        and each.node.lineno < call.lineno
        if isinstance(each.statement, ast.Assign) and each.statement.value is each.node
        for target in each.statement.targets
        if isinstance(target, ast.Name)
    }
    parameters = [each.arg for each in job.site.function.args.args] if job.site.function else []
    for name in (*parameters, *made):
        key = next((key for key, pattern in _STATE.items() if re.fullmatch(pattern, name)), None)
        if key and name not in state.values():
            state[name if state.get(key) else key] = name
    return {key: each for key, each in state.items() if each}


_STATE = {
    "model": r"model|net|network|net[A-Z]|generator|discriminator",
    "optimizer": r"(\w+_)?opt(im|imizer)?([A-Z]|_\w+)?",
    "scheduler": r"(\w+_)?scheduler",
    "scaler": "scaler",
}


def _trains(job: Job, outline: Outline) -> bool:
    if job.framework != "ignite":
        return bool(calls_on(job, "fit" if job.framework == "lightning" else "train", outline))
    spelled = ast.unparse(job.site.statement).lower()
    is_named_so = "train" in spelled.replace("train_eval", "") and "eval" not in (job.variable or "")
    has_epochs = any("max_epochs" in ast.unparse(each.node) for each in calls_on(job, "run", outline))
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
