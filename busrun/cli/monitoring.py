"""The commands that show records: live, and afterwards."""

import contextlib
import gc
import importlib.util
import io
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from busrun.cli.common import (
    LocalPath,
    Words,
    bus_option,
    json_option,
    optional_targets,
    ranks_option,
    reader_leaves,
    tell,
)
from busrun.client.commands import patterns
from busrun.console import lines
from busrun.console.json_lines import record_json
from busrun.console.merging import Merger, average_ranks, unmerged
from busrun.console.reader import BusReader
from busrun.console.text import history_table
from busrun.notices import printable
from busrun.protocol import events
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import check_known, listing
from busrun.protocol.records import Record
from busrun.transport.directory import BusLocation, choose_bus

Hear = Callable[[Sequence[events.Event]], None]

metric_option = click.option(
    "--metric", "-m", "metrics", multiple=True, metavar="GLOB", help="Only these metrics. Can be repeated."
)
tensorboard_option = click.option(
    "--tensorboard", type=LocalPath(), metavar="DIR", help="Write TensorBoard's event files there."
)


@click.command()
@optional_targets
@metric_option
@click.option("--plain", is_flag=True, help="Print lines, also in a terminal.")
@tensorboard_option
@bus_option
@json_option
@ranks_option
def monitor(
    target: Words,
    metrics: Words,
    plain: bool,
    tensorboard: Path | None,
    bus: str | None,
    as_json: bool,
    each_rank: bool,
) -> None:
    """Watch and steer workers in a live dashboard.

    Piped, or with --plain or --json, it prints the records, changes of state and commands as lines.

    \b
    Examples:
      busrun monitor
      busrun monitor trainer --metric loss --json | head
    """
    location, names = choose_bus(bus), patterns(target or "*")
    is_interactive = sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"
    as_dashboard = is_interactive and not (plain or as_json)
    if as_dashboard and not importlib.util.find_spec("textual_plot"):
        as_dashboard = False
        tell("the dashboard takes an extra: pip install 'busrun[dashboard]'. Until then, this prints lines.")
    with BusReader(location, tell) as reader:
        # The dashboard waits for a coordinator by itself, but only on a bus that exists.
        can_wait = as_dashboard and (location.connection_file.exists() or reader.offline)
        if not can_wait and (problem := check_known(target, [each.worker for each in reader.snapshots()])):
            tell(f"{problem} Waiting for it to join.")
    with _event_files(tensorboard, metrics, each_rank) as also, contextlib.suppress(KeyboardInterrupt):
        if as_dashboard:
            _show_dashboard(location, names, metrics, each_rank, also)
        else:
            render = lines.Json(metrics) if as_json else lines.Readable(sys.stdout.isatty(), each_rank, metrics)
            _print_lines(location, names, render, also)


@click.command()
@optional_targets
@metric_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@tensorboard_option
@click.option("--abandoned", is_flag=True, help="Show the records that an abort or a restart has discarded.")
@bus_option
@json_option
@ranks_option
def history(
    target: Words,
    metrics: Words,
    as_csv: bool,
    tensorboard: Path | None,
    abandoned: bool,
    bus: str | None,
    as_json: bool,
    each_rank: bool,
) -> None:
    """Print or export the records so far. Needs no coordinator.

    \b
    Examples:
      busrun history evaluator
      busrun history --csv > run.csv
    """
    if as_csv + as_json + bool(tensorboard) > 1:
        raise UsageError("give one of --csv, --json and --tensorboard.")
    location, names = choose_bus(bus), patterns(target or "*")
    with BusReader(location, tell) as reader:
        found = events.history(reader.past(names, ("records", "branch")), abandoned)
        commands = (each for each in reader.past(names, ("command",)) if isinstance(each, events.CommandEvent))
        recoveries = [f"{each.worker}: recover: {each.message}" for each in commands if each.command == "recover"]
    records = list(lines.with_metrics(found, metrics))
    # Abandoned branches overlap, and an average would hide what each one measured.
    each_rank = each_rank or (abandoned and any(each.rank for each in records))
    if not (each_rank or abandoned or as_json):
        records = average_ranks(records)
    if found and not records:
        keys = listing((key for each in found for key in each.values), most=50)
        tell(f"no metric matches {' or '.join(metrics)}. The metrics are: {keys}.")
    elif not (records or as_json):
        tell("no records to show.")
    if as_csv:
        from busrun.console.spreadsheet import write_csv

        if isinstance(sys.stdout, io.TextIOWrapper):
            # A file of data, and so the same in any locale.
            sys.stdout.reconfigure(encoding="utf-8")
        write_csv(records, sys.stdout)
    elif tensorboard and records:
        from busrun.console.tensorboard import EventFiles

        with contextlib.closing(EventFiles(tensorboard, each_rank)) as files:
            files.write(records)
        tell(f"wrote {len(records)} records. See them with: tensorboard --logdir {shlex.quote(str(tensorboard))}")
    elif records:
        click.echo("\n".join(map(record_json, records) if as_json else history_table(records, each_rank)))
    for recovery in recoveries:
        (tell if as_csv or as_json or tensorboard else click.echo)(printable(recovery))


@contextlib.contextmanager
def _event_files(directory: Path | None, metrics: Words, each_rank: bool) -> Iterator[Hear]:
    if directory is None:
        yield lambda _: None
        return
    from busrun.console.tensorboard import EventFiles

    news = unmerged if each_rank else Merger()
    with contextlib.closing(EventFiles(directory, each_rank)) as files:
        yield lambda page: files.write(
            lines.with_metrics((each for each in news(page) if isinstance(each, Record)), metrics)
        )


def _show_dashboard(location: BusLocation, target: list[str], metrics: Words, each_rank: bool, also: Hear) -> None:
    from busrun.dashboard.app import Dashboard

    # Each full collection would go through all that has been imported, and hold up the keys for a tenth of a second.
    gc.freeze()
    dashboard = Dashboard(location, target, metrics or None, each_rank, also)
    dashboard.run()
    if dashboard.feed.failure:
        raise dashboard.feed.failure
    sys.exit(dashboard.return_code)


def _print_lines(
    location: BusLocation, target: list[str], render: Callable[[list[events.Event]], Iterator[str]], also: Hear
) -> None:
    output_is_closed = threading.Event()

    def watch_output() -> None:
        reader_leaves(within=None)
        output_is_closed.set()
        reader.session.close()

    with BusReader(location, tell) as reader:
        threading.Thread(target=watch_output, daemon=True).start()
        try:
            for page in reader.follow(target):
                also(page)
                if text := "\n".join(render(page)):
                    click.echo(text)
        except BusrunError:
            if not output_is_closed.is_set():
                raise


COMMANDS = (monitor, history)
