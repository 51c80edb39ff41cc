"""The TOML config of `busrun run`. docs/configs.md describes its keys."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from busrun.launch.copies import expand_counts
from busrun.protocol.errors import UsageError
from busrun.protocol.inputs import Before, UnknownKey, keys_of, parse_input
from busrun.protocol.model import JsonTable, Model
from busrun.protocol.names import listing, matches, unknown
from busrun.protocol.rounds import Patterns, Plan
from busrun.protocol.settings import CheckedName, EarlyStopping, Positive, Settings, parse_assignment

Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]

_NO_WORKERS = "it needs at least one table such as [workers.trainer]."


def _check_job(job: object) -> str:
    if not isinstance(job, str) or not re.fullmatch(r"\w+(\.\w+)*:\w+", job):
        raise ValueError(f'{job!r} is not of the form "package.module:function" or "package.module:Class"')
    return job


class WorkerConfig(Settings):
    job: Annotated[str, Before(_check_job)] | None = None
    settings: JsonTable = {}
    script: str | None = None
    args: list[Text] = []
    params: JsonTable = {}
    gpus: list[Annotated[int, Meta(ge=0)]] | None = None
    ranks: Annotated[int, Meta(ge=1, le=1024)] | None = None
    restarts: Annotated[int, Meta(ge=0)] = 0
    threads: Positive | None = None
    env: dict[Annotated[str, Meta(pattern=r"^\w+\Z")], Text] = {}
    _given: frozenset[str] = frozenset()

    def overrides(self) -> dict[str, Any]:
        """The settings that the config has, even with their defaults. They take the place of the script's."""
        return {key: value for key, value in self.as_dict().items() if key in self._given and key in keys_of(Settings)}

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        if (self.job is None) == (self.script is None):
            raise ValueError('give either job = "package.module:function" or script = "train.py"')
        if self.job and self.args:
            raise ValueError("args are for a script; a job takes settings")
        if self.script and self.settings:
            raise ValueError("settings are for a job; a script takes args")


class FederationConfig(Plan):
    sites: Patterns | None = None
    restarts: Annotated[int, Meta(ge=0)] = 0


class Config(Model, forbid_unknown_fields=True):
    settings: JsonTable = {}
    workers: dict[CheckedName, WorkerConfig] = {}
    federation: FederationConfig | None = None

    def names(self) -> list[str]:
        """Of all that it starts."""
        return [*self.workers, *([self.federation.name] if self.federation else ())]

    def sites(self) -> list[str]:
        """The workers that its federation takes."""
        patterns = (self.federation.sites or ["*"]) if self.federation else []
        return [name for name, each in self.workers.items() if each.follows is None and matches(name, patterns)]


def load_config(path: Path, assignments: Sequence[str] = ()) -> Config:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8, which TOML requires.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    for assignment in assignments:
        _assign(path, tables, *parse_assignment(assignment))
    entries: dict[str, str] = {}
    try:
        if isinstance(tables.get("workers"), dict):
            tables["workers"], entries = expand_counts(tables["workers"])
        elif "workers" in tables:
            raise ValueError(_NO_WORKERS)
        config = parse_input(Config, tables)
        workers = {
            name: each.replace(_given=frozenset(tables["workers"][name])) for name, each in config.workers.items()
        }
        config = config.replace(workers=workers)
        _check_references(config, path.parent)
    except ValueError as error:
        problem = _explain(error) if isinstance(error, UnknownKey) else str(error)
        # A copy has no table of its own to mend.
        problem = re.sub(r"(?<=workers\.)[^.\]: ]+", lambda name: entries.get(name[0], name[0]), problem)
        raise UsageError(f"{path}: {problem}") from None
    return config


def _check_references(config: Config, home: Path) -> None:
    if not config.names():
        raise ValueError(_NO_WORKERS)
    for name, worker in config.workers.items():
        others = set(config.names()) - {name}
        if worker.follows is not None and worker.follows not in others:
            raise ValueError(f"workers.{name}.follows: {unknown('worker', worker.follows, others)}")
        _check_judge(config, name, worker.early_stopping, f"workers.{name}")
        if worker.script is not None and not (home / worker.script).is_file():
            raise ValueError(f"workers.{name}.script: there is no file {home / worker.script}.")
    if federation := config.federation:
        if federation.name in config.workers:
            raise ValueError(f"federation.name: {federation.name!r} is a worker's name too. Choose another.")
        _check_judge(config, federation.name, federation.early_stopping, "federation")
        if not config.sites() and not (federation.sites and federation.min_sites):
            raise ValueError(
                f"federation.sites: none of the config's trainers is a site; its workers are: "
                f"{listing(config.workers) or 'none'}. For sites that start elsewhere, give sites and min_sites."
            )


def _check_judge(config: Config, name: str, rule: EarlyStopping | None, table: str) -> None:
    # An evaluator's script may say by itself whom it follows.
    candidates = [other for other, each in config.workers.items() if other != name and each.follows in (name, None)]
    if rule and rule.evaluator and rule.evaluator not in candidates:
        raise ValueError(f"{table}.early_stopping.evaluator: {unknown('evaluator', rule.evaluator, candidates)}")


def _assign(path: Path, tables: dict[str, Any], key: str, value: object) -> None:
    *parents, last = key.split(".")
    workers = tables.get("workers")
    if len(parents) > 1 and parents[0] == "workers" and isinstance(workers, dict) and parents[1] not in workers:
        raise UsageError(f"{path}: --set {key}: {unknown('worker', parents[1], workers)}")
    if (parents or [last])[0] not in keys_of(Config):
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


def _explain(error: UnknownKey) -> str:
    if re.fullmatch(r"(workers\..+|federation)\.(early_stopping|recover)", error.table):
        return str(error)
    keys = [*error.keys, "count"] if error.table.startswith("workers.") else error.keys
    return f"{f'[{error.table}]: ' if error.table else ''}{unknown('key', error.key, keys)}"
