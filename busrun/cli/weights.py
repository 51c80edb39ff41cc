"""Commands that move weights between workers and files."""

import re
from pathlib import Path
from typing import Any

import click

from busrun.bus import Bus
from busrun.checkpoint.manifest import BEST, MANIFEST, directory_with, entries_in, find_pin, pins_in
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
from busrun.console import saved
from busrun.console.json_lines import json_line
from busrun.files import user_path
from busrun.history.reader import BusReader
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.lifecycle import FINISHED, LIVE
from busrun.protocol.messages import PeftAdapter
from busrun.protocol.names import NAME_PATTERN, check_known, matches
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import choose_bus

Fetched = tuple[dict[str, Any], PeftAdapter | None]


@click.command()
@click.argument("source", shell_complete=complete_workers)
@click.argument("file", type=LocalPath(), required=False)
@click.option("-o", "--out", type=LocalPath(), help="The same as FILE.")
@click.option("--at", metavar="STEP", help="The label or the step of one of the worker's checkpoints, or `best`.")
@bus_option
@timeout_option
@json_option
def export(
    source: str,
    file: Path | None,
    out: Path | None,
    at: str | None,
    bus: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Write a model's weights as safetensors.

    SOURCE is a worker's name, a pin's label, a checkpoint, or a directory of checkpoints. A worker that has ended is
    read from its last checkpoint. For a model with a PEFT adapter, name a folder, which gets PEFT's own two files.

    Example: busrun export trainer model.safetensors
    """
    from busrun.checkpoint.exports import Export, weights_in_checkpoint

    destination = out or file
    if destination is None:
        raise click.UsageError("name the file to write, as in: busrun export trainer model.safetensors")
    path = user_path(source)
    is_saved = "/" in source or (path / MANIFEST).exists() or entries_in(path)
    if at is not None:
        found: Path | Fetched = _checkpoint_at(at, [path] if is_saved else _directories(bus, source))
    else:
        found = path if is_saved else _pinned(source, bus) or _fetch(source, bus, timeout)
    files = (weights_in_checkpoint(found) if isinstance(found, Path) else Export(*found)).write(destination)
    origin = str(found) if isinstance(found, Path) else source
    click.echo(
        json_line({"file": str(files[0]), "source": origin})
        if as_json
        else f"Wrote {' and '.join(map(str, files))}, from {origin}."
    )


def _directories(bus: str | None, target: str) -> list[Path]:
    location = choose_bus(bus)
    with BusReader(location, tell) as reader:
        snapshots = reader.snapshots()
    if problem := check_known([target], [each.worker for each in snapshots]):
        raise BusrunError(problem)
    return [
        home for each in snapshots if matches(each.worker, [target]) and (home := saved.directory_of(each, location))
    ]


def _pinned(label: str, bus: str | None) -> Path | None:
    """Unless a worker has that name."""
    location = choose_bus(bus)
    homes = {each.name: each for each in location.directory.checkpoints("").glob("*")} if location.directory else {}
    pinned = [] if label in homes else [each for each in homes.values() if each.is_dir() and label in pins_in(each)]
    return _checkpoint_at(label, pinned) if pinned else None


def _checkpoint_at(place: str, directories: list[Path]) -> Path:
    if len(directories) != 1:
        problem = "several workers have it. Name one" if directories else "the worker's are not on this machine"
        raise BusrunError(f"cannot choose the checkpoint {place}: {problem}.")
    if place == BEST and BEST not in pins_in(directories[0]) and (directories[0] / BEST).is_dir():
        return directories[0] / BEST
    if not place.isdecimal():
        return find_pin(directories[0], place).path
    if int(place) not in (by_step := {each.step: each.path for each in entries_in(directories[0])}):
        raise BusrunError(f"there is no checkpoint at step {place}; there are ones at: {', '.join(map(str, by_step))}.")
    return by_step[int(place)]


def _fetch(name: str, bus: str | None, timeout: float | None) -> Path | Fetched:
    """A worker's weights, or the place of its checkpoint."""
    location = choose_bus(bus)
    directory = location.directory
    if directory and directory.checkpoints(name).is_dir() and not directory.has_coordinator():
        return directory.checkpoints(name)
    with Bus(location, tell, timeout) as connected:
        for snapshot in connected.status(name, timeout=timeout):
            ended_early = snapshot.worker == name and snapshot.state not in LIVE | FINISHED
            if ended_early and (home := directory_with(snapshot.checkpoint)):
                return home
        return connected._weights(name, timeout)


@click.command()
@target_argument
@click.argument("file")
@prints_snapshots
def load(bus: Bus, target: str, file: str, timeout: float | None) -> list[Snapshot]:
    """Replace a live model's weights with those in a safetensors file.

    In place of FILE it takes a folder with a PEFT adapter, or the label of one of the worker's pins.

    Example: busrun load trainer model.safetensors
    """
    from busrun.checkpoint.exports import file_in, read_safetensors, weights_in_checkpoint

    if (path := file_in(user_path(file)) or user_path(file)).is_file():
        return bus.load_weights(target, read_safetensors(path), timeout=timeout)
    homes = _directories(str(bus._session.bus), target) if re.fullmatch(NAME_PATTERN, file) else []
    if not (pinned := [each for each in homes if file in pins_in(each)]):
        raise UsageError(f"the file {file} does not exist, and {target} has no pin with that label.")
    return bus.load_weights(target, weights_in_checkpoint(_checkpoint_at(file, pinned)).weights, timeout=timeout)


COMMANDS = (export, load)
