"""The history of some events: by the product, and by the protocol's rules as plainly as they can be put."""

from busrun.history.table import History
from busrun.protocol.events import BranchEvent, Lineages, RecordsEvent
from busrun.protocol.messages import Columns
from busrun.protocol.records import merge_steps


def table(events, abandoned=False, **wanted):
    found = History(Columns(**wanted))
    found.add(events)
    return found.table(abandoned)


def history(events, abandoned=False, **wanted):
    return list(table(events, abandoned, **wanted).records())


def plain_history(events, abandoned=False):
    lineages = Lineages()
    for event in events:
        if isinstance(event, BranchEvent):
            lineages.add(event)
    records = [
        record
        for each in events
        if isinstance(each, RecordsEvent)
        and abandoned != (each.basis is None or each.basis.number <= lineages.last_mark(each.worker, each.basis.branch))
        for record in each.records()
        if record.values
    ]
    return sorted(records, key=lambda each: (each.step, each.worker, each.rank)) if abandoned else merge_steps(records)
