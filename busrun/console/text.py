"""Snapshots, records and events as text for people. Whatever users have named or raised is shown, never obeyed."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from busrun.notices import printable
from busrun.protocol.arguments import BY_COMMAND
from busrun.protocol.events import BranchEvent, CommandEvent, StateEvent
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.model import defaults_of
from busrun.protocol.ranks import by_worker, describe_stall, label_of, summary
from busrun.protocol.records import Record
from busrun.protocol.snapshot import Snapshot

COLOURS = {
    "running": "green",
    **dict.fromkeys(("interrupted", "preempted", "pending", "withdrawn"), "yellow"),
    **dict.fromkeys(("failed", "lost", "stalled", "refused", "unknown"), "red"),
}
"""By a worker's state, or a command's fate."""


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.5g}"
    return str(value)


def size(count: int) -> str:
    from rich.filesize import decimal

    has_one_digit = len(str(count)) % 3 == 1
    return decimal(count, precision=int(has_one_digit)).replace(",", "") if count >= 1000 else f"{count} B"


def duration(seconds: float) -> str:
    # A worker may report any number.
    minutes, rest = divmod(round(seconds) if 0 <= seconds < 1e9 else 10**9, 60)
    hours, days = minutes // 60, minutes // 1440
    if days:
        return f"{days}d{hours % 24:02d}h" if days < 100 else "99d+"
    return f"{hours}h{minutes % 60:02d}m" if hours else f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"


def date(when: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(when)) if 0 <= when < 1e11 else "--:--:--"


def near(path: str | Path) -> str:
    """Relative, if it lies in the working directory."""
    return os.path.relpath(path) if Path(path).absolute().is_relative_to(Path.cwd()) else str(path)


def pairs(values: Mapping[str, object]) -> str:
    return printable(" ".join(f"{key}={number(value)}" for key, value in values.items()))


def name_of(snapshot: Snapshot, each_rank: bool = False) -> str:
    if snapshot.world_size == 1 or each_rank:
        return label_of(snapshot)
    return f"{snapshot.worker} ({snapshot.world_size} ranks)"


def step_of(snapshot: Snapshot) -> str:
    if snapshot.role == "evaluator":
        return "-" if snapshot.weights_step is None else f"@{snapshot.weights_step}"
    return f"{snapshot.step}/{snapshot.total_steps}" if snapshot.total_steps else str(snapshot.step)


def batch_of(snapshot: Snapshot) -> str:
    return f"{snapshot.batch}/{'?' if snapshot.epoch_length is None else snapshot.epoch_length}"


def rate_of(snapshot: Snapshot) -> str:
    rate = snapshot.steps_per_second if snapshot.state in LIVE else None
    return "" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def time_left(snapshot: Snapshot) -> str:
    return duration(snapshot.seconds_left) if snapshot.seconds_left is not None and snapshot.state in LIVE else ""


def overdue(snapshot: Snapshot) -> str | None:
    if snapshot.state != "running":
        return None
    return printable(f"stalled: {stall}" if (stall := describe_stall(snapshot)) else snapshot.place or "") or None


def reason_of(snapshot: Snapshot) -> str:
    """Its first line."""
    return printable(snapshot.reason.splitlines()[0]) if snapshot.reason else ""


def dropped(snapshot: Snapshot) -> str:
    count = snapshot.dropped_records
    return f"{count} records were dropped while the coordinator was away" if count else ""


def done_and_total(snapshot: Snapshot) -> tuple[int, int | None]:
    """For a progress bar: of the whole run if its length is known, or else of this epoch or evaluation."""
    is_planned = snapshot.role == "trainer" and snapshot.total_steps
    return (snapshot.step, snapshot.total_steps) if is_planned else (snapshot.batch, snapshot.epoch_length)


def is_in_routine(snapshot: Snapshot) -> bool:
    """Evaluators and sites go back and forth between these states with each evaluation or round, which is no news."""
    return (snapshot.role == "evaluator" or snapshot.round is not None) and snapshot.state in ("running", "waiting")


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    padded = ((cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return ["  ".join(row).rstrip() for row in padded]


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    # Imported only now, since rich would slow every command's start.
    from rich.cells import cell_len

    return cell_len(cell)


def status_table(snapshots: Sequence[Snapshot], each_rank: bool = False) -> str:
    def row(each: Snapshot) -> Sequence[str]:
        values = pairs({**each.params, **each.metrics})
        place = step_of(each), str(each.epoch), batch_of(each)
        return name_of(each, each_rank), each.state, *place, rate_of(each) or "-", time_left(each) or "-", values

    workers = by_worker(snapshots)
    shown = snapshots if each_rank else [summary(ranks) for ranks in workers]
    lines = columns([("WORKER", "STATE", "STEP", "EPOCH", "BATCH", "STEP/S", "LEFT", "METRICS"), *map(row, shown)])
    for snapshot in map(summary, workers):
        notes = [snapshot.reason] if snapshot.world_size > 1 or not snapshot.traceback else []
        if (slow := overdue(snapshot)) and snapshot.stalled_seconds:
            # That names the rank that is behind too.
            notes = [f"{slow}. To see more: busrun stack {snapshot.worker}"]
        else:
            notes.append(slow)
        notes.append(snapshot.traceback and snapshot.traceback.rstrip())
        if best := snapshot.best:
            place = f", kept in {best.path}" if best.path else ""
            notes.append(f"the best {best.metric} is {number(best.value)}, at step {best.step}{place}")
        notes += [not_finite(snapshot), forked(snapshot), mirrored(snapshot), dropped(snapshot)]
        lines += [f"{snapshot.worker}: {printable(note, keep=chr(10))}" for note in notes if note]
    return "\n".join(lines)


def not_finite(snapshot: Snapshot) -> str | None:
    if (fault := snapshot.not_finite) is None:
        return None
    text = f"{printable(fault.metric)} has not been finite since step {fault.since}"
    if snapshot.state not in LIVE:
        return text
    return f"{text}. To go back to its last sound checkpoint: busrun rollback {snapshot.worker}"


def forked(snapshot: Snapshot) -> str | None:
    return f"a fork of {snapshot.parent.source} at step {snapshot.parent.step}" if snapshot.parent else None


def mirrored(snapshot: Snapshot) -> str | None:
    if (mirror := snapshot.mirror) is None or (snapshot.role == "evaluator" and not mirror.problem):
        return None
    text = "its mirror has no checkpoint yet" if mirror.step is None else f"its mirror has step {mirror.step}"
    text += f", and has been behind since {date(mirror.since, '%H:%M:%S')}" if mirror.since else ""
    cause = mirror.problem or (mirror.uploading is not None and f"step {mirror.uploading} is being uploaded")
    return f"{text}: {cause}" if cause else text


def history_table(records: Sequence[Record], each_rank: bool) -> list[str]:
    keys = list(dict.fromkeys(key for record in records for key in record.values))
    rows = (
        (_source(record, each_rank), str(record.step), *(number(record.values.get(key, "")) for key in keys))
        for record in records
    )
    return columns([("WORKER", "STEP", *map(printable, keys)), *rows])


def standing(snapshot: Snapshot) -> str:
    if snapshot.role == "evaluator":
        weights = "" if snapshot.weights_step is None else f" on the weights of step {snapshot.weights_step}"
        place = f"{weights}, at batch {snapshot.batch}" if snapshot.state == "interrupted" and weights else ""
    else:
        place = f" at step {snapshot.step} (epoch {snapshot.epoch}, batch {snapshot.batch})"
    reason = f": {cause}" if (cause := overdue(snapshot) or reason_of(snapshot)) else ""
    losses = f", with {snapshot.dropped_records} records dropped" if snapshot.dropped_records else ""
    return f"{snapshot.state}{place}{losses}{reason}"


def record_line(record: Record, each_rank: bool) -> str:
    return _line(record.time, _source(record, each_rank), f"step {record.step}  {pairs(record.values)}")


def event_line(event: StateEvent | CommandEvent | BranchEvent, each_rank: bool) -> str | None:
    if isinstance(event, BranchEvent):
        text = "went back to a checkpoint; any records from after it are abandoned" if event.ancestors else None
    elif isinstance(event, StateEvent):
        details = event.snapshot.traceback
        text = standing(event.snapshot) + (f"\n{printable(details.rstrip(), keep=chr(10))}" if details else "")
    else:
        cause = f": {printable(event.message)}" if event.message else ""
        text = f"> {_given(event)}, from {printable(event.by)}: {event.fate} at step {event.snapshot.step}{cause}"
    return text and _line(
        event.time, label_of(event.snapshot) if each_rank and isinstance(event, StateEvent) else event.worker, text
    )


def commands_table(events: Sequence[CommandEvent]) -> list[str]:
    def row(each: CommandEvent) -> Sequence[str]:
        fate = f"{each.fate}: {each.message}" if each.message else each.fate
        return [*map(printable, (date(each.time), each.by, each.worker, str(each.snapshot.step), _given(each), fate))]

    return columns([("TIME", "BY", "WORKER", "STEP", "COMMAND", "FATE"), *map(row, events)])


def _given(event: CommandEvent) -> str:
    values = event.args.get("values")
    kind = BY_COMMAND.get(event.command)
    defaults = defaults_of(kind) if kind else {}
    plain = {
        key: each for key, each in event.args.items() if each != defaults.get(key) and key not in ("blob", "weights")
    }
    return f"{printable(event.command)} {pairs(values if isinstance(values, dict) else plain)}".rstrip()


def _source(record: Record, each_rank: bool) -> str:
    return f"{record.worker} rank {record.rank}" if each_rank else record.worker


def _line(when: float, worker: str, text: str) -> str:
    return f"{date(when, '%H:%M:%S')}  {printable(worker):<10} {text}"
