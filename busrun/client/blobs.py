"""Blobs to and from the coordinator's store, over a connection that may break."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from busrun.client.session import Deadline, Session
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Blob, Release
from busrun.transport import beside, bulk
from busrun.transport.channel import Channel


def upload(session: Session, pieces: Sequence[memoryview], deadline: Deadline) -> Blob:
    return session.attempt(lambda channel: bulk.upload(channel, pieces), deadline)


def download(session: Session, blob: Blob, deadline: Deadline) -> memoryview:
    return session.attempt(lambda channel: bulk.download(channel, blob), deadline)


def download_file(session: Session, blob: Blob, path: Path, deadline: Deadline) -> None:
    def exchange(channel: Channel) -> None:
        with path.open("wb") as file:
            bulk.download_to(channel, blob, file.write)

    directory = session.bus.directory
    if not (directory and beside.link_blob(directory.weights, blob, path)):
        session.attempt(exchange, deadline)


def release(session: Session, blobs: Iterable[Blob]) -> None:
    # If this fails, the coordinator sweeps them up later.
    with contextlib.suppress(BusrunError):
        session.ask(Release(blobs=[blob.id for blob in blobs]), Deadline(1.0))
