"""One seeded run: a command and a fault at nearly the same moment, again and again, and then the reckoning.

The seed fixes the commands, the faults and their delays. Where exactly each one lands is up to the scheduler.
"""

import collections
import contextlib
import itertools
import os
import pickle
import random
import signal
import time
from pathlib import Path

import psutil

import busrun
from tests.chaos import jobs
from tests.support import PATIENCE, assert_identical, eventually

COMMANDS = (
    *["step", "call"] * 3,
    *["resume", "rollback"] * 2,
    *("interrupt", "checkpoint", "abort", "set", "evaluate", "skip", "pin", "unpin", "fork"),
)
GOING_BACK = ("abort", "rollback")
FAULTS = (
    *[(victim, how) for victim in ("coordinator", "trainer", "evaluator", "client") for how in ("SIGKILL", "SIGSTOP")],
    *[("coordinator", "SIGKILL"), ("trainer", "SIGTERM"), ("network", "lose requests"), ("network", "lose answers")]
    * 2,
    *[("disk", "fill"), ("trainer", "fork"), ("trainer", "nan")] * 2,
    *itertools.product(("connection file", "journal", "commands", "checkpoint"), ("delete", "damage")),
    ("locks", "delete"),
    (None, None),
)
# Past the heartbeats' patience, so that the stopped process is given up.
LONG_STOP_SECONDS = 6.5


class Storm:
    def __init__(self, seed, live, launcher, proxy, connection_file, files, long_stops):
        self._random, self._live, self._launcher = random.Random(seed), live, launcher
        self._proxy, self._file, self._long_stops = proxy, connection_file, long_stops
        self._files = files
        self.size = 2 if seed % 4 == 3 else 0
        self._workers_way = live.path if seed % 5 == 0 else connection_file
        """Those that have the directory hand their weights over in it."""
        self._workers = {}
        self._notes = {}
        """By number: what the client was told, and the trainers that may have applied it."""
        self._idles = {0}
        """What the param may be at the end."""
        self._evaluations = 0
        """How many scores `evaluate` has asked for, besides those that are due."""
        self._skips = {}
        """By round: how many batches, and what the client was told."""
        self._nans = 0
        self._forks = {}
        """By name: the result of each that has run."""
        self._last_loss = -1
        """The last round with a way back or a destroyed checkpoint, which take calls back."""

    def rage(self, rounds):
        self._revive()
        for number in range(rounds):
            if not self._is_over():
                self._make_round(number)

    def finish(self):
        Path("hurry").touch()

        def is_done():
            self._revive()
            with contextlib.suppress(busrun.BusrunError):
                self._live.client.resume("trainer", timeout=5)
            return all(self._codes(name) == {0} for name in self._workers)

        eventually(is_done, "the run to complete")
        Path("nan").unlink(missing_ok=True)
        if len(self._workers["trainer"].results()[0]["trained"]) not in self._live.steps():
            # One that ended while the coordinator was away has its last records in its own folder.
            assert "when this worker is started again" in self._workers["trainer"].output()
            self._start("trainer")

    def check(self, train_unbroken):
        results = self._workers["trainer"].results()
        trained = results[0]["trained"]
        unbroken, last_step = train_unbroken(set(trained)), len(trained)
        sure = [n for number, (n, told) in self._skips.items() if isinstance(told, list) and number > self._last_loss]
        possible = [n for n, told in self._skips.values() if isinstance(told, list) or _is_open(told)]
        # A second NaN that lands on the step which is made again has `recover` skip a batch.
        possible.append(max(self._nans - 1, 0))
        assert trained == sorted(set(trained)) and sum(sure) <= jobs.STEPS - last_step <= sum(possible)
        for result in results:
            assert_identical(result["weights"], unbroken)
            assert result["idle"] in self._idles and result["notes"] == results[0]["notes"]
        steps = [(each.step, each.rank) for each in self._live.client.metrics("trainer")]
        assert steps == [(step, rank) for step in range(1, last_step + 1) for rank in range(self.size or 1)]
        scores = self._live.client.metrics("evaluator")
        due = range(jobs.EVERY, last_step + 1, jobs.EVERY)
        assert list(dict.fromkeys(each.step for each in scores if each.step in due)) == list(due)
        assert len(scores) <= len(due) + self._evaluations + (last_step not in due)
        assert scores[-1].values == {"bias": unbroken["2.bias"].item()}
        for name, fork in self._forks.items():
            assert_identical(fork["weights"], train_unbroken(set(fork["trained"])))
            assert fork["idle"] == -1 and self._live.steps(name) == list(range(1, len(fork["trained"]) + 1))
        self._check_notes(results[0]["notes"])
        left = [each for each in Path().rglob("*") if each.is_socket() or each.name.startswith(".")]
        assert left == []

    def _make_round(self, number):
        choose, bus = self._random, self._live.client
        command, (victim, how), n = choose.choice(COMMANDS), choose.choice(FAULTS), choose.randint(1, 7)
        delay, pause, rank = choose.choice((0, 0.001, 0.003, 0.01, 0.05)), choose.uniform(0, 0.3), choose.randrange(2)
        pause = LONG_STOP_SECONDS if choose.random() < 0.2 and self._long_stops and how == "SIGSTOP" else pause
        if command == "fork" and (self.size or victim in ("coordinator", "journal")):
            # A fork would have one rank, or would find no coordinator and host one.
            command = "step"
        if how == "nan" and self._files.has_spoilt_a_checkpoint:
            # That may have been the only one with a call's changes. `recover` then holds, as it should.
            victim = how = None
        earlier = max(bus.status("trainer", timeout=PATIENCE)[0].step - n, 0)
        arguments = {
            "step": [n],
            "skip": [n],
            "call": ["note", {"number": number}],
            "set": [{"idle": number}],
            "pin": [f"pin{n % 2}"],
            "unpin": [f"pin{n % 2}"],
            "rollback": [earlier],
            "fork": [f"fork{number}", earlier, {"idle": -1}],
        }.get(command, [])
        held = self._hold() if command == "step" else None
        print(f"round {number}: {command} {arguments}, then after {delay} s {how} on {victim} for {pause:.2f} s")
        target = "evaluator" if command == "evaluate" else "trainer"
        way = self._live.path if command == "fork" else self._file
        client = self._launcher.alone(jobs.client, bus=way, command=command, arguments=[target, *arguments])
        process, trainers = client.processes[0], {self._pid()}
        while process.is_alive() and not Path(f"client-{process.pid}").exists():
            time.sleep(0.0005)
        time.sleep(delay)
        self._strike(victim, how, pause, process, rank)
        self._last_loss = number if victim == "checkpoint" or command in GOING_BACK else self._last_loss
        eventually(lambda: self._revive() or trainers.add(self._pid()) or not process.is_alive(), "the command's end")
        [told] = client.results() if process.exitcode != -signal.SIGKILL else [None]
        print(f"  told: {told if not isinstance(told, list) else 'applied'}")
        assert not (isinstance(told, str) and "timed out" in told), told
        if command == "set" and (isinstance(told, list) or _is_open(told)):
            self._idles = {number} if isinstance(told, list) else self._idles | {number}
        if command in GOING_BACK or victim == "checkpoint":
            self._idles |= set(range(number + 1))
        self._evaluations += command == "evaluate"
        if command == "skip":
            self._skips[number] = n, told
        if command == "rollback" and isinstance(told, list):
            assert {each.step for each in told} == set(arguments) and "does not match" not in told[0].reason
        if command == "fork":
            self._see_fork_through(arguments[0], told)
        if command == "call":
            self._notes[number] = told, trainers
        if held and isinstance(told, list) and told[0].pid == held.pid:
            # With several ranks, each has made them.
            assert {each.step for each in told} == {held.step + n}
            after = bus.status("trainer", timeout=PATIENCE)[0]
            assert after.pid != held.pid or after.step == held.step + n

    def _see_fork_through(self, name, told):
        def has_ended():
            # A full disk holds it.
            with contextlib.suppress(busrun.BusrunError):
                self._live.client.resume(name, timeout=5)
            here = (each.info for each in psutil.process_iter(["cmdline", "cwd"]))
            return not any(each["cwd"] == str(Path.cwd()) and "detached_fork" in str(each["cmdline"]) for each in here)

        eventually(has_ended, "the fork's end")
        if (result := Path(name, "result")).exists():
            self._forks[name] = pickle.loads(result.read_bytes())
        assert name in self._forks or not isinstance(told, list), (self._live.path / "logs" / f"{name}.log").read_text()

    def _strike(self, victim, how, pause, client, rank):
        if victim == "network":
            self._proxy.swallow(towards_coordinator=how == "lose requests")
            time.sleep(pause)
            self._proxy.cut()
        elif how in ("fork", "nan"):
            Path(how).touch()
            self._nans += how == "nan"
        elif how == "fill":
            self._files.fill_for(pause)
        elif how in ("delete", "damage"):
            self._files.harm(victim, how)
        elif victim:
            processes = {"coordinator": [self._live.coordinator], "client": [client]}.get(victim)
            processes = processes or self._workers[victim].processes
            pid = processes[rank % len(processes)].pid
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.Signals[how])
                time.sleep(pause)
                os.kill(pid, signal.SIGCONT)
            if (victim, how) == ("coordinator", "SIGKILL"):
                # Or it could still look alive to `_revive`, and be waited for in vain.
                self._live.coordinator.wait()

    def _hold(self):
        with contextlib.suppress(busrun.BusrunError):
            return self._live.client.interrupt("trainer", timeout=PATIENCE)[0]
        return None

    def _revive(self):
        if self._live.coordinator.poll() is not None:
            assert self._live.coordinator.returncode == -signal.SIGKILL, self._live.coordinator.output
            self._live.start_coordinator()
            self._live.wait_for_coordinator()
        for name in ("evaluator", "trainer"):
            if name not in self._workers or self._codes(name) - {None, 0}:
                self._start(name)

    def _start(self, name):
        if earlier := self._workers.get(name):
            codes = set(earlier.exit_codes())
            # A rank fails when another is killed. Nothing else may fail.
            assert codes <= {0, 143, -signal.SIGTERM} or -signal.SIGKILL in codes, earlier.output()
        if name == "trainer":
            options = {"bus": self._workers_way, "checkpoint_dir": self._files.checkpoints}
            started = self._launcher(self.size, jobs.trainer_as_script, **options)
        else:
            started = self._launcher.alone(jobs.evaluator, bus=self._workers_way)
        self._workers[name], pids = started, {each.pid for each in started.processes}

        def has_joined():
            assert self._codes(name) <= {None, 0}, started.output()
            return pids <= {each.pid for each in self._live.client.status(timeout=PATIENCE) if each.state != "starting"}

        eventually(has_joined, f"{name} to join")

    def _codes(self, name):
        return {each.exitcode for each in self._workers[name].processes}

    def _pid(self):
        return self._workers["trainer"].processes[0].pid

    def _is_over(self):
        return self._live.client.status("trainer", timeout=PATIENCE)[0].step > jobs.STEPS - 50

    def _check_notes(self, kept):
        lines = Path("applied").read_text().splitlines() if Path("applied").exists() else []
        applied = collections.defaultdict(list)
        for number, pid in (map(int, line.split()) for line in lines):
            applied[number].append(pid)
        for number, (told, trainers) in self._notes.items():
            counts = {1} if isinstance(told, list) else {0, 1} if _is_open(told) else {0}
            assert len(applied[number]) in counts | ({1} if "undone" in str(told) else set()), (number, told)
            assert kept.count(number) in counts | ({0} if number <= self._last_loss else set()), (number, told)
            assert set(applied[number]) <= trainers, f"command {number} was applied by a later process"


def _is_open(told):
    return told is None or any(each in str(told) for each in ("unknown", "pending"))


def assert_nothing_runs_in(directory):
    ours = {
        os.getpid(),
        *(each.pid for each in psutil.Process().children() if "multiprocessing" in str(each.cmdline())),
    }
    there = [each for each in psutil.process_iter(["cwd", "status"]) if each.info["cwd"] == str(directory)]
    assert [each for each in there if each.pid not in ours] == []
