"""`busrun federate`."""

import sys
from pathlib import Path
from typing import Any

import click

from busrun.bus import Bus
from busrun.cli.common import Words, prints_snapshots, targets_argument
from busrun.cli.launching import fresh_option, resume_mode
from busrun.protocol.errors import UsageError
from busrun.protocol.settings import parse_assignment
from busrun.protocol.snapshot import Snapshot


@click.command()
@targets_argument
@click.option("--rounds", type=click.IntRange(min=0), required=True, help="How many. 0 only ends a federation.")
@click.option("--steps", type=click.IntRange(min=1), help="Each site's steps in a round.")
@click.option("--epochs", type=click.IntRange(min=1), help="Or its epochs.")
@click.option("--strategy", metavar="NAME", help="fedavg (the default), fedprox, fedavgm, fedadam, or module:Class.")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="A setting of the strategy, such as mu=0.1."
)
@click.option("--share", type=float, help="The share of the sites that each round takes.  [default: 1]")
@click.option("--seed", type=int, help="For the choice of those.  [default: 0]")
@click.option("--private", multiple=True, metavar="GLOB", help="Weights that never leave their site.")
@click.option("--reset-optimizer", is_flag=True, default=None, help="Clear the sites' optimizer state in each round.")
@click.option("--samples-per-step", multiple=True, metavar="[SITE=]N", help="In place of what the loaders count.")
@click.option("--deadline", metavar="DURATION", help="Close a round without stragglers after this long, such as 90s.")
@click.option("--min-sites", type=click.IntRange(min=1), help="Never close a round with fewer.  [default: 1]")
@click.option(
    "--evaluate", metavar="SPLIT", help="Have the sites score each average on this split, or by this function."
)
@click.option("--fine-tune", type=click.IntRange(min=0), metavar="STEPS", help="Fine-tune a copy before that.")
@click.option("--early-stopping", multiple=True, metavar="KEY=VALUE", help="Such as metric=val_loss, then mode=min.")
@click.option("--site-checkpoints/--no-site-checkpoints", default=None, help="One at each round's end.  [default: yes]")
@click.option("--name", help="The federation's name on the bus.  [default: federation]")
@click.option("--out", metavar="FILE", help="For the global model.  [default: NAME.safetensors in the bus directory]")
@click.option("--resume", is_flag=True, help="Continue an unfinished federation with other options.")
@fresh_option
@prints_snapshots
def federate(bus: Bus, target: Words, resume: bool, fresh: bool, timeout: float | None, **given: Any) -> list[Snapshot]:
    """Have trainers train in rounds, and average their weights after each.

    The same command continues a federation that was killed.

    Example: busrun federate 'site-*' --rounds 20 --steps 100
    """
    options = {key: value for key, value in given.items() if value not in (None, ())}
    for key in options.keys() & {"settings", "early_stopping"}:
        options[key] = dict(map(parse_assignment, options[key]))
    if "samples_per_step" in options:
        options["samples_per_step"] = _samples(options["samples_per_step"])
    if "deadline" in options:
        options["deadline"] = parse_assignment(f"deadline={options['deadline']}")[1]
    if ":" in options.get("strategy", ""):
        sys.path.insert(0, str(Path.cwd()))
    return bus.federate(target, resume=resume_mode(resume, fresh), timeout=timeout, **options)


def _samples(words: Words) -> object:
    if len(words) == 1 and "=" not in words[0]:
        return parse_assignment(f"all={words[0]}")[1]
    if not all("=" in word for word in words):
        raise UsageError("--samples-per-step takes one number for all sites, or SITE=N for each that needs one.")
    return dict(map(parse_assignment, words))


COMMANDS = (federate,)
