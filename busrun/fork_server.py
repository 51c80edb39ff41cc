"""For multiprocessing's fork server to import, so that it outlasts a signal to the whole job.

Its loader workers would otherwise count as dead. It still ends with the script, whose pipe it watches.
"""

import os
import signal

from busrun.loader_shield import preempting_signals

# The server's own code sees to SIGINT.
_before = {each: signal.signal(each, signal.SIG_IGN) for each in preempting_signals() - {signal.SIGINT}}


def _give_back() -> None:
    while _before:
        signal.signal(*_before.popitem())


os.register_at_fork(after_in_child=_give_back)
