"""Snapshots, records and events as lines of valid JSON."""

import json
import math
from typing import Any

from busrun.protocol.events import CommandEvent, StateEvent
from busrun.protocol.records import Record
from busrun.protocol.snapshot import Snapshot


def snapshot_json(snapshot: Snapshot) -> str:
    return json_line(snapshot.as_dict())


def record_json(record: Record, **extra: object) -> str:
    fields = {"worker": record.worker, "rank": record.rank, "step": record.step, "time": record.time}
    return json_line({**extra, **fields, "values": record.values})


def event_json(event: StateEvent | CommandEvent) -> str:
    """The snapshot that the event carries, with the event's own fields beside those."""
    return json_line({**event.as_dict(without={"snapshot", "seq"}), **event.snapshot.as_dict()})


def json_line(fields: dict[str, Any]) -> str:
    return json.dumps(_spell_out(fields), allow_nan=False)


def _spell_out(value: Any) -> Any:
    """JSON has no NaN or infinity. These spellings are the ones that float() and JavaScript's Number() read."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    return [_spell_out(item) for item in value] if isinstance(value, list) else value
