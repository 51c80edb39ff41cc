"""Commands that only look."""

import contextlib
import sys
from collections.abc import Iterator

import click

from busrun.bus import Bus, describe_stack
from busrun.cli.common import bus_option, json_option, open_bus, prints_snapshots, ranks_option, targets_argument, tell
from busrun.client.commands import patterns
from busrun.client.session import Deadline, Session
from busrun.client.subscription import Subscription
from busrun.console import monitor as lines
from busrun.console.json_lines import json_line, record_json
from busrun.console.merging import average_ranks
from busrun.console.text import history_table
from busrun.notices import printable
from busrun.protocol import events
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import STATES, State
from busrun.protocol.messages import Status
from busrun.protocol.names import check_known
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory, choose_bus

Names = tuple[str, ...]
optional_targets = click.argument("target", nargs=-1)


@click.command()
@optional_targets
@prints_snapshots
def status(bus: Bus, target: Names, timeout: float | None) -> list[Snapshot]:
    """Show where workers stand.

    Example: busrun status
    """
    return bus.status(target or "*", timeout=timeout)


@click.command()
@targets_argument
@click.option("--step", type=click.IntRange(min=0), help="Wait for this step or a later one.")
@click.option("--state", type=click.Choice(STATES), help="Wait for this state.")
@prints_snapshots
def wait(bus: Bus, target: Names, step: int | None, state: State | None, timeout: float | None) -> list[Snapshot]:
    """Wait for workers to start, or to reach a step or a state.

    Example: busrun wait trainer --state completed
    """
    return bus.wait(target, step, state, timeout=timeout)


@click.command()
@optional_targets
@bus_option
@json_option
@ranks_option
def monitor(target: Names, bus: str | None, as_json: bool, each_rank: bool) -> None:
    """Follow metrics, state changes and commands, from the beginning.

    In a terminal, each metric is shown about once a second. Piped, or with --json, every record is.

    Example: busrun monitor
    """
    render = lines.as_json if as_json else lines.Readable(sys.stdout.isatty(), each_rank)
    with contextlib.closing(Session(choose_bus(bus), tell)) as session, contextlib.suppress(KeyboardInterrupt):
        known = [each.worker for each in session.ask(Status(target=["*"]), Deadline(None)).snapshots]
        if problem := check_known(target, known):
            tell(f"{problem} Waiting for it to join.")
        for page in Subscription(session, patterns(target or "*"), events.KINDS).follow():
            if text := "\n".join(render(page)):
                click.echo(text)


@click.command()
@optional_targets
@click.option("--abandoned", is_flag=True, help="Show the records that an abort or a restart has discarded.")
@bus_option
@json_option
@ranks_option
def history(target: Names, abandoned: bool, bus: str | None, as_json: bool, each_rank: bool) -> None:
    """Print the records so far, in step order. Needs no coordinator.

    Example: busrun history evaluator
    """
    location, names = choose_bus(bus), patterns(target or "*")
    directory = location.directory
    if directory and directory.journal.exists() and not directory.has_coordinator():
        records = events.history(_read_journal(directory, names), abandoned)
    else:
        with Bus(location, tell) as connected:
            records = connected.metrics(names, abandoned=abandoned)
    if records and as_json:
        click.echo("\n".join(map(record_json, records)))
    elif records:
        # Abandoned branches overlap, and an average would hide what each one measured.
        each_rank = each_rank or (abandoned and any(each.rank for each in records))
        click.echo("\n".join(history_table(records if each_rank or abandoned else average_ranks(records), each_rank)))
    elif not as_json:
        tell("no records to show.")


@click.command()
@optional_targets
@bus_option
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="For a rank that does not answer.",
)
@json_option
def stack(target: Names, bus: str | None, timeout: float, as_json: bool) -> None:
    """Print each rank's Python stack, also in the middle of a step.

    Example: busrun stack trainer
    """
    with open_bus(bus) as connected:
        outcomes = connected._stack(target or "*", timeout)
    for outcome in outcomes:
        if as_json:
            click.echo(json_line({**outcome.snapshot.model_dump(), "stack": outcome.result}))
        else:
            click.echo(printable(describe_stack(outcome), keep="\n") + "\n")


def _read_journal(directory: BusDirectory, target: list[str]) -> Iterator[events.Event]:
    from busrun.coordinator.journal import Journal

    with contextlib.closing(Journal(directory.journal, writable=False)) as journal:
        if problem := check_known(target, list(journal.memory().get("member", {}))):
            raise BusrunError(problem)
        cursor, newest = 0, 1
        while cursor < newest:
            page, cursor, newest = journal.read(cursor, target, ("records", "branch"))
            yield from events.parse_events(page)


COMMANDS = (status, wait, monitor, history, stack)
