"""The runs of `busrun verify`: each is a process that is kept from the user's files, and leaves a trace."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from busrun.launch import chance, confine
from busrun.launch.plan import WorkerPlan
from busrun.launch.processes import describe_exit, end_descendants
from busrun.launch.scratch_copy import copy_or_link
from busrun.notices import WARNINGS_VARIABLE, say
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing
from busrun.protocol.probing import AFTER_THE_BLOCK, ENDED_EARLY, GAVE_UP, LIVE, STOPS, TRACES, Kind, Look, Place, Stop
from busrun.protocol.settings import LAUNCH_VARIABLE, Probe

Guard = Literal["overlay", "landlock", "none"]

# Far from the seeds that scripts choose, and further apart than there are ranks.
_FIRST_SEED, _SEED_STEP = 1_900_000_000, 100_000
_SHOWN_LINES, _COMPARED_LINES = 30, 1000
_DENIALS = ("Permission denied", "Read-only file system", "Value too large for defined", "cross-device", "be opened")


@dataclass(frozen=True)
class Trial:
    trace: list[Look]
    """Of all ranks together."""
    failure: str | None
    has_given_up: bool
    has_ended_early: bool


def choose_guard(scratch: Path, is_required: bool) -> Guard:
    refusals = []
    guards: tuple[Guard, ...] = "overlay", "landlock"
    for guard in guards:
        done = subprocess.run(_confined(guard, scratch, []), capture_output=True, text=True, check=False)
        for name in (LIVE, confine.WORK):
            remove(scratch / name)
        if not done.returncode:
            return guard
        refusals.append(done.stderr.strip())
    if is_required:
        raise BusrunError(
            f"nothing here can keep the script from changing your files ({'; '.join(dict.fromkeys(refusals))}). "
            "With --unguarded it runs in a copy of this directory, and what it writes elsewhere is real."
        )
    return "none"


def remove(path: Path) -> None:
    """An overlay leaves a directory that its owner may not enter, and so may a script."""
    for parent, names, _ in os.walk(path):
        for each in (Path(parent, name) for name in names):
            if not each.is_symlink():
                each.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


class Trials:
    """All runs use the same paths, since a script may carry those in its variables."""

    def __init__(self, plan: WorkerPlan, scratch: Path, guard: Guard) -> None:
        self._plan, self._scratch, self._guard = plan, scratch, guard
        self._said: set[str] = set()
        (scratch / "site").mkdir(exist_ok=True)
        shutil.copy(chance.__file__, scratch / "site" / "sitecustomize.py")

    def run(self, probe: Probe, stop: Stop | None, seed: int, hurries: bool = False) -> Trial:
        """From that stop of the last run that made some, or from the start."""
        scratch, traces = self._scratch, self._scratch / TRACES
        self._lay_out(stop, probe.makes_stops)
        workplace = Path.cwd() if self._guard == "overlay" else self._copy_of(Path.cwd())
        with (scratch / "output").open("wb") as output:
            try:
                code = subprocess.call(
                    _confined(self._guard, scratch, self._command()),
                    cwd=workplace,
                    env=self._environment(probe, seed) | {"PWD": str(workplace), chance.HURRY_VARIABLE: "1" * hurries},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            finally:
                end_descendants()
        for line in _lines_of(traces / "warnings"):
            self._say_once(json.loads(line))
        lines = _lines_of(scratch / "output")
        trace = read_trace(traces)
        if trace and AFTER_THE_BLOCK in lines:
            trace.append(_printed(trace[-1], lines))
        failure = self._explain(code, lines[-_SHOWN_LINES:]) if code else None
        return Trial(trace, failure, (traces / GAVE_UP).exists(), (traces / ENDED_EARLY).exists())

    def _lay_out(self, stop: Stop | None, makes_stops: bool) -> None:
        scratch = self._scratch
        for name in (LIVE, TRACES, confine.WORK, *[STOPS] * makes_stops):
            remove(scratch / name)
        for name in (TRACES, STOPS):
            (scratch / name).mkdir(exist_ok=True)
        if stop:
            command = ["/bin/cp", "-a", str(scratch / STOPS / stop), str(scratch / LIVE)]
            if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
                raise BusrunError(f"cannot copy what the script has written: {done.stderr.strip()[-500:]}")
            return
        (scratch / LIVE / "tmp").mkdir(parents=True)
        if self._guard != "overlay" and (linked := copy_or_link(Path.cwd(), self._copy_of(Path.cwd()))):
            fate = "what the script writes there is real" if self._guard == "none" else "the script cannot write there"
            self._say_once(f"these are too large to copy, so {fate}: {listing(linked, most=5)}")

    def _copy_of(self, path: Path) -> Path:
        return self._scratch / confine.FILES / path.relative_to(Path.cwd())

    def _command(self) -> list[str]:
        python, script, *arguments = self._plan.command
        # Its copy, so that what it writes beside itself goes there too.
        if self._guard != "overlay" and Path(os.path.normpath(script)).is_relative_to(Path.cwd()):
            copy = self._copy_of(Path(os.path.normpath(script)))
            script = str(copy) if copy.exists() else script
        return dataclasses.replace(self._plan, command=[python, script, *arguments]).command_line

    def _environment(self, probe: Probe, seed: int) -> dict[str, str]:
        plan, scratch = self._plan, self._scratch
        # The script's own checkpoints would take the place of those that are to be restarted from.
        settings = {**plan.note.settings, "checkpoint_every": None, "keep": 1, "start_interrupted": False}
        alone = {"settings": settings, "probe": probe, "followers": [], "federation": None}
        environment = {key: value for key, value in os.environ.items() if key != "BUSRUN_BUS"} | plan.variables
        return environment | {
            LAUNCH_VARIABLE: plan.note.replace(**alone).to_json(),
            WARNINGS_VARIABLE: str(scratch / TRACES / "warnings"),
            chance.SEED_VARIABLE: str(_FIRST_SEED + seed * _SEED_STEP),
            # The order of a set is a matter of seeds too.
            "PYTHONHASHSEED": environment.get("PYTHONHASHSEED", str(seed + 1)),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch / "site"), environment.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            **({} if self._guard == "overlay" else {"TMPDIR": str(scratch / LIVE / "tmp")}),
        }

    def _explain(self, code: int, lines: list[str]) -> str:
        text = "\n".join([f"{describe_exit(code)}:", *lines])
        if self._guard != "none" and any(each in text for each in _DENIALS):
            text += (
                "\nIf that is a write, busrun verify has refused it, since it could not keep it from your files. "
                "Have the script write under this directory, by a relative path."
            )
        return text

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)


def read_trace(directory: Path) -> list[Look]:
    ranks = sorted(directory.glob("*.jsonl"), key=lambda path: int(path.stem))
    return merge([[Look.from_json(line) for line in _lines_of(path)] for path in ranks])


def merge(ranks: list[list[Look]]) -> list[Look]:
    """Ranks look at the same safe points. The values of all but the first get their rank into their names."""
    merged = []
    for first, *others in zip(*ranks, strict=False):
        values, bare, unsaved = dict(first.values), dict(first.as_if_bare), dict(first.unsaved)
        for rank, look in enumerate(others, 1):
            values |= {f"{name} on rank {rank}": value for name, value in look.values.items()}
            bare |= {f"{name} on rank {rank}": value for name, value in look.as_if_bare.items()}
            unsaved |= {f"{name} on rank {rank}": what for name, what in look.unsaved.items() if name not in unsaved}
        merged.append(first.replace(values=values, as_if_bare=bare, unsaved=unsaved))
    return merged


def _printed(last: Look, lines: list[str]) -> Look:
    """What the script has printed after its last block."""
    after = lines[len(lines) - lines[::-1].index(AFTER_THE_BLOCK) :]
    values: dict[str, tuple[Kind, int]] = {
        f"line {number} of the output after the block": ("carried", hash(line))
        for number, line in enumerate(after[:_COMPARED_LINES], 1)
    }
    return Look(place=Place(last.place.block + 1, True, *last.place[2:]), values=values)


def _confined(guard: Guard, scratch: Path, command: list[str]) -> list[str]:
    return command if guard == "none" else [sys.executable, "-I", "-S", confine.__file__, guard, str(scratch), *command]


def _lines_of(path: Path) -> list[str]:
    return [each.decode(errors="replace") for each in path.read_bytes().splitlines()] if path.exists() else []
