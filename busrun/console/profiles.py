"""A worker's profile as a table, and what it comes to in words."""

from collections.abc import Mapping, Sequence

from busrun.console.text import columns, near
from busrun.notices import printable
from busrun.protocol.profiles import PARTS, Part, Profile
from busrun.protocol.snapshot import Snapshot

_LIMITS: dict[Part, str] = {
    "data": "Loading data limits it: {share} of a step goes to that. Give the loader more workers, or less to do.",
    "forward": "The model limits it: the forward and backward passes take {share} of a step.",
    "optimizer": "The optimizer limits it: its update takes {share} of a step. Try its fused or foreach form.",
    "communication": "Communication limits it: it takes {share} of a step, with nothing computed meanwhile.",
    "other": "Code outside the loader, the model and the optimizer limits it: that takes {share} of a step.",
}


def describe_profiles(ranks: Sequence[tuple[Snapshot, Profile]]) -> list[str]:
    (first, profile), seconds = ranks[0], [each["seconds"] for _, each in ranks]
    rows = [
        [str(snapshot.rank), *(_cell(each["seconds"], part) for part in PARTS), _time(sum(each["seconds"].values()))]
        for snapshot, each in ranks
    ]
    table = [["RANK", *map(str.upper, PARTS), "STEP"], *rows]
    slowest = max(range(len(ranks)), key=lambda rank: _own_work(seconds[rank]))
    lines = [f"{first.worker}: the mean of {profile['steps']} step(s), up to step {first.step}"]
    lines += [*columns(table if len(ranks) > 1 else [row[1:] for row in table]), limit_of(seconds[slowest])]
    if len(ranks) > 1:
        own, least = _time(_own_work(seconds[slowest])), _time(min(map(_own_work, seconds)))
        lines.append(f"The slowest is rank {slowest}: it works for {own} of a step, and the fastest for {least}.")
    trace = near(ranks[slowest][1]["trace"])
    return [*lines, printable(f"Its trace, for Perfetto or chrome://tracing, is on {ranks[slowest][0].host}: {trace}")]


def limit_of(seconds: Mapping[Part, float]) -> str:
    merged = {part: seconds[part] + seconds["backward"] * (part == "forward") for part in _LIMITS}
    largest = max(merged, key=merged.__getitem__)
    return _LIMITS[largest].format(share=_share(merged[largest], seconds))


def _own_work(seconds: Mapping[Part, float]) -> float:
    """The other ranks wait for the slowest in their collectives, so all their steps take as long."""
    return sum(seconds.values()) - seconds["communication"]


def _cell(seconds: Mapping[Part, float], part: Part) -> str:
    return f"{_time(seconds[part])} {_share(seconds[part], seconds)}" if seconds[part] else "-"


def _share(part: float, seconds: Mapping[Part, float]) -> str:
    return f"{part / (sum(seconds.values()) or 1):.0%}"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{1 if seconds >= 0.01 else 2}f} ms"
