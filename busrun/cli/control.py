"""Commands that change a worker."""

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
    tell,
    timeout_option,
)
from busrun.console.json_lines import json_line
from busrun.notices import printable
from busrun.protocol.ranks import label_of
from busrun.protocol.settings import parse_assignment
from busrun.protocol.snapshot import Snapshot


@click.command()
@targets_argument
@click.option("--checkpoint", is_flag=True, help="Also write a checkpoint.")
@click.option("--offload", is_flag=True, help="Free the GPU until the worker is resumed.")
@prints_snapshots
def interrupt(bus: Bus, target: Words, checkpoint: bool, offload: bool, timeout: float | None) -> list[Snapshot]:
    """Hold at the next safe point.

    Example: busrun interrupt trainer --offload
    """
    return bus.interrupt(target, checkpoint, offload, timeout=timeout)


@click.command()
@targets_argument
@prints_snapshots
def resume(bus: Bus, target: Words, timeout: float | None) -> list[Snapshot]:
    """Go on with the next batch.

    Example: busrun resume trainer
    """
    return bus.resume(target, timeout=timeout)


@click.command()
@targets_argument
@click.option("-n", type=click.IntRange(min=1), default=1, show_default=True, help="How many steps.")
@prints_snapshots
def step(bus: Bus, target: Words, n: int, timeout: float | None) -> list[Snapshot]:
    """Make exactly n more steps, then hold.

    Example: busrun step trainer -n 10
    """
    return bus.step(target, n, timeout=timeout)


@click.command()
@targets_argument
@click.option("--checkpoint/--no-checkpoint", default=True, help="Write a last checkpoint.  [default: yes]")
@click.option("--force", is_flag=True, help="End its processes now, with no safe point and no checkpoint.")
@prints_snapshots
def terminate(bus: Bus, target: Words, checkpoint: bool, force: bool, timeout: float | None) -> list[Snapshot]:
    """End the run.

    Example: busrun terminate trainer
    """
    return bus.terminate(target, checkpoint, force=force, timeout=timeout)


@click.command()
@targets_argument
@click.option("--to", type=click.IntRange(min=0), metavar="STEP", help="Go back to this checkpoint, not the last.")
@prints_snapshots
def abort(bus: Bus, target: Words, to: int | None, timeout: float | None) -> list[Snapshot]:
    """Go back to a checkpoint and hold, or drop an evaluation.

    Example: busrun abort trainer --to 2000
    """
    return bus.abort(target, to, timeout=timeout)


@click.command()
@targets_argument
@prints_snapshots
def checkpoint(bus: Bus, target: Words, timeout: float | None) -> list[Snapshot]:
    """Write a checkpoint now.

    Example: busrun checkpoint trainer
    """
    snapshots = bus.checkpoint(target, timeout=timeout)
    for snapshot in snapshots:
        if snapshot.rank == 0:
            tell(f"{snapshot.worker} wrote {snapshot.checkpoint}")
    return snapshots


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
        outcomes = connected._call(target, name, arguments, timeout)
    for outcome in outcomes:
        if as_json:
            click.echo(json_line({**outcome.snapshot.model_dump(), "result": outcome.result}))
        else:
            text = outcome.result if isinstance(outcome.result, str) else json.dumps(outcome.result, ensure_ascii=False)
            label = f"{label_of(outcome.snapshot)}: " if len(outcomes) > 1 else ""
            click.echo(label + printable(text, keep="\n\t"))


COMMANDS = (interrupt, resume, step, terminate, abort, checkpoint, set_values, evaluate, call)
