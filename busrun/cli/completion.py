"""Workers' names for the shell's Tab key."""

import contextlib
import io

import click

from busrun.protocol.errors import BusrunError
from busrun.transport.directory import choose_bus


def complete_workers(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    """Never a word on the terminal, and no wait for a coordinator that is known to be down."""
    from busrun.client.session import Deadline, Session
    from busrun.protocol.messages import Status

    with contextlib.suppress(BusrunError, OSError), contextlib.redirect_stderr(io.StringIO()):
        bus = choose_bus(context.params.get("bus"))
        if bus.directory is None or bus.directory.has_coordinator():
            with contextlib.closing(Session(bus, lambda _: None)) as session:
                snapshots = session.ask(Status(target=["*"]), Deadline(0)).snapshots
            return sorted({each.worker for each in snapshots if each.worker.startswith(begun)})
    return []
