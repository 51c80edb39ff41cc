"""Commands that move weights between workers and files."""

from pathlib import Path
from typing import Any

import click

from busrun.bus import Bus
from busrun.cli.common import (
    LocalPath,
    bus_option,
    json_option,
    prints_snapshots,
    target_argument,
    tell,
    timeout_option,
)
from busrun.cli.completion import complete_workers
from busrun.console.json_lines import json_line
from busrun.files import user_path
from busrun.protocol.lifecycle import FINISHED, LIVE
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import choose_bus


@click.command()
@click.argument("source", shell_complete=complete_workers)
@click.argument("file", type=LocalPath(dir_okay=False), required=False)
@click.option("-o", "--out", type=LocalPath(dir_okay=False), help="The same as FILE.")
@bus_option
@timeout_option
@json_option
def export(
    source: str, file: Path | None, out: Path | None, bus: str | None, timeout: float | None, as_json: bool
) -> None:
    """Write a model's weights as safetensors.

    SOURCE is a worker's name, a checkpoint, or a directory of checkpoints. A worker that has ended is read from its
    last checkpoint.

    Example: busrun export trainer model.safetensors
    """
    from busrun.checkpoint.exports import weights_in_checkpoint, write_safetensors
    from busrun.checkpoint.manifest import MANIFEST, entries_in

    destination = out or file
    if destination is None:
        raise click.UsageError("name the file to write, as in: busrun export trainer model.safetensors")
    path = user_path(source)
    is_saved = "/" in source or (path / MANIFEST).exists() or entries_in(path)
    found = path if is_saved else _fetch(source, bus, timeout)
    write_safetensors(weights_in_checkpoint(found) if isinstance(found, Path) else found, destination)
    origin = str(found) if isinstance(found, Path) else source
    click.echo(
        json_line({"file": str(destination), "source": origin}) if as_json else f"Wrote {destination}, from {origin}."
    )


def _fetch(name: str, bus: str | None, timeout: float | None) -> Path | dict[str, Any]:
    """A worker's weights, or the place of its checkpoint."""
    location = choose_bus(bus)
    directory = location.directory
    if directory and directory.checkpoints(name).is_dir() and not directory.has_coordinator():
        return directory.checkpoints(name)
    with Bus(location, tell, timeout) as connected:
        for snapshot in connected.status(name, timeout=timeout):
            ended_early = snapshot.worker == name and snapshot.state not in LIVE | FINISHED
            if ended_early and snapshot.checkpoint and Path(snapshot.checkpoint).exists():
                return Path(snapshot.checkpoint).parent
        return connected.weights(name, timeout=timeout)


@click.command()
@target_argument
@click.argument("file", type=LocalPath(exists=True, dir_okay=False))
@prints_snapshots
def load(bus: Bus, target: str, file: Path, timeout: float | None) -> list[Snapshot]:
    """Replace a live model's weights with those in a safetensors file.

    Example: busrun load trainer model.safetensors
    """
    from busrun.checkpoint.exports import read_safetensors

    return bus.load_weights(target, read_safetensors(file), timeout=timeout)


COMMANDS = (export, load)
