"""Commands that show where workers stand."""

import click

from busrun.bus import Bus, describe_stack
from busrun.cli.common import (
    Words,
    bus_option,
    json_option,
    open_bus,
    optional_targets,
    prints_snapshots,
    targets_argument,
)
from busrun.console.json_lines import json_line
from busrun.notices import printable
from busrun.protocol.lifecycle import STATES, State
from busrun.protocol.snapshot import Snapshot


@click.command()
@optional_targets
@prints_snapshots
def status(bus: Bus, target: Words, timeout: float | None) -> list[Snapshot]:
    """Show where workers stand.

    Example: busrun status
    """
    return bus.status(target or "*", timeout=timeout)


@click.command()
@targets_argument
@click.option("--step", type=click.IntRange(min=0), help="Wait for this step or a later one.")
@click.option("--state", type=click.Choice(STATES), help="Wait for this state.")
@prints_snapshots
def wait(bus: Bus, target: Words, step: int | None, state: State | None, timeout: float | None) -> list[Snapshot]:
    """Wait for workers to start, or to reach a step or a state.

    Example: busrun wait trainer --state completed
    """
    return bus.wait(target, step, state, timeout=timeout)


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
def stack(target: Words, bus: str | None, timeout: float, as_json: bool) -> None:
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


COMMANDS = (status, wait, stack)
