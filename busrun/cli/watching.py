"""Commands that show where workers stand, and what is inside them."""

import itertools

import click

from busrun.bus import Bus, describe_stack
from busrun.cli.common import (
    Words,
    bus_option,
    json_option,
    open_bus,
    optional_targets,
    prints_snapshots,
    target_argument,
    targets_argument,
    timeout_option,
)
from busrun.console.json_lines import json_line
from busrun.notices import printable
from busrun.protocol.arguments import MOST_PROFILED_STEPS
from busrun.protocol.lifecycle import STATES, State
from busrun.protocol.ranks import label_of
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
    """Print the Python stacks of each rank and its loader's workers, also in the middle of a step.

    Example: busrun stack trainer
    """
    with open_bus(bus) as connected:
        outcomes = connected._stack(target or "*", timeout)
    for outcome in outcomes:
        if as_json:
            click.echo(json_line({**outcome.snapshot.as_dict(), "stack": outcome.result}))
        else:
            click.echo(printable(describe_stack(outcome), keep="\n") + "\n")


@click.command()
@targets_argument
@click.option(
    "-n", "steps", type=click.IntRange(1, MOST_PROFILED_STEPS), default=20, show_default=True, help="How many steps."
)
@bus_option
@timeout_option
@json_option
def profile(target: Words, steps: int, bus: str | None, timeout: float | None, as_json: bool) -> None:
    """Show where the time of the next steps goes, and write a Chrome trace.

    Example: busrun profile trainer -n 50
    """
    from busrun.console.profiles import describe_profiles

    with open_bus(bus, timeout) as connected:
        results = connected._results("profile", target, timeout, steps=steps)
    for _, ranks in itertools.groupby(results, lambda each: each[0].worker):
        if as_json:
            click.echo("\n".join(json_line({**snapshot.as_dict(), **result}) for snapshot, result in ranks))
        else:
            click.echo("\n".join(describe_profiles(list(ranks))))


@click.command()
@target_argument
@click.argument("name", required=False)
@bus_option
@timeout_option
@json_option
def inspect(target: str, name: str | None, bus: str | None, timeout: float | None, as_json: bool) -> None:
    """List the loop's variables, or show one of them in depth.

    Example: busrun inspect trainer model.head.weight
    """
    from busrun.console.variables import describe_variable, variables_table

    with open_bus(bus, timeout) as connected:
        results = connected._results("inspect", target, timeout, name=name)
    for snapshot, result in results:
        if as_json:
            click.echo(json_line({**snapshot.as_dict(), "variables" if name is None else "variable": result}))
        else:
            lines = variables_table(result) if name is None else describe_variable(name, result)
            click.echo("\n".join([f"{label_of(snapshot)}, at step {snapshot.step}:", *lines]))


COMMANDS = (status, wait, stack, profile, inspect)
