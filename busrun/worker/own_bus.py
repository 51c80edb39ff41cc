"""The bus of a script that is given none: a folder under runs/, and a coordinator for as long as the run lasts."""

import atexit
import contextlib
import socket

from filelock import Timeout
from msgspec import Struct, structs

from busrun.distributed.roll_call import decided_by_rank_0, has_several_hosts
from busrun.found.state import FoundState
from busrun.notices import printable, say
from busrun.run_folders.coordinator import OwnCoordinator
from busrun.run_folders.folder import RunFolder, take_folder
from busrun.run_folders.record import RECORD, RunRecord, number_of
from busrun.state.registry import Registry
from busrun.transport.directory import RUNS, locate
from busrun.worker.identity import Described, describe_run
from busrun.worker.options import Options
from busrun.worker.origin import describe_start, forget_runs, script_name
from busrun.worker.script_end import after_each_cell

_lingering: list[OwnCoordinator] = []
"""At most one, for a Trainer's next `run()`. Starting another would take longer than many a run."""


class OwnBus(Struct):
    """Only rank 0 has a folder and a coordinator, and a script under `busrun run` only the folder."""

    folder: RunFolder | None = None
    coordinator: OwnCoordinator | None = None
    is_hosted: bool = True
    lingers: bool = False
    is_shared: bool = False
    """By a script's stages. It stays open when one of them ends."""
    is_finished: bool = False

    def is_coming_up(self) -> bool:
        return self.is_hosted and (self.coordinator is None or self.coordinator.is_alive())

    def note_start(self) -> None:
        """Once the run is certain to go on."""
        if self.folder:
            with contextlib.suppress(OSError):
                self.folder.note_start()

    def close(self, is_finished: bool) -> None:
        self.is_finished = is_finished
        if self.is_shared:
            return
        if self.coordinator and self.lingers:
            stop_lingering()
            _lingering.append(self.coordinator)
        elif self.coordinator:
            self.coordinator.stop(work_is_over=is_finished)
        if self.folder:
            self.folder.close(is_finished)

    def give_up(self) -> None:
        if self.is_shared:
            return
        if self.coordinator:
            self.coordinator.stop(work_is_over=False)
        if self.folder:
            self.folder.give_up()


def with_own_bus(
    options: Options,
    registry: Registry,
    found: FoundState | None,
    before: Options | None = None,
    description: dict[str, Described] | None = None,
) -> Options:
    """All ranks call it. A run that goes on from one `before` it in this process stays in that one's folder."""
    if options.own_bus or not (options.wants_own_bus or _is_in_own_folder(options)):
        return options
    after_each_cell(_end_cell)
    own = OwnBus(is_hosted=options.bus is None)
    earlier = before.own_bus.folder if before and before.own_bus else None

    def describe() -> RunRecord:
        if earlier:
            return earlier.record
        described = description or describe_run(options, registry)
        return describe_start(options, described, registry, found.search.look() if found else None)

    def host() -> str | None:
        try:
            own.folder = _again(earlier) or take_folder(describe(), options.resume, options.run_to_resume)
            own.coordinator = _coordinator_for(own.folder, is_open)
        except OSError as error:
            own.give_up()
            loss = "recorded" if options.settings.checkpoint_dir else "saved, recorded"
            cause = error.strerror if isinstance(error, PermissionError) or not RUNS.is_file() else "it is a file"
            say(
                printable(
                    f"cannot write in {RUNS.absolute()} ({cause}). This run trains, but is not {loss} or steered."
                )
            )
            return None
        return str(own.folder.directory.path)

    if options.bus and options.bus.directory:
        # So that `python` goes on with what `busrun run` has begun.
        def note() -> None:
            with contextlib.suppress(Timeout, OSError):
                own.folder = RunFolder(options.bus.directory.path, describe())  # type: ignore[union-attr]

        decided_by_rank_0(note)
        return structs.replace(options, own_bus=own)
    is_open = has_several_hosts(socket.gethostname())
    if (path := decided_by_rank_0(host)) is None:
        return structs.replace(options, wants_own_bus=False)
    return structs.replace(options, bus=locate(path), own_bus=own)


def _end_cell() -> None:
    forget_runs()
    stop_lingering()


def _is_in_own_folder(options: Options) -> bool:
    directory, launch = options.bus and options.bus.directory, options.launch
    if not directory or options.role != "trainer" or launch.config or launch.fork or not launch.token:
        return False
    return directory.path.parent == RUNS.absolute() and number_of(directory.path, script_name()) is not None


def _again(earlier: RunFolder | None) -> RunFolder | None:
    with contextlib.suppress(Timeout):
        if earlier and (earlier.directory.path / RECORD).exists():
            return RunFolder(earlier.directory.path, earlier.record)
    return None


def _coordinator_for(folder: RunFolder, is_open: bool) -> OwnCoordinator:
    """One that `is_open` listens on all interfaces. Only those who can read its folder have its keys."""
    if _lingering and _lingering[0].directory.path == folder.directory.path and _lingering[0].is_alive():
        return _lingering.pop()
    stop_lingering()
    return OwnCoordinator(folder.directory, "0.0.0.0:0" if is_open else "127.0.0.1:0")


@atexit.register
def stop_lingering() -> None:
    while _lingering:
        _lingering.pop().stop(work_is_over=True)
