"""Commands that let other machines and people onto a bus."""

import contextlib
from pathlib import Path

import click

from busrun.cli.common import LocalPath, Words, bus_option, json_option, tell
from busrun.client.session import Deadline, Session
from busrun.console.json_lines import json_line
from busrun.protocol.access import INVITED, Access
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Rekey
from busrun.transport.directory import BusDirectory, choose_bus, locate


@click.command()
@click.argument("name")
@click.option("--role", type=click.Choice(INVITED), required=True, help="What the holder may do.")
@click.option("--follows", multiple=True, metavar="TRAINER", help="Let a worker score this trainer. Can be repeated.")
@click.option("--address", metavar="HOST:PORT", help="Where the holder connects to.  [default: the coordinator's own]")
@click.option("--out", type=LocalPath(dir_okay=False), required=True, help="The file to write.")
@bus_option
@json_option
def invite(
    name: str, role: Access, follows: Words, address: str | None, out: Path, bus: str | None, as_json: bool
) -> None:
    """Write a connection file with a key of its own.

    A worker may work under NAME, an operator may watch and command, and a viewer may only watch. A worker gets the
    weights of no trainer but those that --follows names.

    Example: busrun invite site-1 --role worker --address login.cluster:5555 --out site-1.json
    """
    from busrun.transport import invitations

    directory = _own_directory(bus)
    file = invitations.invite(directory, name, role, address, out, follows)
    _tell_coordinator(directory)
    if address is None and file.address.startswith("tcp://127."):
        tell(
            f"{file.address} serves this host only. For another, start the coordinator with --bind, or give --address."
        )
    fields = {"name": name, "role": role, "follows": list(follows), "address": file.address, "file": str(out)}
    click.echo(json_line(fields) if as_json else f"Wrote {out}. Its holder uses it with --bus or $BUSRUN_BUS.")


@click.command()
@click.argument("name")
@bus_option
@json_option
def revoke(name: str, bus: str | None, as_json: bool) -> None:
    """Take an invitation back, also from those who are connected with it.

    Example: busrun revoke site-1
    """
    from busrun.transport import invitations

    directory = _own_directory(bus)
    invitations.revoke(directory, name)
    _tell_coordinator(directory)
    click.echo(json_line({"name": name, "revoked": True}) if as_json else f"Revoked {name}.")


def _own_directory(bus: str | None) -> BusDirectory:
    location = choose_bus(bus)
    if location.directory is None or not location.directory.keys.exists():
        raise BusrunError(f"{location} is not the directory of a bus. Only a bus's owner invites and revokes, there.")
    return location.directory


def _tell_coordinator(directory: BusDirectory) -> None:
    """One that starts later reads the list by itself."""
    if directory.has_coordinator():
        with contextlib.closing(Session(locate(directory.path), tell)) as session:
            session.ask(Rekey(), Deadline(None))


COMMANDS = (invite, revoke)
