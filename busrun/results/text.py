"""Runs as text for people, and as JSON."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from busrun.console import text
from busrun.notices import printable
from busrun.protocol.events import CommandEvent
from busrun.results.summary import Summary
from busrun.run_folders.starts import Start, named_arguments

_MOST_DIFFERENCES, _MOST_CHARACTERS = 8, 40


def as_json(run: Summary, size: int) -> dict[str, Any]:
    main, start = next(iter(run.workers), None), next(reversed(run.starts), None)
    scores = run.scores._asdict() if run.scores else dict.fromkeys(("metric", "last", "best", "best_step"))
    return {
        "run": run.directory.path.name,
        "path": str(run.directory.path),
        "state": run.state,
        "started": run.began(),
        "step": main and main.step,
        "total_steps": main and main.total_steps,
        **scores,
        "bytes": size,
        "arguments": start and named_arguments(start.arguments),
        "problem": run.problem,
    }


def runs_table(rows: Sequence[tuple[Summary, int, Mapping[str, str]]], now: float) -> list[str]:
    def cells(run: Summary, size: int, differences: Mapping[str, str]) -> Sequence[str]:
        scores, words = run.scores, [_pair(*each) for each in differences.items()]
        more = [f"and {len(words) - _MOST_DIFFERENCES} more"] if words[_MOST_DIFFERENCES:] else []
        return [
            *map(printable, (run.directory.path.name, run.state, text.duration(max(now - run.began(), 0)))),
            text.step_of(run.workers[0]) if run.workers else "",
            text.pairs({scores.metric: scores.last}) if scores else "",
            f"{text.number(scores.best)} @{scores.best_step}" if scores and scores.best is not None else "",
            text.size(size),
            printable(" ".join([*words[:_MOST_DIFFERENCES], *more])),
        ]

    table = text.columns(
        [("RUN", "STATE", "AGE", "STEPS", "LAST", "BEST", "SIZE", "DIFFERS IN"), *(cells(*x) for x in rows)]
    )
    return table + [printable(f"{run.directory.path.name}: {run.problem}") for run, *_ in rows if run.problem]


def _pair(name: str, value: str) -> str:
    shown = value if len(value) <= _MOST_CHARACTERS else f"...{value[3 - _MOST_CHARACTERS :]}"
    if name.startswith("#"):
        return shown
    return f"{name.removeprefix('config ')}={shown}" if shown else name


def describe_run(
    run: Summary, size: int, starts: Mapping[str, Sequence[Start]], commands: Sequence[CommandEvent]
) -> Iterator[str]:
    yield printable(f"{text.near(run.directory.path)}: {run.state}, {text.size(size)}")
    if scores := run.scores:
        best = (
            "" if scores.best is None else f", and its best was {text.number(scores.best)} at step {scores.best_step}"
        )
        yield f"The last {printable(scores.metric)} is {text.number(scores.last)}{best}."
    if run.workers:
        yield from ("", text.status_table(run.workers))
    for worker, own in starts.items():
        yield from ("", f"{worker}:")
        yield from (f"  {line}" for line in _describe_starts(own))
    yield from ("", *(text.commands_table(commands) if commands else ["No commands were given."]))


def _describe_starts(starts: Sequence[Start]) -> list[str]:
    if not starts:
        return ["How it was started is not on record: it ran on another site, or with an earlier release."]
    last = starts[-1]
    ranks = f", with {last.ranks} ranks" if last.ranks > 1 else ""
    rows = [
        ("Command", _command(last)),
        ("Started", f"{text.date(last.time)} in {last.directory} on {last.host}{ranks}"),
        ("Commit", _commit(last)),
        ("Versions", ", ".join(f"{name} {version}" for name, version in last.versions.items())),
        *(("" if n else "Settings", f"{name} = {value}") for n, (name, value) in enumerate(last.settings.items())),
    ]
    for number, earlier in enumerate(reversed(starts[:-1])):
        changes = [show(earlier) for show in (_command, _commit) if show(earlier) != show(last)]
        rows.append(
            ("" if number else "Earlier", "; ".join([f"{text.date(earlier.time)} on {earlier.host}", *changes]))
        )
    return text.columns([(label, printable(line)) for label, line in rows])


def _command(start: Start) -> str:
    return shlex.join([*start.program, *start.arguments])


def _commit(start: Start) -> str:
    if (commit := start.commit) is None:
        return "none: its script was in no git repository"
    branch = f" on {commit.branch}" if commit.branch else ""
    return f"{commit.hash}{branch}{', with changes that were not committed' if commit.has_changes else ''}"
