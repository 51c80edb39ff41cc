"""torchrun for one host, with the manners of a single worker: signals reach the ranks, and their exit code comes back.

By itself it would take any signal for a shutdown, kill the ranks 30 s later, and exit with 1 and a long report.
"""

import contextlib
import logging
import os
import signal
import sys

import psutil

from busrun.protocol.settings import GRACE_VARIABLE, PREEMPTING_SIGNALS


def _pass_on(number: int, _frame: object) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        sys.exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            rank.send_signal(number)


def main(ranks: str, *command: str) -> None:
    for name in PREEMPTING_SIGNALS:
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN or name != "SIGHUP":
            signal.signal(signal.Signals[name], _pass_on)
    os.environ.setdefault(GRACE_VARIABLE, "3600")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # torchrun would put handlers of its own in the place of these.
    signal.signal = lambda number, _handler: signal.getsignal(number)  # type: ignore[assignment]
    logging.disable(logging.ERROR)
    options = {
        "--nproc-per-node": ranks,
        "--rdzv-backend": "c10d",
        "--rdzv-endpoint": "127.0.0.1:0",
        "--local-addr": "127.0.0.1",
    }
    try:
        # It fills in templates, so a user's $ has to be doubled.
        run.main(
            [
                *(f"{key}={value}" for key, value in options.items()),
                "--no-python",
                *(each.replace("$", "$$") for each in command),
            ]
        )
    except ChildFailedError as error:
        code = error.get_first_failure()[1].exitcode
        sys.exit(code if code > 0 else 128 - code)


if __name__ == "__main__":
    main(*sys.argv[1:])
