"""The process of a config's `[federation]`."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from busrun.client.session import Deadline, Session
from busrun.federation.federator import Federator
from busrun.federation.strategies import choose_strategy
from busrun.launch.plan import FederationCall
from busrun.notices import ERROR, say
from busrun.protocol.errors import BusrunError
from busrun.transport.directory import locate


def main() -> None:
    call = FederationCall.from_json(sys.argv.pop())
    sys.path.insert(0, str(Path(call.config).absolute().parent))
    try:
        strategy = choose_strategy(call.plan.strategy, call.plan.settings)
        with contextlib.closing(Session(locate(os.environ["BUSRUN_BUS"]), lambda _: None)) as session:
            report = Federator(session, call.target, call.plan, strategy, None, of_config=True).run(Deadline(None))
        say(report.describe())
        report.check(call.plan)
    except BusrunError as error:
        say(f"{ERROR}{error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
