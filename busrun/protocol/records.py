"""Metric records, the packed batches that they travel in, and the branches that they belong to.

Every start of a trainer, and every abort, opens a new branch. Within a branch, batches of records and captured
weights take consecutive marks. A lineage lists the branches behind the present state, each with the last mark that
still counts; whatever lies beyond a lineage was abandoned.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgpack
import msgspec
from msgspec import Meta

from busrun.protocol.errors import Malformed
from busrun.protocol.model import Invalid, as_builtin, convert
from busrun.protocol.regular_rows import regular_keys
from busrun.protocol.snapshot import Count

Id = Annotated[str, Meta(pattern=r"^[0-9a-zA-Z_-]{1,64}\Z")]
Row = tuple[int, float, dict[str, float]]
MOST_BATCH_BYTES = 256 * 1024
FIELDS = ("worker", "rank", "step", "time")


class Mark(NamedTuple):
    branch: Id
    number: Count


def lies_within(mark: Mark | None, branch: str | None, ancestors: Iterable[Mark]) -> bool:
    return mark is not None and (mark.branch == branch or mark.number <= dict(ancestors).get(mark.branch, -1))


@dataclass(frozen=True, slots=True)
class Record:
    """The values that one rank logged for one step."""

    worker: str
    rank: int
    step: int
    time: float
    values: dict[str, float]


def headings(keys: Sequence[str], spell: Callable[[str], str] = str) -> list[str]:
    """For the columns after FIELDS, all different. A name that can stand as it is does, whatever the others become."""
    taken, chosen = set(FIELDS), dict[str, str]()
    for key in sorted(keys, key=lambda key: (key in FIELDS or spell(key) != key, key)):
        heading = spell(key)
        while heading in taken:
            heading = f"values.{heading}"
        taken.add(chosen.setdefault(key, heading))
    return [chosen[key] for key in keys]


def pack_rows(rows: Sequence[Row]) -> bytes:
    return msgspec.msgpack.encode(rows, enc_hook=as_builtin)


def unpack_rows(packed: bytes) -> list[Row]:
    rows: list[Row] = msgpack.unpackb(packed)
    return rows


def check_rows(packed: bytes) -> None:
    """Refuse a batch that would fail in every subscriber that ever reads it."""
    if regular_keys(packed):
        return
    try:
        convert(msgpack.unpackb(packed), list[tuple[Count, float, dict[str, float]]])
    except Invalid as error:
        raise Malformed(f"a batch of records is malformed: {error}") from None
    except (ValueError, TypeError) as error:
        raise Malformed(f"a batch of records is not msgpack: {error}") from None


def merge_steps(records: Iterable[Record]) -> list[Record]:
    """One record per worker, rank and step, in step order. A later value of a key replaces an earlier one."""
    merged: dict[tuple[int, str, int], Record] = {}
    for record in records:
        key = (record.step, record.worker, record.rank)
        earlier = merged.get(key)
        if earlier is not None:
            record = Record(record.worker, record.rank, record.step, record.time, earlier.values | record.values)
        merged[key] = record
    return [merged[key] for key in sorted(merged)]
