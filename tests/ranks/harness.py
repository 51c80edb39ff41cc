"""Real ranks, forked from a process that has imported torch already: a start then takes a moment, not ten seconds."""

import contextlib
import datetime
import multiprocessing
import os
import pickle
import signal
import sys

import torch
import torch.distributed as dist

from tests.support import PATIENCE, eventually, without_own_bus

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.ranks.preload"])


def _be_a_rank(stem, rank, size, group_timeout, backend, job, keywords):
    os.chdir(stem.parent)
    log = os.open(f"{stem}-{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv[1:] = []
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    # A file for the store, since torch's own listens on every interface.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=group_timeout)
    if size:
        dist.init_process_group(backend, f"file://{stem}.store", timeout, size, rank)
    with contextlib.nullcontext() if keywords.pop("own_bus", False) else without_own_bus():
        result = job(**keywords)
    stem.with_name(f"{stem.name}-{rank}.result").write_bytes(pickle.dumps(result))


class Ranks:
    def __init__(self, stem, size, group_timeout, backend, job, keywords):
        self._stem = stem
        self.processes = [
            _context.Process(target=_be_a_rank, args=(stem, rank, size, group_timeout, backend, job, keywords))
            for rank in range(size or 1)
        ]
        for process in self.processes:
            process.start()

    def output(self, rank=None):
        logs = sorted(self._stem.parent.glob(f"{self._stem.name}-{'*' if rank is None else rank}.log"))
        return "".join(log.read_text() for log in logs)

    def says(self, text, rank=None):
        eventually(lambda: text in self.output(rank) or not any(each.is_alive() for each in self.processes), repr(text))
        assert text in self.output(rank), self.output()

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def exit_codes(self):
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]

    def results(self):
        assert self.exit_codes() == [0] * len(self.processes), self.output()
        files = [self._stem.with_name(f"{self._stem.name}-{rank}.result") for rank in range(len(self.processes))]
        return [pickle.loads(file.read_bytes()) for file in files]


class Launcher(contextlib.AbstractContextManager):
    def __init__(self, directory):
        self._directory = directory
        self._started = []

    def __call__(self, size, job, group_timeout=PATIENCE, backend="gloo", **keywords):
        stem = self._directory / f"ranks{len(self._started)}"
        self._started.append(Ranks(stem, size, group_timeout, backend, job, keywords))
        return self._started[-1]

    def alone(self, job, **keywords):
        """One process, with no process group."""
        return self(0, job, **keywords)

    def __exit__(self, *_):
        for ranks in self._started:
            for rank, process in enumerate(ranks.processes):
                if process.is_alive():
                    os.kill(process.pid, signal.SIGKILL)
                process.join()
                print(f"--- rank {rank} ended with {process.exitcode}\n{ranks.output(rank)[-3000:]}")
