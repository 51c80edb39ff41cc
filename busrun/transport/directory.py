"""A bus's directory: where its files are, whether its coordinator is up, and which bus the user means."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from busrun.files import user_path
from busrun.folders import Folder
from busrun.notices import say
from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError

if TYPE_CHECKING:
    from busrun.transport.credentials import ConnectionFile

RUNS = Path("runs")
CONNECTION_FILE = "bus.json"
SPILL = "spill"
OWN_FILES = "own"
"""Among a fork's files."""


class BusDirectory:
    """The one that is at a path now, or is the first to appear there. Another that takes the path is another bus."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._folder: Folder | None = None
        self._follow()

    @property
    def path(self) -> Path:
        return self._follow()

    def give_up(self) -> None:
        """It is another bus's now. Each process of this one comes to the same new name by itself."""
        if folder := self._folder:
            name = f"{self._path.name.partition('.deleted-')[0]}.deleted-{folder.inode}"
            self._path, self._folder = self._path.with_name(name), None

    def _follow(self) -> Path:
        if folder := self._folder:
            if found := folder.find():
                self._path = found
            else:
                self.give_up()
        if self._folder is None:
            with contextlib.suppress(OSError):
                self._folder = Folder(self._path)
        return self._path

    @property
    def connection_file(self) -> Path:
        return self.path / CONNECTION_FILE

    @property
    def keys(self) -> Path:
        return self.path / "keys.json"

    @property
    def guests(self) -> Path:
        return self.path / "guests.json"

    @property
    def lock(self) -> Path:
        return self.path / "coordinator.lock"

    @property
    def journal(self) -> Path:
        return self.path / "journal.sqlite"

    @property
    def journal_length(self) -> Path:
        return self.path / "journal.length"

    @property
    def weights(self) -> Path:
        return self.path / "weights"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def spill(self) -> Path:
        return self.path / SPILL

    def log(self, worker: str) -> Path:
        return self.logs / f"{worker}.log"

    def starts(self, worker: str) -> Path:
        return self.path / "starts" / f"{worker}.jsonl"

    def checkpoints(self, worker: str) -> Path:
        return self.path / "checkpoints" / worker

    def fork_files(self, fork: str) -> Path:
        return self.path / "forks" / fork

    def make(self) -> Path:
        """Private, whichever of the bus's processes comes first."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.path

    def has_coordinator(self) -> bool:
        # Imported here: it loads asyncio, which a command that was given its bus never needs.
        from busrun.locks import is_held

        return is_held(self.lock)


class BusLocation(Struct):
    """What the user named: a bus directory, or a connection file that may lie outside one."""

    given_file: Path
    directory: BusDirectory | None
    last_connection: "ConnectionFile | None" = None

    @property
    def connection_file(self) -> Path:
        return self.directory.connection_file if self.directory else self.given_file

    def invited_worker(self) -> str | None:
        """The name to work under, if this is a worker's invitation."""
        if self.directory:
            return None
        from busrun.transport.credentials import ConnectionFile

        file = ConnectionFile.read(self.connection_file)
        return file.name if file and file.role == "worker" else None

    def __str__(self) -> str:
        return str(self.directory.path if self.directory else self.connection_file)


def locate(path: str | os.PathLike[str]) -> BusLocation:
    # Absolute, since a script may change its working directory while it is attached.
    given = user_path(path).absolute()
    try:
        return _locate(given)
    except OSError as error:
        raise BusrunError(
            f"cannot use the bus {given}: {error.strerror}. A bus is private to the user who started it."
        ) from None


def _locate(given: Path) -> BusLocation:
    # In this order, since a coordinator may make the directory between the two looks.
    if not (given.exists() or given.suffix == ".json") or given.is_dir():
        directory = BusDirectory(given)
        return BusLocation(directory.connection_file, directory)
    home = BusDirectory(given.parent)
    # A bus.json that does not exist yet is one that its coordinator is about to write.
    at_home = given == home.connection_file and (home.keys.exists() or not given.exists())
    return BusLocation(given, home if at_home else None)


def choose_bus(path: str | os.PathLike[str] | None) -> BusLocation:
    """The bus that was named, or else the one obvious bus under ./runs/."""
    if named := path or os.environ.get("BUSRUN_BUS"):
        return locate(named)
    buses = [BusDirectory(file.parent) for file in sorted(RUNS.glob(f"*/{CONNECTION_FILE}"))]
    live = [bus for bus in buses if bus.has_coordinator()]
    candidates = live or buses
    if not candidates:
        raise NoCoordinator(
            f"no coordinator: there is no bus under ./{RUNS}/. Start one with `busrun run` or `busrun coordinator`, "
            "or name one with --bus or $BUSRUN_BUS."
        )
    if len(candidates) > 1:
        choices = "".join(f"\n  --bus {bus.path}" for bus in candidates)
        raise UsageError(f"there are several {'live ' if live else ''}buses under ./{RUNS}/. Choose one:{choices}")
    say(f"using the bus {candidates[0].path}")
    return locate(candidates[0].path)
