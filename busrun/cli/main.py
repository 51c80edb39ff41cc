"""The group of commands. What a command needs is imported when it runs, so that each starts quickly."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from busrun.garbage import collection_paused
from busrun.notices import printable
from busrun.protocol.errors import BusrunError

_SECTIONS = {
    "Start": ("launching", "starting"),
    "Control": ("control", "federating"),
    "Watch": ("monitoring", "watching", "inspecting"),
    "Results": ("results",),
    "Weights": ("weights",),
    "Share": ("sharing",),
}
"""The modules of this package that have their `COMMANDS`."""
_HOLD = "`busrun interrupt TARGET` holds a worker until `busrun resume TARGET`"
_END = "`busrun terminate TARGET` ends its run"
_OTHER_WORDS = {
    **dict.fromkeys(("pause", "hold", "suspend"), _HOLD),
    **dict.fromkeys(("stop", "kill", "cancel"), f"{_HOLD}, and {_END}"),
    **dict.fromkeys(("continue", "unpause"), "`busrun resume TARGET` lets a held worker go on"),
    **dict.fromkeys(("start", "train"), "`busrun run FILE` starts a script or a config"),
    **dict.fromkeys(("watch", "top", "dashboard"), "`busrun monitor` is the dashboard"),
    **dict.fromkeys(("ls", "list", "ps"), "`busrun status` lists the workers, and `busrun runs` the runs"),
}


def _commands_in(sections: Iterable[str]) -> Iterator[tuple[str, click.Command]]:
    for module in (module for title in sections for module in _SECTIONS[title]):
        with collection_paused():
            commands = importlib.import_module(f"busrun.cli.{module}").COMMANDS
        # What has been imported stays to the end. Collecting it, above all at exit, is a tenth of a short command.
        gc.freeze()
        yield from ((command.name, command) for command in commands)


class _Commands(Mapping[str, click.Command]):
    """Imports no further than to the one that is asked for, so that it starts sooner."""

    def __getitem__(self, name: str) -> click.Command:
        for known, command in _commands_in(_SECTIONS):
            if known == name:
                return command
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in _commands_in(_SECTIONS))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Busrun(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in _OTHER_WORDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {_OTHER_WORDS[args[0]]}.")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A name or a worker's output that the locale cannot spell must not end a command, least of all `run`.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BusrunError as error:
            click.echo(f"Error: {printable(str(error), keep=chr(10))}", err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            # The reader has what it wanted. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except OSError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(1)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title in _SECTIONS:
            with formatter.section(title):
                formatter.write_dl([(name, each.get_short_help_str(100)) for name, each in _commands_in([title])])


@click.group(
    "busrun",
    cls=Busrun,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="busrun")
def main() -> None:
    """The remote control for PyTorch training.

    A TARGET is a worker's name or a glob such as 'site-*'. Exit codes: 0 done, 1 refused or failed, 2 bad usage or
    config, 3 timed out or no coordinator.

    Example: busrun init spirals && cd spirals && busrun run config.toml
    """
