"""The launcher of a fork whose caller does not stay. It tells the caller in one line of JSON that it has started."""

import json
import os
import sys

from busrun.console.progress import LineView
from busrun.launch.forking import prepare_fork
from busrun.launch.supervisor import Supervisor
from busrun.protocol.arguments import ForkRequest
from busrun.protocol.errors import BusrunError
from busrun.transport.directory import locate


def main() -> None:
    bus, request = locate(sys.argv[1]), ForkRequest.from_json(sys.argv[2])
    # The caller's end must not wait for this process's. The fork's own output goes to its log.
    with os.fdopen(os.dup(1), "w") as caller, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        try:
            plan = prepare_fork(bus, request)
        except BusrunError as error:
            json.dump(str(error), caller)
            return
        json.dump(None, caller)
    assert bus.directory
    supervisor = Supervisor(bus, bus.directory, shows_all_output=False)
    sys.exit(supervisor.run([plan], lambda: LineView("", as_json=False), None, "auto"))
