import logging.config
import os
import re

from tests.faults import jobs


def traced(**keywords):
    os.environ["BUSRUN_LOG"] = "debug"
    logging.config.dictConfig({"version": 1})
    return jobs.train(**keywords)


def test_the_log_has_each_transition_of_each_rank(workers):
    worker = workers.held(2, traced)
    workers.bus.step("trainer", 2)
    workers.bus.terminate("trainer")
    worker.results()
    for rank in (0, 1):
        assert re.search(
            rf"trainer rank {rank}, step 2: StepsMade\(\) -> Held, Looping, Idle, Forward, Free, Live", worker.output()
        )


def test_a_stuck_or_failed_workers_report_has_its_last_transitions(workers):
    bus, worker = workers.bus, workers.held(events={3: ["no_such_function"]})
    bus.step("trainer", 2)
    assert re.search(r"The last transitions:.*step 2: StepsMade", str(bus.stack("trainer")), re.DOTALL)
    bus.resume("trainer")
    [snapshot] = bus.wait("trainer", state="failed")
    assert re.search(r"step 2: resume from .*KeyError", snapshot.traceback, re.DOTALL)
    worker.exit_codes()
    assert "StepsMade" not in worker.output()
