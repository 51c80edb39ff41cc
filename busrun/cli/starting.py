"""`busrun init`."""

import os
import shlex
from pathlib import Path

import click

from busrun.cli.common import LocalPath
from busrun.notices import printable
from busrun.protocol.errors import BusrunError

_STARTER = Path(__file__).parent.parent / "starter"
_FILES = ("task.py", "train.py", "evaluate.py", "config.toml")


@click.command()
@click.argument("directory", metavar="DIR", type=LocalPath())
@click.option("--bus", hidden=True, expose_value=False)
def init(directory: Path) -> None:
    """Write a small project that runs at once.

    Example: busrun init spirals
    """
    if taken := [name for name in _FILES if os.path.lexists(directory / name)]:
        raise BusrunError(f"{directory / taken[0]} exists already, so nothing was written. Name a new directory.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (directory / name).write_bytes((_STARTER / name).read_bytes())
    except OSError as error:
        raise BusrunError(f"cannot write a project in {directory}: {error.strerror}. Name another directory.") from None
    click.echo(f"Wrote {', '.join(_FILES)}. Now:\n  cd {shlex.quote(printable(str(directory)))}")
    click.echo("  busrun run config.toml\n  busrun monitor    # in a second terminal, in that directory")


COMMANDS = (init,)
