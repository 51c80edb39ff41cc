"""The weights that a worker has left in the directory of a bus with no coordinator."""

import contextlib

from zlib_ng import zlib_ng

from busrun.checkpoint.exports import Export, weights_in_checkpoint
from busrun.checkpoint.manifest import directory_with
from busrun.coordinator.following import Source
from busrun.coordinator.journal import Journal
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import FINISHED
from busrun.protocol.names import model_key
from busrun.protocol.snapshot import Snapshot
from busrun.state.weights import unpack_weights
from busrun.transport.directory import BusDirectory


def last_weights(directory: BusDirectory, snapshot: Snapshot) -> Export:
    """Its final ones, or else those of its newest checkpoint."""
    with contextlib.closing(Journal(directory, writable=False)) as journal:
        final = Source.parse(journal.memory().get("source", {}).get(snapshot.worker, {})).final
    if final and final.step == snapshot.step and snapshot.state in FINISHED:
        key = model_key(list(final.modules))
        with contextlib.suppress(OSError):
            content = bytearray((directory.weights / final.modules[key].id).read_bytes())
            if zlib_ng.crc32(content) == final.modules[key].crc32:
                return Export(unpack_weights(memoryview(content)), final.peft.get(key))
    if home := directory_with(snapshot.checkpoint, directory.checkpoints(snapshot.worker)):
        return weights_in_checkpoint(home)
    place = f" Its last checkpoint was {snapshot.checkpoint}, on {snapshot.host}." if snapshot.checkpoint else ""
    raise BusrunError(f"{snapshot.worker} has left no weights in {directory.path}.{place}")
