"""Starting a fork from this machine, and waiting until it runs."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from busrun.client.session import Deadline, Session
from busrun.helper_process import helper_command
from busrun.notices import ERROR, PREFIX, BusrunWarning, printable, warn
from busrun.protocol.arguments import ForkRequest
from busrun.protocol.errors import BusrunError, NoCoordinator, TimedOut
from busrun.protocol.lifecycle import FINISHED, LIVE
from busrun.protocol.messages import Status
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusLocation

_POLL_SECONDS = 0.1
_BEGUN = (LIVE | FINISHED) - {"starting"}
_NOTICE = re.compile(rf"^{PREFIX}(0: {BusrunWarning.__name__}:)?(.*)", re.MULTILINE)


def start_fork(
    bus: BusLocation, request: ForkRequest, deadline: Deadline, tell: Callable[[str], None]
) -> list[Snapshot]:
    """Its launcher hosts a coordinator if there is none, and outlives this process."""
    command = helper_command("busrun.launch.detached_fork", bus, request.to_json())
    log = bus.directory.log(request.name) if bus.directory else Path(os.devnull)
    logged_before = log.stat().st_size if log.exists() else 0

    def notices() -> list[tuple[bool, str]]:
        """Each with whether it is a warning."""
        text = log.read_bytes()[logged_before:].decode(errors="replace") if log.exists() else ""
        return [(bool(category), printable(each.strip())) for category, each in _NOTICE.findall(text)]

    launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True)
    threading.Thread(target=launcher.wait, name="busrun-fork", daemon=True).start()
    assert launcher.stdout
    with launcher.stdout as answer:
        if refusal := json.loads(answer.read() or '"its launcher has failed"'):
            raise BusrunError(refusal)
    with contextlib.closing(Session(bus, lambda _: None)) as session:
        told = None
        while deadline.left() != 0:
            is_over, ranks = launcher.returncode is not None, _ranks_of(session, request.name)
            has_begun = ranks and all(each.parent and each.state in _BEGUN for each in ranks)
            if has_begun or (is_over and launcher.returncode == 0):
                # Its caller does not see its output, and has to hear if it may be another run than its source.
                for is_warning, text in notices():
                    (warn if is_warning else tell)(f"the fork {request.name}: {text}")
                return ranks
            if is_over:
                causes = [each.removeprefix(ERROR) for _, each in notices() if each.startswith(ERROR)]
                cause = next(iter([*causes, *(each.reason for each in ranks if each.reason)]), "it has failed")
                raise BusrunError(f"the fork {request.name} has ended before it ran: {cause.rstrip('.')}. See {log}.")
            if ranks and ranks[0].state == "running" and (reason := ranks[0].reason) and reason != told:
                tell(f"{request.name}: {(told := reason)}")
            time.sleep(_POLL_SECONDS)
    raise TimedOut(f"the fork {request.name} does not run after {deadline.timeout:g} s. It goes on starting.")


def _ranks_of(session: Session, name: str) -> list[Snapshot]:
    with contextlib.suppress(NoCoordinator):
        return [each for each in session.ask(Status(target=["*"]), Deadline(1.0)).snapshots if each.worker == name]
    return []
