"""Records as TensorBoard's event files: a folder for each worker."""

import time
from collections.abc import Iterable
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from busrun.notices import printable
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import check_name
from busrun.protocol.records import Record

_PREFIX, _SUFFIX = "events.out.tfevents.", ".busrun"
_START = SessionLog(status=SessionLog.START)


class EventFiles:
    def __init__(self, directory: Path, each_rank: bool) -> None:
        self._directory, self._each_rank = directory.absolute(), each_rank
        self._writers: dict[tuple[str, int], RecordWriter] = {}
        self._last_steps: dict[tuple[str, int], int] = {}
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BusrunError(f"cannot write TensorBoard's files in {directory}: {error.strerror}.") from None

    def write(self, records: Iterable[Record]) -> int:
        written, count = set(), 0
        for record in records:
            count += 1
            source = record.worker, record.rank
            if source not in self._writers:
                self._open(source, record.time)
            elif record.step < self._last_steps[source]:
                # TensorBoard then drops what it has from this step on, as an abort has.
                self._add(source, Event(wall_time=record.time, step=record.step, session_log=_START))
            self._last_steps[source] = record.step
            values = [Summary.Value(tag=printable(key), simple_value=value) for key, value in record.values.items()]
            self._add(source, Event(wall_time=record.time, step=record.step, summary=Summary(value=values)))
            written.add(source)
        for source in written:
            self._writers[source].flush()
        return count

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _open(self, source: tuple[str, int], when: float) -> None:
        folder = self._directory / check_name(source[0]) / (f"rank-{source[1]}" if self._each_rank else "")
        folder.mkdir(parents=True, exist_ok=True)
        # Each file has the whole history, and so replaces those that an earlier export has left.
        for earlier in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
            earlier.unlink()
        self._writers[source] = RecordWriter(str(folder / f"{_PREFIX}{time.time():.6f}{_SUFFIX}"))
        self._add(source, Event(wall_time=when, file_version="brain.Event:2"))
        self._add(source, Event(wall_time=when, session_log=_START))

    def _add(self, source: tuple[str, int], event: Event) -> None:
        self._writers[source].write(event.SerializeToString())
