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
from busrun.cli.trackers import Export, mlflow_option, wandb_option
from busrun.client.commands import patterns
from busrun.client.session import Deadline
from busrun.console import lines
from busrun.console.merging import Merger, unmerged
from busrun.console.text import history_table
from busrun.history.reader import BusReader, choose_columns
from busrun.notices import printable
from busrun.protocol import events
from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.names import check_known
from busrun.protocol.records import Record
from busrun.transport.directory import BusLocation, choose_bus, locate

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
@click.option("--compare", type=LocalPath(), multiple=True, metavar="RUN", help="Draw that run too. Can be repeated.")
@tensorboard_option
@mlflow_option
@wandb_option
@bus_option
@json_option
@ranks_option
def monitor(
    target: Words,
    metrics: Words,
    plain: bool,
    compare: tuple[Path, ...],
    tensorboard: Path | None,
    mlflow: str | None,
    wandb: str | None,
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
    if compare and not as_dashboard:
        raise UsageError("--compare is for the dashboard, which needs a terminal. `busrun runs` compares in a table.")
    with BusReader(location, tell) as reader:
        # The dashboard waits for a coordinator by itself, but only on a bus that exists.
        can_wait = as_dashboard and (location.connection_file.exists() or reader.offline())
        if not can_wait and (problem := check_known(target, [each.worker for each in reader.snapshots()])):
            tell(f"{problem} Waiting for it to join.")
    export = Export(location, names, choose_columns(metrics or None), each_rank, {"mlflow": mlflow, "wandb": wandb})
    with _event_files(tensorboard, metrics, each_rank) as also, contextlib.suppress(KeyboardInterrupt):
        if as_dashboard:
            _show_dashboard(export, metrics, compare, also)
        else:
            render = lines.Json(metrics) if as_json else lines.Readable(sys.stdout.isatty(), each_rank, metrics)
            with export.meanwhile(tell):
                _print_lines(location, names, render, also)


@click.command()
@optional_targets
@metric_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--from", "first_step", type=click.IntRange(min=0), metavar="STEP", help="From this step on.")
@click.option("--to", "last_step", type=click.IntRange(min=0), metavar="STEP", help="Up to this step, and with it.")
@tensorboard_option
@mlflow_option
@wandb_option
@click.option("--abandoned", is_flag=True, help="Show the records that an abort or a restart has discarded.")
@bus_option
@json_option
@ranks_option
def history(
    target: Words,
    metrics: Words,
    as_csv: bool,
    first_step: int | None,
    last_step: int | None,
    tensorboard: Path | None,
    mlflow: str | None,
    wandb: str | None,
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
    is_tracked = mlflow is not None or wandb is not None
    if as_csv + as_json + bool(tensorboard) + is_tracked > 1:
        raise UsageError("give one of --csv, --json, --tensorboard, and --mlflow or --wandb.")
    if is_tracked and abandoned:
        raise UsageError("a tracker gets the current history. Leave out --abandoned.")
    location, names = choose_bus(bus), patterns(target or "*")
    wanted = choose_columns(metrics or None, first_step, last_step)
    with BusReader(location, tell) as reader:
        if is_tracked:
            reader.check_known(names)
            if metrics and (problem := reader.history(names, wanted, Deadline(None)).describe_no_match()):
                raise UsageError(problem)
            Export(location, names, wanted, each_rank, {"mlflow": mlflow, "wandb": wandb}).once()
            return
        commands = (each for each in reader.past(names, ("command",)) if isinstance(each, events.CommandEvent))
        recoveries = [f"{each.worker}: recover: {each.message}" for each in commands if each.command == "recover"]
        found = reader.history(names, wanted, Deadline(None))
    table = found.table(abandoned)
    # Abandoned branches overlap, and an average would hide what each one measured.
    each_rank = each_rank or (abandoned and any(rank for _, rank in table.sources))
    records = (table if each_rank or abandoned or as_json else table.over_ranks()).records()
    if problem := found.describe_no_match():
        tell(problem)
    elif not (table.columns or as_json):
        tell("no records to show.")
    if as_csv:
        from busrun.console.spreadsheet import write_csv

        if isinstance(sys.stdout, io.TextIOWrapper):
            # A file of data, and so the same in any locale.
            sys.stdout.reconfigure(encoding="utf-8")
        write_csv(records, list(table.columns), sys.stdout)
    elif tensorboard and table.columns:
        from busrun.console.tensorboard import EventFiles

        with contextlib.closing(EventFiles(tensorboard, each_rank)) as files:
            count = files.write(records)
        tell(f"wrote {count} records. See them with: tensorboard --logdir {shlex.quote(str(tensorboard))}")
    elif as_json:
        from busrun.history.json_text import json_text

        for text in json_text(table):
            click.echo(text, nl=False)
    elif table.columns:
        click.echo("\n".join(history_table(list(records), each_rank)))
    for recovery in recoveries:
        (tell if as_csv or as_json or tensorboard else click.echo)(printable(recovery))


@contextlib.contextmanager
def _event_files(directory: Path | None, metrics: Words, each_rank: bool) -> Iterator[Hear | None]:
    if directory is None:
        yield None
        return
    from busrun.console.tensorboard import EventFiles

    news = unmerged if each_rank else Merger()
    with contextlib.closing(EventFiles(directory, each_rank)) as files:

        def write(page: Sequence[events.Event]) -> None:
            files.write(lines.with_metrics((each for each in news(page) if isinstance(each, Record)), metrics))

        yield write


def _show_dashboard(export: Export, metrics: Words, compare: Sequence[Path], also: Hear | None) -> None:
    from busrun.dashboard.board import Board
    from busrun.dashboard.feed import Feed
    from busrun.results.summary import find_run

    others = {each.name or str(each): locate(find_run(each).path) for each in compare}
    with contextlib.closing(Feed(export.location, export.target, Board(export.each_rank), also)) as feed:
        # A long history arrives while Textual is imported.
        feed.start()
        from busrun.dashboard.app import Dashboard

        # Each full collection would go through all that has been imported, and hold up the keys for 0.1 s.
        gc.freeze()
        dashboard = Dashboard(feed, metrics or None, others)
        with export.meanwhile(dashboard.failures.append):
            dashboard.run()
    if failure := next((each.failure for each in dashboard.feeds if each.failure), None):
        raise failure
    sys.exit(dashboard.return_code)


def _print_lines(
    location: BusLocation, target: list[str], render: Callable[[list[events.Event]], Iterator[str]], also: Hear | None
) -> None:
    output_is_closed = threading.Event()

    def watch_output() -> None:
        reader_leaves(within=None)
        output_is_closed.set()
        reader.session.close()

    with BusReader(location, tell) as reader:
        threading.Thread(target=watch_output, daemon=True).start()
        try:
            for page in reader.events(target).follow():
                if also:
                    also(page)
                if text := "\n".join(render(page)):
                    click.echo(text)
        except BusrunError as error:
            if output_is_closed.is_set():
                return
            has_ended = (
                reader.offline() and (known := reader.standing(["*"])) and not any(x.state in LIVE for x in known)
            )
            if not (isinstance(error, NoCoordinator) and has_ended):
                raise


COMMANDS = (monitor, history)
