"""A bus's CURVE keys, and the connection file that hands one of them to peers."""

import json
from pathlib import Path
from typing import Annotated, Self, TypeVar

import zmq
from msgspec import Meta

from busrun.files import write_atomically, write_even_if_full
from busrun.protocol import codec
from busrun.protocol.access import Access
from busrun.protocol.errors import BusrunError, NoCoordinator, WrongVersion
from busrun.protocol.model import Invalid, Model
from busrun.protocol.snapshot import Name
from busrun.transport.directory import BusDirectory, BusLocation

FORMAT = 1
OWNER = "owner"

Key = Annotated[str, Meta(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


class _Secret(Model):
    def __repr__(self) -> str:
        """With no keys, since it may come into a log."""
        return f"{type(self).__name__}(...)"


class _File(_Secret, kw_only=True):
    format: int = FORMAT

    def write(self, path: Path) -> None:
        write_atomically(path, self._content())

    def _content(self) -> bytes:
        fields = {name: value for name, value in self.as_dict().items() if value is not None}
        return json.dumps(fields, indent=2).encode() + b"\n"


_Stored = TypeVar("_Stored", bound=_File)


class KeyPair(_Secret):
    public: Key
    secret: Key

    @classmethod
    def generate(cls) -> Self:
        public, secret = zmq.curve_keypair()
        return cls(public=public.decode(), secret=secret.decode())


class Keys(_File, kw_only=True):
    """They outlive the coordinator, so that peers can reconnect to its successor."""

    server: KeyPair
    owner: KeyPair

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        if not path.exists():
            cls(server=KeyPair.generate(), owner=KeyPair.generate()).write(path)
        return _read(cls, path, "key file", "Delete it to have new keys made; copies of bus.json then stop working.")


class Guest(Model):
    name: Name
    role: Access
    public: Key
    follows: list[Name] = []
    """For a worker: the trainers whose weights it may score."""


class Guests(_File, kw_only=True):
    """Those who were invited. Their secret keys are in their connection files only."""

    guests: list[Guest] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        return _read(cls, path, "list of invitations", "Delete it to revoke them all.") if path.exists() else cls()


class ConnectionFile(_File, kw_only=True):
    protocol: int = codec.VERSION
    address: Annotated[str, Meta(pattern=r"^tcp://[^\s;]+:\d{1,5}\Z")]
    server_key: Key
    public_key: Key
    secret_key: Key
    name: Name = OWNER
    role: Access = "owner"
    bus: str | None = None
    """Names the bus also after its keys were replaced."""
    folder: int | None = None
    """The inode number of the directory that its coordinator wrote it for. A rename keeps that, and a copy does not."""

    @property
    def identity(self) -> str:
        return self.bus or self.server_key

    def announce(self, path: Path) -> None:
        """A full disk must not keep a coordinator from taking over."""
        write_even_if_full(path, self._content())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            connection = _read(cls, path, "connection file", "Use the bus directory, or the bus.json in it.")
        except FileNotFoundError:
            raise NoCoordinator(
                f"no coordinator: {path} does not exist. Check the path, or start one with `busrun run` or "
                "`busrun coordinator`."
            ) from None
        if connection.protocol != codec.VERSION:
            raise codec.version_mismatch("this busrun", f"the coordinator of {path}", connection.protocol)
        return connection


def find_connection(location: BusLocation) -> ConnectionFile:
    """The bus's present one. While that is gone, damaged or another bus's, the last one that was found serves."""
    last, directory = location.last_connection, location.directory
    try:
        found = ConnectionFile.read(location.connection_file)
    except BusrunError as error:
        if last is None or isinstance(error, WrongVersion):
            raise
        return last
    if directory and last and found.identity != last.identity:
        directory.give_up()
        return last
    if directory and _is_copy(directory, found):
        raise NoCoordinator(
            f"no coordinator for {location}: it is a copy, and its bus.json leads to the original. Start one for "
            "the copy with `busrun run` or `busrun coordinator`. To reach the original, name that, or a copy of "
            "bus.json alone."
        )
    location.last_connection = found
    return found


def _is_copy(directory: BusDirectory, connection: ConnectionFile) -> bool:
    try:
        if connection.folder in (None, directory.path.stat().st_ino):
            return False
        # Some mounts number their files anew. A copy made of hard links shares the original's lock.
        return not (directory.lock.stat().st_nlink == 1 and directory.has_coordinator())
    except OSError:
        return True


def _read(kind: type[_Stored], path: Path, what: str, way_out: str) -> _Stored:
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
            raise BusrunError(
                f"{path} has format version {fields['format']!r}, and this busrun reads version {FORMAT}. "
                "Upgrade busrun."
            )
        return kind.parse(fields)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise BusrunError(f"cannot read the {what} {path}: {error.strerror}.") from None
    except ValueError as error:
        problem = str(error) if isinstance(error, Invalid) else "it is not JSON"
        raise BusrunError(f"{path} is not a {what} of busrun ({problem}). {way_out}") from None
