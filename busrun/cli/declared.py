"""Command lines made from the declarations of commands."""

from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import FieldInfo
from msgspec.structs import fields as fields_of

from busrun.bus import Bus
from busrun.cli.common import prints_snapshots, target_argument, targets_argument, tell
from busrun.protocol.arguments import Arguments
from busrun.protocol.declaration import bare_type, minimum_of, option_of
from busrun.protocol.snapshot import Snapshot


def command_for(kind: type[Arguments]) -> click.Command:
    spec, fields = kind.spec, fields_of(kind)

    @prints_snapshots
    def give(bus: Bus, **given: Any) -> list[Snapshot]:
        snapshots: list[Snapshot] = getattr(bus, spec.name)(**given)
        for snapshot in snapshots:
            if spec.notice and snapshot.rank == 0:
                tell(spec.notice.format_map(snapshot.as_dict()))
        return snapshots

    for field in reversed(fields):
        _parameter_for(field)(give)
    # Among several targets, a forgotten argument would take the last one's name for its value.
    target = target_argument if any(each.required for each in fields) else targets_argument
    return click.command(spec.name, help=f"{spec.help}\n\nExample: busrun {spec.name} {spec.example}")(target(give))


def _parameter_for(field: FieldInfo) -> Callable[[Callable[..., None]], object]:
    name, option, annotation = field.name, option_of(field.type), bare_type(field.type)
    # Any other text is converted and checked by the declaration itself.
    kind: Any = click.IntRange(min=minimum_of(field.type)) if annotation in (int, int | None) else click.STRING
    kind = click.FLOAT if annotation in (float, float | None) else kind
    if field.required:
        return click.argument(name, type=kind, metavar=option.metavar)
    flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
    if field.default is True:
        return click.option(f"{flag}/--no{flag[1:]}", default=True, help=f"{option.help}  [default: yes]")
    if field.default is False:
        return click.option(flag, is_flag=True, help=option.help)
    return click.option(
        flag, type=kind, default=field.default, show_default=True, metavar=option.metavar, help=option.help
    )
