"""`attach`'s keywords, checked and merged with the environment and a launcher's settings."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from busrun.files import user_path
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Role
from busrun.protocol.model import first_problem
from busrun.protocol.names import check_name, unknown
from busrun.protocol.settings import LAUNCH_VARIABLE, LaunchNote, Resume, Settings
from busrun.transport.credentials import ConnectionFile
from busrun.transport.directory import RUNS, BusLocation, locate


@dataclass(frozen=True)
class Options:
    name: str
    role: Role
    bus: BusLocation | None
    resume: Resume
    params: dict[str, Any]
    settings: Settings
    launch: LaunchNote

    def checkpoint_directory(self) -> Path | None:
        if self.settings.checkpoint_dir is not None:
            return user_path(self.settings.checkpoint_dir).absolute()
        if self.bus is None:
            return None
        if self.bus.directory:
            return self.bus.directory.checkpoints(self.name)
        # The server's key is the one thing in a connection file that names its bus for good.
        server_key = ConnectionFile.read(self.bus.connection_file).server_key
        return (
            RUNS / f"bus-{hashlib.sha256(server_key.encode()).hexdigest()[:12]}" / "checkpoints" / self.name
        ).absolute()


def resolve_options(
    name: str | None,
    role: Role,
    bus: str | os.PathLike[str] | None,
    resume: Resume | None,
    params: Mapping[str, Any] | None,
    settings: dict[str, Any],
) -> Options:
    launch = LaunchNote.model_validate_json(os.environ.get(LAUNCH_VARIABLE, "{}"))
    if role not in get_args(Role):
        raise UsageError(f"role= is 'trainer' or 'evaluator', not {role!r}.")
    mode: Any = os.environ.get("BUSRUN_RESUME") or "auto" if resume is None else resume
    if mode not in get_args(Resume):
        raise UsageError(f"resume= (or $BUSRUN_RESUME) is 'auto', 'always' or 'never', not {mode!r}.")
    if params is not None and not (isinstance(params, Mapping) and all(isinstance(key, str) for key in params)):
        raise UsageError(f"params= takes a dict with string keys, not {params!r}.")
    if strangers := launch.params.keys() - (params or {}).keys():
        raise UsageError(f"{launch.origin}: {unknown('param', min(strangers), params or ())}")
    try:
        checked = Settings.model_validate(settings | launch.settings)
    except ValidationError as error:
        raise UsageError(f"attach: {first_problem(error)}") from None
    if role == "trainer" and (checked.follows or checked.every):
        raise UsageError("follows= and every= are for evaluators: add role='evaluator'.")
    if checked.every and not checked.follows:
        raise UsageError("every= counts a trainer's steps, so it needs follows= with that trainer's name.")
    name = check_name(os.environ.get("BUSRUN_NAME") or role if name is None else name)
    if checked.follows == name:
        raise UsageError(f"{name!r} cannot follow itself: follows= takes the trainer's name.")
    place = bus or os.environ.get("BUSRUN_BUS")
    if launch.probe:
        # Whatever the script says, `busrun verify` must stay off its real bus.
        place, mode = None, "auto"
    return Options(
        name, role, locate(place) if place else None, mode, {**(params or {}), **launch.params}, checked, launch
    )
