"""From a config or a script to the command line and environment of each worker."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from busrun.files import mirror_url, user_path
from busrun.protocol.errors import UsageError
from busrun.protocol.inputs import keys_of
from busrun.protocol.lifecycle import Role
from busrun.protocol.model import JsonTable, JsonValue, Model, clip
from busrun.protocol.names import check_name, is_secret
from busrun.protocol.rounds import Plan
from busrun.protocol.settings import LAUNCH_VARIABLE, LaunchNote, Resume
from busrun.protocol.snapshot import Follower

if TYPE_CHECKING:
    from busrun.launch.config import Config, FederationConfig


class JobCall(Model):
    """What the job runner is told on its command line."""

    config: str
    worker: str
    job: str
    shared: JsonTable
    own: JsonTable


class FederationCall(Model):
    """What the process of a config's federation is told on its command line."""

    config: str
    target: list[str]
    plan: Plan


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    role: Role
    command: list[str]
    note: LaunchNote = field(default_factory=LaunchNote)
    variables: dict[str, str] = field(default_factory=dict)
    signals: Sequence[str] = ()
    script: Path | None = None
    """Set for a script with no config, which chooses its own name: `name` is then only the likeliest."""
    ranks: int | None = None
    restarts: int = 0
    directory: str | None = None

    @property
    def command_line(self) -> list[str]:
        through_torchrun = [sys.executable, "-m", "busrun.launch.torchrun", str(self.ranks)] if self.ranks else []
        return [*through_torchrun, *self.command]

    @property
    def follows(self) -> str | None:
        follows = self.note.settings.get("follows")
        return follows if isinstance(follows, str) else None

    @property
    def log_name(self) -> str:
        return self.script.stem if self.script else self.name

    def environment(
        self, inherited: Mapping[str, str], bus: str, resume: Resume | None, token: str | None
    ) -> dict[str, str]:
        return {
            **inherited,
            # Its output goes to a file, and is wanted as it comes.
            "PYTHONUNBUFFERED": "1",
            **self.variables,
            **({"BUSRUN_RESUME": resume} if resume else {}),
            "BUSRUN_BUS": bus,
            LAUNCH_VARIABLE: self.note.replace(
                token=token, directory=clip(self.directory or str(Path.cwd()), 4096)
            ).to_json(),
        }


def _as_bytes(text: str) -> str:
    """A config's text, which another process gets in UTF-8 whatever the locale."""
    return os.fsdecode(text.encode())


def plan_script(script: Path, arguments: Sequence[str], inherited: Mapping[str, str]) -> WorkerPlan:
    if not script.is_file():
        raise UsageError(f"there is no script {script}.")
    command = [sys.executable, str(script.absolute()), *arguments]
    return WorkerPlan(check_name(inherited.get("BUSRUN_NAME") or "trainer"), "trainer", command, script=script)


def plan_worker(path: Path, config: "Config", name: str, inherited: Mapping[str, str]) -> WorkerPlan:
    if config.federation and name == config.federation.name:
        return _plan_federation(path, config, config.federation)
    worker, home = config.workers[name], path.absolute().parent
    federation = config.federation if name in config.sites() else None
    essence: dict[str, JsonValue] = {f"env.{key}": value for key, value in worker.env.items() if not is_secret(key)}
    if worker.job:
        call = JobCall(config=str(path), worker=name, job=worker.job, shared=config.settings, own=worker.settings)
        command = [sys.executable, "-m", "busrun.launch.job", call.to_json()]
        essence |= {"job": worker.job, **config.settings, **worker.settings}
    else:
        command = [sys.executable, str(home / (worker.script or "")), *map(_as_bytes, worker.args)]
        essence["script"] = worker.script

    settings = worker.overrides()
    if worker.checkpoint_dir is not None:
        settings["checkpoint_dir"] = str(home / user_path(worker.checkpoint_dir))
    if worker.mirror:
        settings["mirror"] = mirror_url(worker.mirror, home)
    variables = {**{key: _as_bytes(value) for key, value in worker.env.items()}, "BUSRUN_NAME": name}
    if worker.threads:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(worker.threads))
    if worker.gpus and len(worker.gpus) < (worker.ranks or 1):
        raise UsageError(
            f"{path}: workers.{name}: {worker.ranks} ranks need a GPU each, and gpus has {len(worker.gpus)}."
        )
    if worker.gpus is not None:
        variables["CUDA_VISIBLE_DEVICES"] = _visible_devices(f"{path}: workers.{name}.gpus", worker.gpus, inherited)
    note = LaunchNote(
        settings=settings,
        params=worker.params,
        origin=f"{path}: [workers.{name}.params]",
        config=essence,
        followers=_followers_of(name, config),
        federation=federation.name if federation else None,
        private=(federation.private or []) if federation else [],
        gpus=len(worker.gpus or ()),
    )
    return WorkerPlan(
        name,
        "evaluator" if worker.follows else "trainer",
        command,
        note,
        variables,
        worker.signals,
        ranks=worker.ranks,
        restarts=worker.restarts,
    )


def _plan_federation(path: Path, config: "Config", federation: "FederationConfig") -> WorkerPlan:
    options = federation.as_dict()
    if federation.out:
        options["out"] = str(path.absolute().parent / user_path(federation.out))
    call = FederationCall(
        config=str(path),
        target=[*config.sites(), *(federation.sites or ())],
        plan=Plan.parse({key: options[key] for key in keys_of(Plan)}),
    )
    return WorkerPlan(
        federation.name,
        "trainer",
        [sys.executable, "-m", "busrun.launch.federating", call.to_json()],
        LaunchNote(followers=_followers_of(federation.name, config)),
        restarts=federation.restarts,
    )


def _followers_of(name: str, config: "Config") -> list[Follower]:
    return [
        Follower(name=other, every=each.every, modules=None, scores_all=each.score == "all")
        for other, each in config.workers.items()
        if each.follows == name
    ]


def _visible_devices(place: str, gpus: Sequence[int], inherited: Mapping[str, str]) -> str:
    """Indices count among the GPUs that this process was given, so a config never reaches past Slurm's allocation."""
    given = inherited.get("CUDA_VISIBLE_DEVICES")
    if given is None:
        return ",".join(map(str, gpus))
    allowed = [each.strip() for each in given.split(",") if each.strip()]
    if gpus and max(gpus) >= len(allowed):
        raise UsageError(
            f"{place}: there is no GPU {max(gpus)}, since CUDA_VISIBLE_DEVICES={given!r} leaves {len(allowed)}. "
            "They are counted from 0."
        )
    return ",".join(allowed[index] for index in gpus)
