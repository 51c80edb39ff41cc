"""Checking steps that were made again against what the journal has of the first time."""

import math
import queue
from collections.abc import Iterable, Sequence

from busrun.notices import printable, warn
from busrun.protocol.events import RecordsEvent, parse_events
from busrun.protocol.messages import Read
from busrun.protocol.names import measures_the_machine
from busrun.protocol.records import Mark, Record, lies_within, merge_steps
from busrun.transport.channel import Channel
from busrun.worker.worker import Worker

_PATIENCE_SECONDS = 3.0


def first_difference(before: Iterable[Record], again: Iterable[Record], last_step: int) -> str | None:
    """The last step's closing code has yet to run, and may log to the same keys."""
    recorded = {(each.step, each.rank): each.values for each in merge_steps(before)}
    for record in merge_steps(again):
        then = recorded.get((record.step, record.rank), {}) if record.step <= last_step else {}
        keys = [key for key in record.values if key in then and not measures_the_machine(key)]
        # Any other may be a measure of the machine, under a name of the script's own.
        for key in [key for key in keys if "loss" in key.lower()] or keys:
            old, new = then[key], record.values[key]
            if old != new and not (math.isnan(old) and math.isnan(new)):
                return f"step {record.step} does not match its record: {printable(key)} was {old!r}, and is now {new!r}"
    return None


def check_repeats(worker: Worker, name: str, lineage: Sequence[Mark], first_step: int) -> str | None:
    """All ranks call it, with the worker and the lineage that had those steps. A late finding is only printed."""
    link, transfers, last_step = worker.link, worker.transfers, worker.progress.step
    if not (link and transfers and last_step > first_step):
        return None
    worker.recorder.flush(last_step, wait=True)
    found: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    own, common = worker.options.name, worker.recorder.lineage().ancestors

    def compare(channel: Channel) -> None:
        link.drain()
        before, again, cursor, end = list[Record](), list[Record](), 0, math.inf
        while cursor < end:
            reply = channel.ask(Read(after=cursor, target=list({name, own}), kinds=["records"]))
            cursor, end = reply.cursor, min(end, reply.newest)
            for event in parse_events(reply.events):
                if isinstance(event, RecordsEvent) and not lies_within(event.basis, None, common):
                    if event.worker == name and lies_within(event.basis, None, lineage):
                        before += event.records()
                    elif event.worker == own and event.basis and worker.recorder.includes(event.basis):
                        again += event.records()
        if doubt := first_difference(before, again, last_step):
            warn(f"{doubt}. So the run is not exactly the one that it was; `busrun verify` helps to find out why.")
        found.put(doubt)

    def ask() -> str | None:
        link.wake()
        transfers.send(compare, lambda _: found.put(None))
        try:
            return found.get(timeout=_PATIENCE_SECONDS if link.joined else 0)
        except queue.Empty:
            return None

    return worker.ranks.decide("the repeated steps", ask)
