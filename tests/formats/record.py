"""Records what a release stores. In a checkout whose busrun/ is that release's:

    PYTHONPATH=$PWD .venv/bin/python -m tests.formats.record COMMIT

Each sample is a working directory, and has in expected.json what the same run gives when nothing breaks it.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

import busrun
from tests.formats import jobs
from tests.formats.reading import GUESTS, VIEWS, exact_records, printed, states, there
from tests.ranks.harness import Launcher
from tests.support import ROOT, LiveBus, Processes, cli, eventually

# Checkpoints and journals name the directory that they were written in.
SCRATCH = Path("/tmp/busrun-formats")
KEPT = "bus", "output", "state.bytes", "invitations", "README.md"
KILLED = "loop", "ddp", "fsdp", "ignite", "monai", "lightning", "transformers"
# By step. The first is inside the checkpoint of step 7, and the others only in since.json.
SETS = {3: {"shift": 3.0, "lr": 1 / 16}, 8: {"scale": 2.0}, 9: {"lr": 1 / 8}}
KEYS_NOTE = "These keys were made for the tests and guard nothing. They are public: use them for no real bus.\n"


class Stage:
    def __init__(self, live, ranks):
        self.live, self.bus, self.ranks = live, live.client, ranks

    def held(self, job, name="trainer", seed=0, **keywords):
        keywords |= {"bus": self.live.path, "name": name, "start_interrupted": True, "keep": 1}
        started = jobs.start(self.ranks, job, seed, **keywords)
        there(self.bus, started, name, "interrupted")
        return started

    def step_to(self, step):
        self.bus.step("trainer", step - self.bus.status("trainer")[0].step)

    def steer(self, checkpoint, sets=SETS):
        """Up to step 11, where it holds."""
        for step in sorted({*sets, 7, 11}):
            self.step_to(step)
            if step in sets:
                self.bus.set("trainer", SETS[step])
            if step == 7 and checkpoint:
                self.bus.checkpoint("trainer")

    def finish(self, started):
        self.bus.resume("trainer")
        return {"results": started.results(), "records": exact_records(self.bus)}

    def kill(self, started, name="trainer"):
        for process in started.processes:
            process.kill()
        started.exit_codes()
        eventually(lambda: all(each.state in ("lost", "failed") for each in self.bus.status(name)))

    def judge(self, **keywords):
        started = jobs.start(self.ranks, "judge", bus=self.live.path, **keywords)
        there(self.bus, started, "judge", "waiting")
        return started

    def close_journal(self):
        """So that SQLite folds its log in, which is far larger than the journal."""
        self.live.coordinator.terminate()
        self.live.coordinator.ends()


@contextlib.contextmanager
def staged(name):
    directory = SCRATCH / name
    directory.mkdir(parents=True)
    with contextlib.chdir(directory), Processes(directory) as processes, Launcher(directory) as ranks:
        stage = Stage(LiveBus(processes, directory / "bus"), ranks)
        with stage.bus:
            yield stage
        stage.close_journal()


@functools.cache
def unbroken(job, sets=tuple(SETS)):
    with staged(f"unbroken-{job}-{len(sets)}") as stage:
        judge = job == "judged" and stage.judge()
        started = stage.held(job)
        stage.steer(checkpoint=False, sets=sets)
        expected = stage.finish(started)
        if judge:
            judge.results()
            expected["scores"] = exact_records(stage.bus, "judge")
        return expected


def killed(stage, job, **keywords):
    started = stage.held(job, **keywords)
    stage.steer(checkpoint=True)
    stage.kill(started)
    return unbroken(job)


def trainer(stage):
    """Its bytes are from before the last `set`, while the scheduler has a step to come."""
    return killed(stage, "trainer", save_at=9) | {"from_bytes": unbroken("trainer", sets=(3, 8))["results"]}


def terminated(stage):
    started = stage.held("loop")
    stage.steer(checkpoint=True)
    stage.bus.terminate("trainer", checkpoint=False)
    started.results()
    return unbroken("loop")


def waiting(stage):
    """The judge has scored steps 1 to 3, and is killed while it scores step 4."""
    judge, started = stage.judge(stuck_at=4), stage.held("judged")
    stage.steer(checkpoint=True)
    folder = stage.live.path / "checkpoints" / "trainer"
    eventually(lambda: stage.bus.status("judge")[0].weights_step == 4)
    eventually(lambda: (best := stage.bus.status("trainer")[0].best) and best.step == 3)
    eventually(lambda: len(list(folder.glob("waiting/step-*/label.json"))) == 8)
    eventually(lambda: len(list(stage.live.path.glob("weights/*"))) == 8)
    # The answer comes after the last of the weights has been offered.
    stage.bus.weights("trainer")
    stage.kill(started)
    stage.kill(judge, "judge")
    return unbroken("judged")


def journal(stage):
    """Steps 8 to 11 are aborted, steps 8 and 9 are then lost in a kill, and the restart is terminated at step 8."""
    started = stage.held("loop")
    stage.steer(checkpoint=True)
    stage.bus.abort("trainer")
    stage.step_to(9)
    with contextlib.suppress(busrun.BusrunError):
        stage.bus.set("trainer", {"unknown": 1})
    stage.kill(started)
    started = stage.held("loop")
    stage.step_to(8)
    stage.bus.terminate("trainer")
    started.results()
    shown = {view: printed(stage.live.path, *words) for view, words in VIEWS.items()}
    shown["states"] = states(stage.live.processes, stage.live.path, "terminated")
    # The abort has undone the later sets.
    return shown | unbroken("loop", sets=(3,))


def federation(stage, strategy):
    """In round 2, site-0 is preempted at step 6. Site-1 has handed in its update, and is killed with the federation."""
    first, second = stage.held("loop", "site-0", preempted_in=6), stage.held("loop", "site-1", seed=1)
    federator = jobs.start(stage.ranks, "federate", bus=stage.live.path, strategy=strategy)
    assert first.exit_codes() == [128 + signal.SIGTERM]
    eventually(lambda: (each := stage.bus.status("site-1")[0]) and (each.step, each.state) == (8, "waiting"))
    eventually(lambda: list(stage.live.path.glob("checkpoints/federation/updates/*")))
    stage.kill(federator, "federation")
    stage.kill(second, "site-1")
    with staged(f"unbroken-{strategy}") as calm:
        calm.held("loop", "site-0"), calm.held("loop", "site-1", seed=1)
        calm.bus.federate("site-*", **jobs.ROUNDS[strategy])
        return {
            "model": jobs.listed(load_file(calm.live.path / "federation.safetensors")),
            "records": {name: exact_records(calm.bus, name) for name in ("site-0", "site-1", "federation")},
        }


def keys(stage):
    Path("invitations").mkdir()
    for name, role in {**GUESTS, "revoked": "operator"}.items():
        printed(stage.live.path, "invite", name, "--role", role, "--out", f"invitations/{name}.json")
    assert cli("revoke", "revoked", "--bus", stage.live.path).returncode == 0
    Path("README.md").write_text(KEYS_NOTE)


SAMPLES = {
    **{job: functools.partial(killed, job=job) for job in KILLED},
    **{strategy: functools.partial(federation, strategy=strategy) for strategy in jobs.ROUNDS},
    "trainer": trainer,
    "best": functools.partial(killed, job="stopping"),
    "terminated": terminated,
    "waiting": waiting,
    "journal": journal,
    "keys": keys,
}


def record(name, target):
    with staged(name) as stage:
        expected = SAMPLES[name](stage)
    # A coordinator makes the keys that it lacks, so only one sample needs any.
    left_out = ["lock", "*.lock", *(["journal.sqlite"] if name == "keys" else ["keys.json", "bus.json"])]
    target.mkdir()
    for source in (SCRATCH / name / each for each in KEPT):
        if source.is_dir():
            shutil.copytree(source, target / source.name, symlinks=True, ignore=shutil.ignore_patterns(*left_out))
        elif source.exists():
            shutil.copy(source, target)
    if expected:
        (target / "expected.json").write_text(_by_lines(expected))


def _by_lines(expected):
    def spelt(value):
        rows = isinstance(value, list) and ",\n".join(f"    {json.dumps(each)}" for each in value)
        return f"[\n{rows}\n  ]" if rows else json.dumps(value)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {spelt(value)}" for key, value in expected.items()) + "\n}\n"


def main(release):
    if os.environ.get("PYTHONPATH") != str(ROOT):
        sys.exit(f"Set PYTHONPATH={ROOT}, so that each process has this checkout's busrun.")
    if subprocess.run(["git", "diff", "--quiet", release, "--", "busrun"], cwd=ROOT, check=False).returncode:
        sys.exit(f"busrun/ is not that of {release}.")
    folder = Path(__file__).parent / release
    if there_already := [str(each) for each in (folder, SCRATCH) if each.exists()]:
        sys.exit(f"Nothing is overwritten, and these exist: {', '.join(there_already)}")
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    folder.mkdir()
    for name in SAMPLES:
        record(name, folder / name)
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main(*sys.argv[1:])
