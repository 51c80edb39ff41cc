"""Commands that change a worker. Those that are written out here do more than pass their arguments on."""

import json

import click

from busrun.bus import Bus
from busrun.cli.common import (
    Words,
    bus_option,
    json_option,
    open_bus,
    prints_snapshots,
    target_argument,
    targets_argument,
    timeout_option,
)
from busrun.cli.declared import command_for
from busrun.console.json_lines import json_line
from busrun.notices import printable
from busrun.protocol.arguments import PLAIN
from busrun.protocol.ranks import label_of
from busrun.protocol.settings import parse_assignment
from busrun.protocol.snapshot import Snapshot


@click.command("set")
@target_argument
@click.argument("assignments", metavar="KEY=VALUE...", nargs=-1, required=True)
@prints_snapshots
def set_values(bus: Bus, target: str, assignments: Words, timeout: float | None) -> list[Snapshot]:
    """Change the learning rate or a param.

    Example: busrun set trainer lr=1e-4
    """
    return bus.set(target, dict(map(parse_assignment, assignments)), timeout=timeout)


@click.command()
@targets_argument
@prints_snapshots
def evaluate(bus: Bus, target: Words, timeout: float | None) -> list[Snapshot]:
    """Have an evaluator score its trainer's present weights.

    Example: busrun evaluate evaluator
    """
    return bus.evaluate(target, timeout=timeout)


@click.command()
@target_argument
@click.argument("name")
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@bus_option
@timeout_option
@json_option
def call(target: str, name: str, assignments: Words, bus: str | None, timeout: float | None, as_json: bool) -> None:
    """Run a function that a worker has exposed, and print its result.

    Example: busrun call trainer sample length=200
    """
    arguments = dict(map(parse_assignment, assignments))
    with open_bus(bus, timeout) as connected:
        results = connected._results("call", target, timeout, function=name, arguments=arguments)
    for snapshot, result in results:
        if as_json:
            click.echo(json_line({**snapshot.as_dict(), "result": result}))
        else:
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            label = f"{label_of(snapshot)}: " if len(results) > 1 else ""
            click.echo(label + printable(text, keep="\n\t"))


COMMANDS = (*map(command_for, PLAIN), set_values, evaluate, call)
