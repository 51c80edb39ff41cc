"""A bus's directory: where its files are, whether its coordinator is up, and which bus the user means."""

import os
from dataclasses import dataclass
from pathlib import Path

from busrun.files import user_path
from busrun.notices import say
from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError

RUNS = Path("runs")
CONNECTION_FILE = "bus.json"


@dataclass(frozen=True)
class BusDirectory:
    path: Path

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
    def weights(self) -> Path:
        return self.path / "weights"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log(self, worker: str) -> Path:
        return self.logs / f"{worker}.log"

    def checkpoints(self, worker: str) -> Path:
        return self.path / "checkpoints" / worker

    def has_coordinator(self) -> bool:
        # Imported here: it loads asyncio, which a command that was given its bus never needs.
        from filelock import FileLock, Timeout

        if not os.access(self.lock, os.F_OK):
            return False
        try:
            with FileLock(self.lock, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False


@dataclass(frozen=True)
class BusLocation:
    """What the user named: a bus directory, or a connection file that may lie outside one."""

    connection_file: Path
    directory: BusDirectory | None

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
    if given.is_dir() or not (given.exists() or given.suffix == ".json"):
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
