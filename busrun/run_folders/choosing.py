"""Which of its earlier runs a script continues, and what it says if none. Pure."""

from collections.abc import Container, Mapping
from pathlib import Path

from busrun.protocol.settings import Resume
from busrun.run_folders.record import RunRecord

SOURCE, LOADERS, VARIABLES, DATA = "source", "loaders", "variables", "data"
_MOST_NAMED, _MOST_SHOWN = 3, 60


def newest_first(records: Mapping[Path, RunRecord], wanted: RunRecord) -> list[Path]:
    """The runs that were made by this place in the script."""

    def place(record: RunRecord) -> object:
        part = None if record.checkpoint_dir else record.part
        return record.script, part, record.worker, record.checkpoint_dir

    return sorted((each for each in records if place(records[each]) == place(wanted)), key=lambda p: -records[p].opened)


def to_continue(records: Mapping[Path, RunRecord], wanted: RunRecord, mode: Resume) -> list[Path]:
    """The first of these that is not live."""
    earlier = newest_first(records, wanted)
    if mode == "never":
        return []
    # A mirror holds one run, whether or not that has finished.
    if wanted.mirror and (mirrored := [each for each in earlier if records[each].mirror == wanted.mirror]):
        return mirrored[:1]
    # The rules for a checkpoint directory of the script's own are that directory's.
    if mode == "always" or wanted.checkpoint_dir:
        return earlier[:1]
    return [each for each in earlier if not (records[each].finished or changes(records[each], wanted))]


def changes(old: RunRecord, new: RunRecord) -> list[str]:
    # Either alone may differ in a run that goes on: a variable may count its attempts, and data may be drawn with no
    # seed, as other weights then show.
    then, data = old.start.get(DATA, {}), new.start.get(DATA, {})
    is_other_data = bool(then) and then != data and then.get("weights") == data.get("weights")
    found = []
    for kind, now in new.start.items():
        if kind == DATA or (kind == VARIABLES and not is_other_data):
            continue
        before = old.start.get(kind, {})
        # A module may be imported on some days only, and a loader's batches go by the number of ranks.
        for key in before.keys() & now.keys() if kind in (SOURCE, LOADERS) else {**before, **now}:
            if before.get(key) != now.get(key):
                found.append(_change(kind, key, before.get(key), now.get(key)))
    return found


def why_new(records: Mapping[Path, RunRecord], wanted: RunRecord, mode: Resume, live: Container[Path]) -> str:
    """Nothing for a script's first run."""
    earlier = newest_first(records, wanted)
    if not earlier or mode == "never" or wanted.checkpoint_dir:
        return ""
    newest, found = earlier[0], changes(records[earlier[0]], wanted)
    if newest in live:
        return f" {newest} is live."
    named = "; ".join(found[:_MOST_NAMED]) + (f"; and {len(found) - _MOST_NAMED} more" if found[_MOST_NAMED:] else "")
    causes = [*["has finished"] * records[newest].finished, *[f"differs: {named}"] * bool(found)]
    return (
        f" {newest} {', and '.join(causes) or 'cannot be written'}. BUSRUN_RESUME=always continues the newest run as "
        f"it is, and BUSRUN_RESUME={newest} that one."
    )


def _change(kind: str, key: str, before: str | None, now: str | None) -> str:
    if kind == SOURCE:
        return f"the source of {key} was edited"
    if kind == VARIABLES:
        return f"${key} changed, and the data with it"
    if max(len(before or ""), len(now or "")) > _MOST_SHOWN or key.endswith(" layers"):
        return f"{key} changed"
    return f"{key} {'were' if key == 'arguments' else 'was'} {before or '(not set)'}, now {now or '(not set)'}"
