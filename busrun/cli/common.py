"""Options and output that several commands share. Each of them loads this, so it loads little."""

import functools
import select
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from busrun.cli.completion import complete_workers
from busrun.files import user_path
from busrun.notices import printable, say
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import choose_bus

if TYPE_CHECKING:
    from busrun.bus import Bus

Words = tuple[str, ...]
"""The values of an argument or option that can be repeated."""


class LocalPath(click.Path):
    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


bus_option = click.option(
    "--bus",
    # So that the shell completes it. `locate` says why a bus cannot be read.
    type=click.Path(readable=False),
    envvar="BUSRUN_BUS",
    help="A bus directory or connection file.  [env: BUSRUN_BUS]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
ranks_option = click.option("--ranks", "each_rank", is_flag=True, help="Show each rank, not their average.")
timeout_option = click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Give up after this long. By default, wait."
)
target_argument = click.argument("target", shell_complete=complete_workers)
targets_argument = click.argument("target", nargs=-1, required=True, shell_complete=complete_workers)
optional_targets = click.argument("target", nargs=-1, shell_complete=complete_workers)


def tell(text: str) -> None:
    say(printable(text))


def reader_leaves(within: float | None) -> bool:
    """Wait that many seconds for the output's reader to go. With nothing to write, there is no other way to tell."""
    poll = select.poll()
    poll.register(sys.stdout, 0)
    return bool(poll.poll(None if within is None else 1000 * within))


def open_bus(path: str | None, timeout: float | None = None) -> "Bus":
    from busrun.bus import Bus

    return Bus(choose_bus(path), tell, timeout)


def print_snapshots(snapshots: Sequence[Snapshot], as_json: bool, each_rank: bool = False) -> None:
    from busrun.console.json_lines import snapshot_json
    from busrun.console.text import status_table

    if as_json:
        for snapshot in snapshots:
            click.echo(snapshot_json(snapshot))
    elif snapshots:
        click.echo(status_table(snapshots, each_rank))
    else:
        say("no workers to show.")


def prints_snapshots(function: Callable[..., Sequence[Snapshot]]) -> Callable[..., None]:
    """Make a command of a function that takes a connected bus and returns snapshots."""

    @bus_option
    @timeout_option
    @json_option
    @ranks_option
    @functools.wraps(function)
    def command(bus: str | None, timeout: float | None, as_json: bool, each_rank: bool, **arguments: Any) -> None:
        with open_bus(bus, timeout) as connected:
            snapshots = function(connected, timeout=timeout, **arguments)
        print_snapshots(snapshots, as_json, each_rank)

    return command
