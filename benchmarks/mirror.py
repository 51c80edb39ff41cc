"""What a mirror costs the loop, and how its upload compares with the library's own."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import fsspec
import torch
from torch import nn

import busrun
from benchmarks.harness import Row, against_first, timed

_ROUNDS = 5
_STEPS_AT_REST = 3000
_NO_CLOUD = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}
# It stands for another machine, and so gives way to the loop.
_SERVER = """
import logging, os, sys
from moto.server import ThreadedMotoServer
os.nice(10)
logging.disable()
(server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def mirror_upload() -> Iterator[Row]:
    torch.set_num_threads(1)
    with _bucket() as files, tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        at_rest, meanwhile = against_first([lambda: _step(home, None), lambda: _step(home, "s3://bench/run")], _ROUNDS)
        work = "Step of a small MLP while a checkpoint of 400 MB uploads"
        yield Row(work, meanwhile, "Without a mirror", at_rest, "1.05x", meanwhile <= 1.05 * at_rest)

        def put() -> float:
            file = max(home.glob("[0-9]*/*.pt"), key=lambda each: each.stat().st_size)
            return timed(lambda: files.put_file(str(file), "bench/plain"))

        plain, own = against_first([put, lambda: _upload(home)], _ROUNDS)
        yield Row("Upload of that checkpoint", own, "s3fs's `put`", plain, "1.2x", own <= 1.2 * plain)


@contextlib.contextmanager
def _bucket() -> Iterator[fsspec.AbstractFileSystem]:
    command, pipe = [sys.executable, "-c", _SERVER], subprocess.PIPE
    with mock.patch.dict(os.environ, _NO_CLOUD), subprocess.Popen(command, stdin=pipe, stdout=pipe) as server:
        assert server.stdout
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{int(server.stdout.readline())}"
        try:
            (files := fsspec.filesystem("s3", skip_instance_cache=True)).mkdir("bench")
            yield files
        finally:
            server.kill()


@contextlib.contextmanager
def _after_checkpoint(home: Path, mirror: str | None) -> Iterator[tuple[Callable[[], None], Callable[[], bool]]]:
    """A step, and whether the checkpoint is on its way to the bucket."""
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.rand(64, 784)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    state = {"model": model, "optimizer": optimizer, "ballast": torch.rand(100_000_000)}
    with busrun.attach(state=state, bus=False, checkpoint_dir=home, mirror=mirror, resume="never") as run:
        worker = run._inside().worker
        for _ in run.batches(range(1)):
            while worker.mirror and worker.mirror.uploading is None:
                time.sleep(0.001)
            yield step, lambda: bool(worker.mirror and worker.mirror.uploading is not None)
            # So that it writes no second one.
            raise _Measured


class _Measured(Exception):
    pass


def _step(home: Path, mirror: str | None) -> float:
    seconds: list[float] = []
    with contextlib.suppress(_Measured), _after_checkpoint(home, mirror) as (step, is_uploading):
        while is_uploading() if mirror else len(seconds) < _STEPS_AT_REST:
            seconds.append(timed(step))
    _clear(home, mirror)
    return statistics.fmean(seconds)


def _upload(home: Path) -> float:
    with contextlib.suppress(_Measured), _after_checkpoint(home, "s3://bench/run") as (_, is_uploading):
        began = time.perf_counter()
        while is_uploading():
            time.sleep(0.005)
        seconds = time.perf_counter() - began
    _clear(home, "s3://bench/run")
    return seconds


def _clear(home: Path, mirror: str | None) -> None:
    shutil.rmtree(home / "earlier-runs", ignore_errors=True)
    if mirror:
        fsspec.filesystem("s3", skip_instance_cache=True).rm(mirror, recursive=True)
