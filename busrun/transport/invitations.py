"""Making and revoking invitations, in a bus's own directory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from busrun.protocol.access import Access
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import check_name, unknown
from busrun.transport.credentials import OWNER, ConnectionFile, Guest, Guests, KeyPair, find_connection
from busrun.transport.directory import BusDirectory, locate
from busrun.transport.listener import parse_bind


def invite(
    directory: BusDirectory, name: str, role: Access, address: str | None, out: Path, follows: Sequence[str] = ()
) -> ConnectionFile:
    if follows and role != "worker":
        raise UsageError(f"--follows is for a worker that is to be an evaluator, and not for the role {role}.")
    trainers = sorted({check_name(each, "trainer") for each in follows})
    if check_name(name, "guest") == OWNER:
        raise UsageError(f"{OWNER!r} is what the journal calls the bus's owner. Choose another name.")
    own, pair = find_connection(locate(directory.path)), KeyPair.generate()
    host, port = parse_bind(address or own.address, "--address")
    if not port or host in ("*", "0.0.0.0", "[::]"):
        raise UsageError(f"--address takes the host and the port that the guest is to connect to, not {address!r}.")
    if out.exists():
        raise BusrunError(f"{out} exists already, and may hold a key. Remove it, or give --out another file.")
    file = ConnectionFile(
        address=f"tcp://{host}:{port}",
        server_key=own.server_key,
        public_key=pair.public,
        secret_key=pair.secret,
        name=name,
        role=role,
    )
    with contextlib.ExitStack() as undo:
        with _editing(directory) as guests:
            if any(each.name == name for each in guests):
                raise BusrunError(f"{name!r} is invited already. For a new key, first run `busrun revoke {name}`.")
            try:
                file.write(out)
            except OSError as error:
                raise BusrunError(f"cannot write {out}: {error.strerror}.") from None
            # Unless the list is written too, the file opens nothing, and would be in the way of the next attempt.
            undo.callback(out.unlink)
            guests.append(Guest(name=name, role=role, public=pair.public, follows=trainers))
        undo.pop_all()
    return file


def revoke(directory: BusDirectory, name: str) -> None:
    with _editing(directory) as guests:
        names = [each.name for each in guests]
        if name not in names:
            raise BusrunError(unknown("invitation", name, names))
        del guests[names.index(name)]


@contextlib.contextmanager
def _editing(directory: BusDirectory) -> Iterator[list[Guest]]:
    try:
        with FileLock(directory.guests.with_suffix(".lock")):
            guests = list(Guests.read(directory.guests).guests)
            yield guests
            Guests(guests=guests).write(directory.guests)
    except OSError as error:
        raise BusrunError(
            f"cannot write {directory.guests}: {error.strerror}. The invitations are as before."
        ) from None
