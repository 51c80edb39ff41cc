"""`attach`'s keywords, checked and merged with the environment and a launcher's settings."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from msgspec import Struct, field

from busrun.files import mirror_url, user_path
from busrun.protocol.errors import UsageError
from busrun.protocol.inputs import parse_input
from busrun.protocol.lifecycle import Role
from busrun.protocol.model import Invalid
from busrun.protocol.names import check_name, unknown
from busrun.protocol.settings import LAUNCH_VARIABLE, LaunchNote, Resume, Settings
from busrun.run_folders.record import read_record
from busrun.transport.credentials import find_connection
from busrun.transport.directory import RUNS, BusLocation, locate
from busrun.worker.features.changes.calls import Functions
from busrun.worker.features.verify_places import stand_in

if TYPE_CHECKING:
    from busrun.worker.own_bus import OwnBus


class Options(Struct, frozen=True):
    name: str
    role: Role
    bus: BusLocation | None
    resume: Resume
    params: dict[str, Any]
    settings: Settings
    launch: LaunchNote
    functions: Functions = field(default_factory=dict)
    is_guest: bool = False
    """It runs inside another worker's script, and takes neither its bus, its ranks nor its launcher's settings."""
    is_bare: bool = False
    wants_own_bus: bool = False
    own_bus: "OwnBus | None" = None
    run_to_resume: Path | None = None
    """The folder of one of the script's own runs that is to be continued as it is."""
    earlier_stages: tuple[str | None, ...] = ()
    """The checkpoint directories of the script's stages before this one."""

    @property
    def is_hosting(self) -> bool:
        """Nobody has asked for its bus, so nobody may be there to let it go on from a hold."""
        return bool(self.own_bus and self.own_bus.is_hosted)

    def checkpoint_directory(self) -> Path | None:
        if self.settings.checkpoint_dir is not None:
            return Path(self.settings.checkpoint_dir)
        if self.bus is None:
            return None
        if self.bus.directory:
            return self.bus.directory.checkpoints(self.name)
        # The server's key is the one thing in a connection file that names its bus for good.
        server_key = find_connection(self.bus).server_key
        return (
            RUNS / f"bus-{hashlib.sha256(server_key.encode()).hexdigest()[:12]}" / "checkpoints" / self.name
        ).absolute()

    def prepare_checkpoint_directory(self) -> Path:
        """For a worker that has one. Its bus directory must not come to be as a parent that anyone can read."""
        path, bus = self.checkpoint_directory(), self.bus and self.bus.directory
        assert path
        if bus and path.is_relative_to(bus.path):
            # Making the directory itself then fails too, and says why.
            with contextlib.suppress(OSError):
                bus.make()
        return path


def read_launch_note() -> LaunchNote:
    return LaunchNote.from_json(os.environ.get(LAUNCH_VARIABLE, "{}"))


def resolve_options(
    role: Role,
    name: str | None = None,
    bus: str | os.PathLike[str] | Literal[False] | None = None,
    resume: Resume | None = None,
    params: Mapping[str, Any] | None = None,
    functions: Functions | None = None,
    is_guest: bool = False,
    **settings: Any,
) -> Options:
    launch = read_launch_note() if not is_guest else LaunchNote()
    if role not in get_args(Role):
        raise UsageError(f"role= is 'trainer' or 'evaluator', not {role!r}.")
    if fork := launch.fork if role == "trainer" else None:
        name, bus, resume = fork.name, fork.bus, "auto"
        own = {"checkpoint_dir": fork.checkpoint_dir, "mirror": None, "start_interrupted": False}
        launch = launch.replace(settings=launch.settings | own)
    mode: Any = os.environ.get("BUSRUN_RESUME") or "auto" if resume is None else resume
    run_to_resume = Path(mode) if resume is None and mode not in get_args(Resume) and read_record(Path(mode)) else None
    if (mode := "always" if run_to_resume else mode) not in get_args(Resume):
        raise UsageError(
            f"resume= (or $BUSRUN_RESUME) is 'auto', 'always' or 'never', not {mode!r}. "
            "The variable also takes the folder of a run, such as runs/train."
        )
    if bus and isinstance(bus, bool):
        raise UsageError("bus= takes a path, or False for none. With neither, a script hosts its own.")
    if settings.get("order", "seeded") is None:
        del settings["order"]
    if params is not None and not (isinstance(params, Mapping) and all(isinstance(key, str) for key in params)):
        raise UsageError(f"params= takes a dict with string keys, not {params!r}.")
    if functions is not None and not (
        isinstance(functions, Mapping)
        and all(isinstance(key, str) and callable(each) for key, each in functions.items())
    ):
        raise UsageError(f"functions= takes a dict of names and functions, not {functions!r}.")
    if strangers := launch.params.keys() - (params or {}).keys():
        raise UsageError(f"{launch.origin}: {unknown('param', min(strangers), params or ())}")
    paths = {key: settings.get(key) for key in ("checkpoint_dir", "mirror")}
    settings |= {key: os.fspath(each) for key, each in paths.items() if isinstance(each, os.PathLike)}
    if settings.get("mirror") is None and not is_guest:
        settings["mirror"] = os.environ.get("BUSRUN_MIRROR")
    if isinstance(settings.get("signals"), str | int):
        settings = settings | {"signals": [settings["signals"]]}
    if isinstance(ignore := settings.get("ignore"), str):
        settings = settings | {"ignore": [ignore]}
    try:
        checked = parse_input(Settings, settings | launch.settings)
    except Invalid as error:
        raise UsageError(f"attach: {error}") from None
    if checked.checkpoint_dir is not None:
        # Now, since the script may change its working directory.
        checked = checked.replace(checkpoint_dir=str(user_path(checked.checkpoint_dir).absolute()))
    if role == "trainer" and (checked.follows or checked.every or checked.score == "all"):
        raise UsageError("follows=, every= and score= are for evaluators: add role='evaluator'.")
    if role == "evaluator" and checked.early_stopping:
        raise UsageError("early_stopping= is for the trainer. Give it there, with this worker's name as its evaluator.")
    if role == "evaluator" and checked.recover:
        raise UsageError("recover= is for the trainer. Give it there.")
    if checked.every and not checked.follows:
        raise UsageError("every= counts a trainer's steps, so it needs follows= with that trainer's name.")
    is_disabled = os.environ.get("BUSRUN_DISABLE", "").lower() not in ("", "0", "false", "no") and not launch.probe
    is_off = is_disabled or bus is False
    place = None if is_off else bus or (None if is_guest else os.environ.get("BUSRUN_BUS"))
    if launch.probe:
        # Whatever the script says, `busrun verify` must stay off its real bus.
        place, mode = None, "auto"
    is_bare = launch.probe.is_bare if launch.probe else is_disabled or (is_off and checked.checkpoint_dir is None)
    if is_bare:
        checked = checked.replace(checkpoint_dir=None, signals=[])
    if paths["mirror"] and is_bare and not (is_disabled or launch.probe):
        raise UsageError("mirror= copies a checkpoint directory, and with bus=False there is none. Set checkpoint_dir.")
    checked = checked.replace(mirror=None if is_bare or launch.probe else mirror_url(checked.mirror))
    location = locate(place) if place else None
    name = check_name(
        os.environ.get("BUSRUN_NAME") or (location and location.invited_worker()) or role if name is None else name
    )
    if launch.probe and not is_bare:
        checked = checked.replace(checkpoint_dir=stand_in(launch.probe, name, checked.checkpoint_dir))
    if checked.follows == name:
        raise UsageError(f"{name!r} cannot follow itself: follows= takes the trainer's name.")
    all_params = {**(params or {}), **launch.params}
    wants_own_bus = role == "trainer" and not (location or is_off or is_guest or launch.probe)
    return Options(
        *(name, role, location, mode, all_params, checked, launch, dict(functions or {}), is_guest),
        is_bare=is_bare,
        wants_own_bus=wants_own_bus,
        run_to_resume=run_to_resume,
    )
