"""The TOML config of `busrun run`. docs/configs.md describes its keys."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, StrictInt, ValidationError, model_validator

from busrun.protocol.errors import UsageError
from busrun.protocol.model import Model
from busrun.protocol.names import unknown
from busrun.protocol.settings import CheckedName, Positive, Settings, explain_settings, parse_assignment

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


def _check_job(job: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", job):
        raise ValueError(f'{job!r} is not of the form "package.module:function" or "package.module:Class"')
    return job


class WorkerConfig(Settings):
    job: Annotated[str, AfterValidator(_check_job)] | None = None
    settings: dict[str, JsonValue] = {}
    script: str | None = None
    args: list[Text] = []
    params: dict[str, JsonValue] = {}
    gpus: list[Annotated[StrictInt, Field(ge=0)]] | None = None
    ranks: Annotated[StrictInt, Field(ge=1, le=1024)] | None = None
    restarts: Annotated[StrictInt, Field(ge=0)] = 0
    threads: Positive | None = None
    env: dict[Annotated[str, Field(pattern=r"^\w+$")], Text] = {}

    @model_validator(mode="after")
    def _runs_one_thing(self) -> Self:
        if (self.job is None) == (self.script is None):
            raise ValueError('give either job = "package.module:function" or script = "train.py"')
        if self.job and self.args:
            raise ValueError("args are for a script; a job takes settings")
        if self.script and self.settings:
            raise ValueError("settings are for a job; a script takes args")
        return self


class Config(Model):
    model_config = ConfigDict(extra="forbid")

    settings: dict[str, JsonValue] = {}
    workers: Annotated[dict[CheckedName, WorkerConfig], Field(min_length=1)]


def load_config(path: Path, assignments: Sequence[str] = ()) -> Config:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8, which TOML requires.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    for assignment in assignments:
        _assign(path, tables, *parse_assignment(assignment))
    try:
        config = Config.model_validate(tables)
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    for name, worker in config.workers.items():
        others = config.workers.keys() - {name}
        if worker.follows is not None and worker.follows not in others:
            raise UsageError(f"{path}: workers.{name}.follows: {unknown('worker', worker.follows, others)}")
        judge = worker.early_stopping and worker.early_stopping.evaluator
        # An evaluator's script may say by itself whom it follows.
        candidates = [other for other in others if config.workers[other].follows in (name, None)]
        if judge and judge not in candidates:
            place = f"workers.{name}.early_stopping.evaluator"
            raise UsageError(f"{path}: {place}: {unknown('evaluator', judge, candidates)}")
        if worker.script is not None and not (path.parent / worker.script).is_file():
            raise UsageError(f"{path}: workers.{name}.script: there is no file {path.parent / worker.script}.")
    return config


def _assign(path: Path, tables: dict[str, Any], key: str, value: object) -> None:
    *parents, last = key.split(".")
    workers = tables.get("workers")
    if len(parents) > 1 and parents[0] == "workers" and isinstance(workers, dict) and parents[1] not in workers:
        raise UsageError(f"{path}: --set {key}: {unknown('worker', parents[1], workers)}")
    if (parents or [last])[0] not in Config.model_fields:
        full = [each for each in _dotted_keys(tables) if each.endswith(f".{key}")]
        raise UsageError(f"{path}: --set: {unknown('key', key, full or _dotted_keys(tables))}")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise UsageError(f"{path}: --set {key}: {parent} is a value, not a table.")
    tables[last] = value


def _dotted_keys(tables: dict[str, Any]) -> list[str]:
    keys = []
    for key, value in tables.items():
        keys += [f"{key}.{inner}" for inner in _dotted_keys(value)] if isinstance(value, dict) else [key]
    return keys


def _explain(error: ValidationError) -> str:
    # A misspelt key also makes the right one missing, and the misspelling is the cause.
    for problem in error.errors():
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) <= 3:
            *table, key = map(str, problem["loc"])
            valid = (WorkerConfig if table else Config).model_fields
            return f"{'[' + '.'.join(table) + ']: ' if table else ''}{unknown('key', key, valid)}"
    if error.errors()[0]["loc"] == ("workers",):
        return "it needs at least one table such as [workers.trainer]."
    return explain_settings(error)
