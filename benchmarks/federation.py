"""Rounds with no training, so that only the bus and the averaging count."""

import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import busrun
from benchmarks.harness import Row, from_afar, live_bus, process, spaced

FLOWER = "flwr==1.42.0"
ROUNDS = 6

_FEDERATE = """
import sys, busrun, busrun.federation.federator
with busrun.connect(sys.argv[1]) as bus:
    print(flush=True)
    input()
    bus.federate("site-*", int(sys.argv[2]), 1, samples_per_step=1, site_checkpoints=sys.argv[3] == "True")
    print(flush=True)
    input()
"""


def federated_round() -> Iterator[Row]:
    flower = _flower_round()
    cases = (
        ("Round of 2 sites and 100 MB, over sockets", True, False),
        ("The same with no checkpoints on the sites", False, False),
        ("The first with sites that share the bus directory", True, True),
    )
    for work, checkpoints, is_beside in cases:
        with _federation(2, 100, ROUNDS, checkpoints, is_beside) as (bus, federator):
            _finish(federator)
            ours = _round_seconds(bus)
        yield Row(work, ours, "Flower", flower, "0.33x", 3 * ours <= flower)


def federation_memory() -> Iterator[Row]:
    for sites in (2, 12):
        with _federation(sites, 100, 3) as (_, federator):
            servers = [
                each
                for each in psutil.Process().children()
                if each.pid == federator.pid or "coordinator" in each.cmdline()
            ]
            idle = sum(each.memory_info().rss for each in servers)
            _finish(federator)
            extra = sum(map(_peak_memory, servers)) - idle
        work = f"Memory of coordinator and federation above idle, {sites} sites"
        yield Row(work, extra, "The model", 1e8, "4x", extra <= 4e8, unit="bytes")


def command_during_rounds() -> Iterator[Row]:
    with _federation(2, 100, 1000) as (bus, federator):
        idle = spaced(lambda: bus.set("site-0", {"unused": 1}))
        _begin(federator)
        bus.wait("federation", step=1)
        busy = spaced(lambda: bus.set("site-0", {"unused": 1}))
    yield Row("Command to a site during those rounds", busy, "The same on an idle bus", idle, "20 ms", busy <= 0.02)


def huge_model() -> Iterator[Row]:
    seconds = []
    for megabytes in (100, 2200):
        with _federation(1, megabytes, 3, checkpoints=False) as (bus, federator):
            _finish(federator)
            seconds.append(_round_seconds(bus))
            crossed = min(record.values["bytes"] for record in bus.metrics("federation")) / 2
    work = "Round of 1 site and 2.2 GB"
    yield Row(work, seconds[1], "22 rounds of 100 MB", 22 * seconds[0], "Over 2 GiB crosses", crossed > 2**31)


@contextlib.contextmanager
def _federation(
    sites: int, megabytes: int, rounds: int, checkpoints: bool = True, is_beside: bool = False
) -> Iterator[tuple[busrun.Bus, "subprocess.Popen[str]"]]:
    """The federating process is idle until it is told to begin."""
    with live_bus() as (directory, bus), contextlib.ExitStack() as stack:
        names = [f"site-{index}" for index in range(sites)]
        for name in names:
            stack.enter_context(
                process(
                    "-m",
                    "benchmarks.trainer",
                    str(directory if is_beside else from_afar(directory)),
                    "site",
                    str(megabytes),
                    name,
                )
            )
        bus.wait(names, state="interrupted")
        command = [sys.executable, "-c", _FEDERATE, str(directory), str(rounds), str(checkpoints)]
        pipe = subprocess.PIPE
        federator = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        )
        stack.callback(federator.kill)
        _hear(federator)
        yield bus, federator


def _hear(federator: "subprocess.Popen[str]") -> None:
    if not (federator.stdout and federator.stdout.readline()):
        raise RuntimeError("the federating process has failed")


def _begin(federator: "subprocess.Popen[str]") -> None:
    print(file=federator.stdin, flush=True)


def _finish(federator: "subprocess.Popen[str]") -> None:
    _begin(federator)
    _hear(federator)


def _round_seconds(bus: busrun.Bus) -> float:
    """From one round's end to the next, which includes the federation's checkpoint."""
    ends = [record.time for record in bus.metrics("federation")]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def _peak_memory(server: psutil.Process) -> int:
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def _flower_round() -> float:
    home = Path("build", "flower").absolute()
    if not (home / FLOWER).exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin" / "pip", "install", "--quiet", FLOWER], check=True, capture_output=True)
        (home / FLOWER).touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_HOME": str(home / "home")}
    with contextlib.ExitStack() as stack:

        def start(role: str) -> "subprocess.Popen[bytes]":
            script = Path(__file__).with_name("flower_peer.py")
            command = [str(home / "bin" / "python"), "-P", str(script), role, str(port), "100", str(ROUNDS)]
            peer = subprocess.Popen(command, env=os.environ | quiet, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            stack.enter_context(peer)
            stack.callback(peer.kill)
            return peer

        server = start("server")
        while server.poll() is None and not psutil.Process(server.pid).net_connections():
            time.sleep(0.05)
        start("client"), start("client")
        return float(statistics.median(json.loads(server.communicate(timeout=600)[0].splitlines()[-1])))
