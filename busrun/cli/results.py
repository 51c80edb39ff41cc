"""Commands about whole runs: listing them, how one was started, and giving disk space back."""

import time
from pathlib import Path

import click

from busrun.cli.common import LocalPath, json_option, tell
from busrun.console import text
from busrun.console.json_lines import json_line
from busrun.history.reader import BusReader
from busrun.notices import printable
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.events import CommandEvent
from busrun.protocol.masking import masked
from busrun.transport.directory import RUNS, BusDirectory, choose_bus, locate

metric_option = click.option(
    "--metric", "-m", metavar="NAME", help="The score to show. By default, one of held-out data."
)


@click.command()
@click.argument("folder", type=LocalPath(), default=RUNS)
@metric_option
@json_option
def runs(folder: Path, metric: str | None, as_json: bool) -> None:
    """List the runs under runs/, with the arguments in which they differ.

    Example: busrun runs --metric val_loss
    """
    from busrun.results import summary
    from busrun.results.text import as_json as fields_of
    from busrun.results.text import runs_table

    found = sorted((summary.summarize(each, metric) for each in summary.runs_in(folder)), key=summary.Summary.began)
    differences = summary.differences([each.starts[-1] if each.starts else None for each in found])
    rows = [(run, summary.size_of([run.directory.path]), own) for run, own in zip(found, differences, strict=True)]
    if not rows:
        tell(f"there are no runs in {folder}. A script leaves one there once `busrun adopt` has added its lines.")
    elif as_json:
        for run, size, own in rows:
            click.echo(json_line({**fields_of(run, size), "differs": own}))
    else:
        click.echo("\n".join(runs_table(rows, time.time())))
    if metric and rows and not any(each.scores for each in found):
        tell(f"no run has a metric {metric!r}. `busrun show RUN` lists a run's.")


@click.command()
@click.argument("run", type=LocalPath(), required=False)
@metric_option
@json_option
def show(run: Path | None, metric: str | None, as_json: bool) -> None:
    """Print how a run was started, and the commands that it was given.

    RUN is its folder, or its name under runs/.

    Example: busrun show train-2
    """
    from busrun.results import summary
    from busrun.results.text import as_json as fields_of
    from busrun.results.text import describe_run
    from busrun.run_folders.starts import read_starts

    if (directory := summary.find_run(run) if run else choose_bus(None).directory) is None:
        raise UsageError("this takes a run's folder, and $BUSRUN_BUS is only a connection file.")
    if (found := summary.summarize(directory, metric)).problem and not found.workers:
        raise BusrunError(found.problem)
    with BusReader(locate(directory.path), tell) as reader:
        events = reader.past(["*"], ["command"]) if found.workers else ()
        given = [each.replace(args=masked(each.args)) for each in events if isinstance(each, CommandEvent)]
    starts = {each.worker: read_starts(directory, each.worker) for each in found.workers}
    size = summary.size_of([directory.path])
    if as_json:
        details = {
            "workers": [each.as_dict() for each in found.workers],
            "starts": [{"worker": name, **each.as_dict()} for name, own in starts.items() for each in own],
            "commands": [{**each.as_dict(without={"snapshot", "seq"}), "step": each.snapshot.step} for each in given],
        }
        click.echo(json_line(fields_of(found, size) | details))
    else:
        click.echo("\n".join(describe_run(found, size, starts, given)))


@click.command()
@click.argument("names", metavar="[RUN]...", type=LocalPath(), nargs=-1)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only list.")
def clean(names: tuple[Path, ...], yes: bool, dry_run: bool) -> None:
    """Delete the older checkpoints of runs that are not live, after asking.

    Each keeps its newest checkpoint, its pins, its best weights and its history. By default it takes all under runs/.

    Example: busrun clean --dry-run
    """
    from busrun.results import cleaning
    from busrun.results.summary import find_run, runs_in, size_of

    chosen: list[BusDirectory] = [each for name in names for each in runs_in(name) or [find_run(name)]]
    plans = [cleaning.plan_cleaning(each) for each in {x.path.resolve(): x for x in chosen or runs_in(RUNS)}.values()]
    for plan in plans:
        for note in plan.notes:
            tell(f"{text.near(plan.directory.path)}: {note}.")
    rows = [(text.size(size_of([path])), kind, text.near(path)) for plan in plans for path, kind in plan.spare]
    rows += [("", "to be compressed", text.near(each.directory.journal)) for each in plans if each.compacts_journal]
    if not rows:
        tell("nothing to clean.")
        return
    freed = size_of((each.path for plan in plans for each in plan.spare), only_unshared=True)
    click.echo("\n".join(text.columns([("SIZE", "KIND", "PATH"), *([*map(printable, row)] for row in rows)])))
    if any(each.spare for each in plans):
        click.echo(
            f"Deleting these frees {text.size(freed)}. A run can then go back only to the checkpoints that stay."
        )
    if any(each.compacts_journal for each in plans):
        click.echo("A journal that is compressed keeps all its records, but the first release cannot open it.")
    if dry_run or not (yes or _is_confirmed()):
        tell("nothing was deleted.")
        return
    problems = []
    for plan in (each for each in plans if each.spare or each.compacts_journal):
        try:
            cleaning.carry_out(plan)
        except BusrunError as error:
            problems.append(str(error))
    if problems:
        raise BusrunError("\n".join(problems))
    click.echo("Done.")


def _is_confirmed() -> bool:
    try:
        return click.confirm("Go ahead?")
    except click.Abort:
        click.echo()
        raise BusrunError("nothing was deleted, since there was no answer. --yes gives one beforehand.") from None


COMMANDS = (runs, show, clean)
