"""`busrun init` and `busrun adopt`."""

import difflib
import io
import os
import shlex
import sys
import tokenize
from pathlib import Path

import click

from busrun.cli.common import LocalPath, Words
from busrun.files import write_atomically
from busrun.notices import printable, say
from busrun.protocol.errors import BusrunError, UsageError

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
    click.echo("  python train.py    # or, with an evaluator beside it: busrun run config.toml")
    click.echo("  busrun monitor     # in a second terminal, in that directory")


@click.command()
@click.argument("script", type=LocalPath())
@click.option("--write", is_flag=True, help="Apply the diff.")
@click.option("--line", "lines", multiple=True, metavar="N", help="The line of the loop that trains, or FILE:N.")
@click.option("--bus", hidden=True, expose_value=False)
def adopt(script: Path, write: bool, lines: Words) -> None:
    """Print the few lines that put a script on a bus. It runs none of the script.

    Example: busrun adopt train.py --write
    """
    from busrun.adopting.plan import adopt as plan
    from busrun.adopting.sources import read_sources

    places = [each.rpartition(":") for each in lines]
    if wrong := [each for each, (*_, number) in zip(lines, places, strict=True) if not number.isdecimal()]:
        raise UsageError(f"--line takes a line's number, or FILE:NUMBER, not {wrong[0]!r}.")
    changed = plan(read_sources(script), [(Path(file) if file else None, int(number)) for file, _, number in places])
    for source, content in changed.items():
        _show_diff(source.path, source.content, content)
    if write:
        _write({source.path: content for source, content in changed.items()})
    name = shlex.quote(printable(str(script)))
    done = ("Written." if write else "Add --write to apply this.") if changed else f"{name} uses busrun already."
    say(f"{done} Then check that it resumes exactly: busrun verify {name}")


def _show_diff(path: Path, before: bytes, after: bytes) -> None:
    name = os.fsencode(path)
    diff = difflib.diff_bytes(difflib.unified_diff, before.splitlines(True), after.splitlines(True), name, name)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(before).readline)
    for line in diff:
        line += b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"
        if sys.stdout.isatty():
            text = printable(line.decode(encoding, errors="replace").rstrip("\r\n"), keep="\t")
            click.secho(text, fg={"+": "green", "-": "red"}.get(text[:1]))
        else:
            # As it is, for `patch`.
            click.echo(line, nl=False)


def _write(contents: dict[Path, bytes]) -> None:
    if locked := [each for each in contents if not os.access(each, os.W_OK)]:
        raise BusrunError(f"{locked[0]} is read-only, so nothing was written.")
    for path, content in contents.items():
        target = path.resolve()
        try:
            mode = target.stat().st_mode
            write_atomically(target, content)
            target.chmod(mode)
        except OSError as error:
            raise BusrunError(f"cannot write {path}: {error.strerror}. It is as it was.") from None


COMMANDS = (adopt, init)
