"""`busrun verify`: run a script briefly, start it again from a checkpoint on the way, and compare step by step."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from busrun.checkpoint.manifest import entries_in
from busrun.launch.mirror import mirror
from busrun.launch.processes import describe_exit
from busrun.notices import WARNINGS_VARIABLE, say
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import listing
from busrun.protocol.settings import LAUNCH_VARIABLE, LaunchNote, Probe


class Fingerprints(NamedTuple):
    pieces: Mapping[str, int]
    unregistered: Sequence[str]


Trace = Mapping[int, Fingerprints]
"""By step."""

BATCH = "the batch"


@dataclass(frozen=True)
class Verdict:
    matches: bool
    text: str
    restart_step: int
    step: int
    """The last step compared, or the first that differs."""
    differing: list[str]


def verify(script: Path, arguments: Sequence[str], epoch_steps: int) -> Verdict:
    if not script.is_file():
        raise UsageError(f"there is no script {script}.")
    command = [sys.executable, str(script.absolute()), *arguments]
    # After the first epoch's last batch, and in the middle of the second, when closing code has run once.
    save_at = [1, epoch_steps, epoch_steps + (epoch_steps + 1) // 2]
    with tempfile.TemporaryDirectory(prefix="busrun-verify-") as name:
        first = Path(name, "unbroken")
        say(f"running {script} unbroken, with each epoch cut to {epoch_steps} steps ...")
        unbroken = _run(command, first, epoch_steps, save_at)
        steps = [each for each in save_at if each < max(unbroken, default=0)]
        usable = [entry for entry in entries_in(first / "checkpoints") if entry.step in steps]
        if not usable:
            raise BusrunError(
                f"{script} made fewer than 2 training steps inside `with busrun.attach(...)`, "
                "so there is nothing to compare."
            )
        verdicts = []
        for restart in reversed(usable[-2:]):
            say(f"starting it again from step {restart.step} ...")
            second = Path(name, str(restart.step), "restarted")
            shutil.copytree(restart.path, second / "checkpoints" / restart.path.name)
            verdicts.append(compare(unbroken, _run(command, second, epoch_steps, []), restart.step))
            shutil.rmtree(second)
            if not verdicts[-1].matches:
                return verdicts[-1]
        return verdicts[0]


def compare(unbroken: Trace, restarted: Trace, restart_step: int) -> Verdict:
    last = max([*unbroken, *restarted])
    for step in range(restart_step, last + 1):
        one, other = unbroken.get(step), restarted.get(step)
        if one is None or other is None:
            differing, is_unregistered = ["the number of steps"], False
        else:
            # The batch of the step before the restart was not loaded again.
            names = [name for name in {**one.pieces, **other.pieces} if (name, step) != (BATCH, restart_step)]
            differing = [name for name in names if one.pieces.get(name) != other.pieces.get(name)]
            is_unregistered = bool(differing) and differing[0] in (*one.unregistered, *other.unregistered)
        if differing:
            others = f" Also different there: {', '.join(differing[1:])}." if differing[1:] else ""
            text = (
                f"The runs differ. After a restart from step {restart_step}, "
                f"the first difference is at step {step}, in {differing[0]}."
            )
            advice = _advice(differing[0], is_unregistered)
            return Verdict(False, f"{text}{others}\n{advice}", restart_step, step, differing)
    text = (
        f"The runs match: after a restart from step {restart_step}, "
        f"every piece of state is bit-identical through step {last}."
    )
    return Verdict(True, text, restart_step, last, [])


def _advice(piece: str, is_unregistered: bool) -> str:
    if is_unregistered:
        return "Add it to state= in busrun.attach."
    if piece == BATCH:
        return "The data depends on something that a restart does not repeat. Seed whatever builds or splits it."
    return (
        "The step depends on something that a restart does not restore. Look for a counter, a module or a random "
        "generator that is missing from state=, or for an operation that is not deterministic."
    )


def _run(command: list[str], scratch: Path, epoch_steps: int, save_at: list[int]) -> Trace:
    trace, warnings, workplace = scratch / "trace.jsonl", scratch / "warnings.jsonl", scratch / "work"
    linked = mirror(Path.cwd(), workplace)
    if linked and save_at:
        say(f"these are too large to copy, so what the script writes there is real: {listing(linked, most=5)}")
    # The script's own checkpoints would push out those that are to be restarted from.
    only_ours = {"checkpoint_dir": str(scratch / "checkpoints"), "checkpoint_every": None, "keep": 1000}
    note = LaunchNote(
        settings={**only_ours, "start_interrupted": False},
        probe=Probe(trace=str(trace), epoch_steps=epoch_steps, steps=3 * epoch_steps + 2, save_at=save_at),
    )
    environment = {**os.environ, LAUNCH_VARIABLE: note.model_dump_json(), WARNINGS_VARIABLE: str(warnings)}
    environment.pop("BUSRUN_BUS", None)
    done = subprocess.run(
        command,
        cwd=workplace,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if done.returncode:
        lines = done.stdout.decode(errors="replace").splitlines()
        raise BusrunError("\n".join([f"the {scratch.name} run {describe_exit(done.returncode)}:", *lines[-30:]]))
    for text in _json_lines(warnings):
        say(text)
    return {each["step"]: Fingerprints(each["pieces"], each["unregistered"]) for each in _json_lines(trace)}


def _json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
