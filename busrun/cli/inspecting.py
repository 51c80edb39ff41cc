"""Commands that show what a run has left behind. None of them needs a coordinator."""

from pathlib import Path

import click

from busrun.cli.common import Words, bus_option, json_option, optional_targets, reader_leaves, tell
from busrun.client.commands import patterns
from busrun.console import text
from busrun.console.json_lines import event_json, json_line
from busrun.console.logs import Tail
from busrun.history.reader import BusReader
from busrun.notices import printable
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import CommandEvent
from busrun.protocol.names import check_known, is_glob, listing, matches
from busrun.transport.directory import BusDirectory, BusLocation, choose_bus

_FOLLOW_SECONDS = 0.2


@click.command()
@optional_targets
@click.option("--follow", "-f", is_flag=True, help="Go on with new output, until Ctrl-C.")
@click.option("--lines", "-n", type=click.IntRange(min=0), metavar="N", help="Only the last N lines of each.")
@bus_option
def logs(target: Words, follow: bool, lines: int | None, bus: str | None) -> None:
    """Print the output of workers that `busrun run` has started.

    Example: busrun logs trainer -n 20 --follow
    """
    location = choose_bus(bus)
    if (directory := location.directory) is None:
        raise BusrunError(f"logs stay where `busrun run` was started, and {location} is only a connection file.")
    files = _choose_logs(location, directory, target)
    if not any(path.stat().st_size for path in files.values()):
        tell(f"nothing has been printed by {listing(files)}. What `run.log` was given is in `busrun history`.")
    tails = {name: Tail(path) for name, path in files.items()}
    while True:
        for name, tail in tails.items():
            for line in tail.read(last=lines, to_the_end=not follow):
                click.echo(printable(f"{name} | {line}" if len(tails) > 1 else line, keep="\t"))
        if not follow or reader_leaves(within=_FOLLOW_SECONDS):
            return
        lines = None
        for name, path in _logs_in(directory).items():
            if name not in tails and matches(name, target or ["*"]):
                tails[name] = Tail(path)


@click.command()
@optional_targets
@bus_option
@json_option
def checkpoints(target: Words, bus: str | None, as_json: bool) -> None:
    """List the checkpoints and best weights that are saved.

    Example: busrun checkpoints trainer
    """
    from busrun.console import saved

    location, names = choose_bus(bus), patterns(target or "*")
    with BusReader(location, tell) as reader:
        snapshots = reader.snapshots()
    if problem := check_known(target, [each.worker for each in snapshots]):
        raise BusrunError(problem)
    found = [
        each for snapshot in snapshots if matches(snapshot.worker, names) for each in saved.find(snapshot, location)
    ]
    if as_json:
        for each in found:
            click.echo(json_line(each._asdict()))
    elif found:
        click.echo("\n".join(saved.table(found)))
    else:
        tell("no checkpoints to show.")


@click.command()
@optional_targets
@bus_option
@json_option
def commands(target: Words, bus: str | None, as_json: bool) -> None:
    """Print who gave which command when, and what became of it.

    Example: busrun commands trainer
    """
    with BusReader(choose_bus(bus), tell) as reader:
        given = [each for each in reader.past(patterns(target or "*"), ["command"]) if isinstance(each, CommandEvent)]
    if given:
        click.echo("\n".join(map(event_json, given) if as_json else text.commands_table(given)))
    elif not as_json:
        tell("no commands to show.")


def _logs_in(directory: BusDirectory) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.logs.glob("*.log"))}


def _choose_logs(location: BusLocation, directory: BusDirectory, target: Words) -> dict[str, Path]:
    if not (files := _logs_in(directory)):
        raise BusrunError(
            f"there are no logs in {directory.logs}. Only workers that `busrun run` has started write there."
        )
    if target and check_known(target, list(files)):
        # A lone script's log has the script's name, since the worker's is not known before it has joined.
        with BusReader(location, tell) as reader:
            workers = {each.worker for each in reader.snapshots()}
        scripts, unlogged = files.keys() - workers, workers - files.keys()
        if len(scripts) == 1:
            files |= dict.fromkeys(unlogged & set(target), files[min(scripts)])
    chosen = {name: path for name, path in files.items() if matches(name, target or ["*"])}
    if missing := [each for each in target if each not in chosen and not (is_glob(each) and chosen)]:
        raise BusrunError(f"there is no log of {missing[0]!r}. There are logs of: {listing(files)}.")
    return chosen


COMMANDS = (logs, checkpoints, commands)
