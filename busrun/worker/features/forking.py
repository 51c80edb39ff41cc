"""A worker's part in `fork`: noting how it was started and, as a fork, going on to where it gets its values."""

import contextlib
import multiprocessing
import os
import re
import sys
from pathlib import Path

from busrun.checkpoint.claim import Claim
from busrun.checkpoint.forks import CommandLine, ForkNote, checksum_of, read_fork_note, write_note
from busrun.gate import NEVER
from busrun.protocol import arguments as commands
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.going_back import GoingBack
from busrun.worker.features.pacing import is_way_out
from busrun.worker.features.replay import CommandReplay
from busrun.worker.link.repeats import check_repeats
from busrun.worker.origin import own_files, script_file
from busrun.worker.requests import RankRequests
from busrun.worker.worker import Worker

_CHANGE_THE_BITS = re.compile(r"(OMP|MKL)_NUM_THREADS|PYTHONPATH|PYTHONHASHSEED|CUBLAS_WORKSPACE_CONFIG")
_OF_THE_PROCESS = re.compile(r"(BUSRUN|SLURM|TORCHELASTIC|MASTER|LOCAL|GROUP|CUDA)_\w+|RANK|WORLD_SIZE|PATH|HOME|PWD|_")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|DSN|WEBHOOK", re.IGNORECASE)


class Forking(Feature):
    def __init__(
        self, worker: Worker, control: Control, claim: Claim, going_back: GoingBack, replay: CommandReplay
    ) -> None:
        self._worker, self._control, self._claim = worker, control, claim
        self._going_back, self._replay = going_back, replay
        self._ahead: ForkNote | None = None
        self._first_step = 0

    def open(self) -> None:
        worker = self._worker
        if not (stored := worker.ranks.decide("the start", self._read_and_write_notes)):
            return
        note = ForkNote.model_validate_json(stored)
        if note.has_begun:
            worker.parent = note.parent
            return
        worker.tuning.check_names(note.values)
        self._ahead, self._first_step = note, worker.progress.step
        self._control.activity = f"it makes the steps of {note.parent.source} again, up to {note.parent.step}"
        if self._going_back.ended_before and self._going_back.ended_before[0] == "terminated":
            self._going_back.reopen()

    def can_begin(self, arguments: commands.Arguments) -> bool:
        return self._ahead is None or is_way_out(arguments, self._control)

    def next_due(self) -> int:
        return self._ahead.parent.step if self._ahead else NEVER

    def settle(self, requests: RankRequests) -> None:
        worker, note = self._worker, self._ahead
        if note is None or (worker.progress.step, worker.progress.epoch) < (note.parent.step, note.epoch):
            return
        if note.values:
            self._replay.set(note.values)
        worker.ranks.decide("a fork", lambda: write_note(self._claim.path, note.model_copy(update={"has_begun": True})))
        check_repeats(worker, note.parent.source, note.lineage, self._first_step)
        self._ahead, self._control.activity, worker.parent = None, None, note.parent

    def begin_finishing(self) -> bool:
        """One of a completed run's last step has none to make."""
        self._worker.parent = self._ahead.parent if self._ahead else self._worker.parent
        return False

    def _read_and_write_notes(self) -> str | None:
        # A full disk must not keep it from training, and an argument may be no text.
        with contextlib.suppress(OSError, ValueError):
            write_note(self._claim.path, _command_line(self._worker))
        return note.model_dump_json() if (note := read_fork_note(self._claim.path)) else None


def _command_line(worker: Worker) -> CommandLine:
    script, module = script_file(), getattr(sys.modules["__main__"].__spec__, "name", None)
    files = [Path(each).absolute() for each in own_files(script, None) if Path(each).is_file()]
    words = {word for each in files for word in re.findall(rb"""["'](\w+)["']""", each.read_bytes())}
    launch = worker.options.launch
    variables = {
        key: value
        for key, value in os.environ.items()
        if _CHANGE_THE_BITS.fullmatch(key)
        or f"env.{key}" in launch.config
        or (os.fsencode(key) in words and not (_OF_THE_PROCESS.fullmatch(key) or _SECRET.search(key) or "@" in value))
    }
    program = ["-m", module] if module else [str(script.absolute())] if script else []
    is_launched = worker.ranks.size > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    settings = {key: each for key, each in launch.settings.items() if key != "mirror"}
    return CommandLine(
        command=[sys.executable, *program, *sys.argv[1:]] if script else [],
        directory=str(Path.cwd()),
        variables=variables,
        ranks=worker.ranks.size if is_launched and not multiprocessing.parent_process() else None,
        note=launch.model_copy(update={"token": None, "followers": [], "fork": None, "settings": settings}),
        sources={str(each): checksum_of(each) for each in files},
    )
