"""What a bus shows of its past, in the form in which the recorder notes it and the tests compare it."""

import json

from tests import nursery
from tests.support import cli, eventually, json_lines

VIEWS = {"history": ["history"], "abandoned": ["history", "--abandoned"], "commands": ["commands"]}
GUESTS = {"site": "worker", "ops": "operator", "fan": "viewer"}
_EXACT = "probe", "score", "weight", "sites", "samples"


def printed(bus, *words):
    done = cli(*words, "--json", "--bus", bus)
    assert done.returncode == 0, done.stderr
    return json_lines(done.stdout)


def states(processes, bus, last):
    """The journal's changes of state, up to the one to `last`."""
    monitor = processes.busrun("monitor", "--json", "--bus", bus, imported=nursery.COMMANDS)

    def so_far():
        assert monitor.poll() is None, monitor.output
        lines = [json.loads(line) for line in monitor.output.split("\n")[:-1] if line.startswith("{")]
        changes = [each for each in lines if each["kind"] == "state"]
        ends = [index for index, each in enumerate(changes) if each["state"] == last]
        return ends and changes[: ends[0] + 1]

    changes = eventually(so_far, f"a worker that is {last}")
    monitor.kill()
    return changes


def exact_records(client, target="trainer"):
    """Without the values that processors round differently."""
    return [
        [each.rank, each.step, {key: value for key, value in each.values.items() if key.startswith(_EXACT)}]
        for each in client.metrics(target)
    ]


def there(client, started, name, *states):
    """Wait for these very processes, since the journal knows earlier ones of that name."""
    pids = {each.pid for each in started.processes}

    def are_there():
        assert all(each.is_alive() for each in started.processes), started.output()
        return pids <= {each.pid for each in client.status() if each.worker == name and each.state in states}

    eventually(are_there, f"{name} to be {' or '.join(states)}")
