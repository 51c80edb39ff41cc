"""A script that trains several times, in stages or folds. Each is a run of its own, and all are on one bus."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import structs

from busrun.adapters import call_sites
from busrun.distributed.roll_call import decided_by_rank_0
from busrun.files import write_atomically
from busrun.notices import say, warn
from busrun.protocol.lifecycle import FINISHED
from busrun.protocol.names import stage_name
from busrun.state.registry import Registry
from busrun.worker.options import Options
from busrun.worker.script_end import at_script_end
from busrun.worker.session import Session

_AFTER = "after"
"""In a later stage's checkpoint directory: which run of the stage before it follows on."""
_IN_ORDER = (
    "this call is taken for the finished stage {}, which comes next, though it has other lines or loop variables than "
    "that had. If the script has passed over that stage, give each its own name= and checkpoint_dir=."
)


@dataclasses.dataclass
class _Script:
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How many stages have had each name and each directory."""
    with_bus: Options | None = None
    """Of the stage that has opened the script's own bus."""
    last: "Stage | None" = None
    directories: list[str | None] = dataclasses.field(default_factory=list)
    """Of each stage's checkpoints."""
    has_continued_one: bool = False
    """A stage was two calls, where a fork's script may make just one."""


_scripts: dict[int, _Script] = {}
"""By process."""


class Stage:
    def __init__(self, options: Options, registry: Registry, asks_to_resume: bool, numbers: list[int] | None) -> None:
        """It is given its `numbers` where each has a new process."""
        self._script = script = _this_script()
        before, script.last = script.last, self
        # On a bus that is given anew, it is another job.
        self._bus = str(options.bus)
        before = before if before and before._bus == self._bus else None
        self._run, self._was_stopped = "", False
        self.follows_untried_one = bool(before and before._fails_again)
        """Then this process lacks what that had changed before it failed."""
        self._keys = _keys_of(options)
        layers = (each for module in registry.modules.values() for each in module.modules())
        self._layers = weakref.WeakValueDictionary({id(each): each for each in layers if list(each.parameters(False))})
        is_again = asks_to_resume and before and before._was_stopped and before._keys == self._keys
        self._follows: str = before._run if before and not is_again else ""
        self._options, self._numbers = options, numbers or count_stage(options, is_new=not is_again)
        script.has_continued_one |= bool(is_again)
        self.knows_earlier_ones = not script.has_continued_one and max(numbers or [1]) == 1
        self._goes_on = before and any(key in before._layers for key in self._layers)
        self._is_counted_here = not (numbers or is_again)
        self._note = call_sites.note_of_caller()
        self._directory: Path | None = None
        self._failure: str | None = None
        """In an earlier process."""
        self._fails_again: bool = False

    def open(self, with_own_bus: Callable[[Options], Options], open_session: Callable[[Options], Session]) -> Session:
        options, shared = _numbered(self._options, self._numbers), self._script.with_bus
        if shared and (options.wants_own_bus or options.bus == shared.bus):
            options = structs.replace(options, bus=shared.bus, own_bus=shared.own_bus)
        options = with_own_bus(options)
        if self._is_counted_here and options.resume != "never" and options.checkpoint_directory():
            options = self._pass_over_stages(options)
        options = structs.replace(options, earlier_stages=tuple(self._script.directories))
        self._directory = own = options.checkpoint_directory()
        self._script.directories.append(str(own) if own else None)
        # With a name or a directory of its own, it may be another job of a sweep.
        directory = own if self._goes_on or not _is_first(self._options, self._numbers) else None
        if directory and decided_by_rank_0(lambda: "stale" if self._is_stale(directory / _AFTER) else None):
            options = structs.replace(options, resume="never")
        note = call_sites.read_note(own) if own and options.resume != "never" else None
        self._failure, session = note.failure if note else None, open_session(options)
        if options.own_bus:
            options.own_bus.is_shared, self._script.with_bus = True, options
        if session.worker.ranks.leads:
            if own:
                call_sites.write_note(own, self._note)
            if options.name != self._options.name and options.bus:
                say(f"the script trains once more, as the worker {options.name}.")
            if directory and self._follows:
                with contextlib.suppress(OSError):
                    write_atomically(directory / _AFTER, self._follows.encode())
        return session

    def note_end(self, session: Session, is_tried_again: bool) -> None:
        ending, worker = session.control.ending, session.worker
        self._was_stopped = bool(ending and (ending.command or ending.state == "preempted"))
        if worker.ranks.leads:
            run = f"{worker.recorder.run_id()} at step {worker.progress.step}"
            self._run = self._failure if self._failure and self._fails_again else run
            if self._directory and is_tried_again:
                call_sites.write_note(self._directory, self._note.replace(failure=self._run))
            if self._directory and ending and ending.state in FINISHED:
                call_sites.write_note(self._directory, self._note.replace(run=self._run))

    def repeat_failure(self, opened: Options) -> bool:
        """Whether an earlier process has gone on from this attempt to one that did not fail.

        The caller then fails it at once, and that one is continued.
        """
        directories = (self._later(opened, count).checkpoint_directory() for count in itertools.count(1))
        notes = (call_sites.read_note(each) if each else None for each in directories)
        if self._failure is not None:
            self._fails_again = next(each for each in notes if not (each and each.failure)) is not None
        return self._fails_again

    def has_later_one(self, opened: Options) -> bool:
        directory = self._later(opened, 1).checkpoint_directory()
        return bool(directory and directory.is_dir())

    def _later(self, this: Options, count: int) -> Options:
        options = _numbered(self._options, [each + count for each in self._numbers])
        return structs.replace(options, bus=this.bus, own_bus=this.own_bus) if this.own_bus else options

    def _pass_over_stages(self, next_in_order: Options) -> Options:
        """Those that an earlier process has trained, and that the script has left out this time."""
        after = functools.partial(self._later, next_in_order)

        def decide() -> str:
            directories = (after(count).checkpoint_directory() for count in itertools.count())
            stored = itertools.takewhile(lambda each: each and each.is_dir(), directories)
            notes = [call_sites.read_note(each) for each in filter(None, stored)]
            count = call_sites.stages_to_pass(self._note.site, notes)
            if notes and (due := notes[0]) and due.run and not count and due.site != self._note.site:
                warn(_IN_ORDER.format(next_in_order.name))
            return json.dumps([count, last.run if count and (last := notes[count - 1]) else None])

        count, follows = json.loads(str(decided_by_rank_0(decide)))
        if not count:
            return next_in_order
        self._script.directories += [str(after(each).checkpoint_directory()) for each in range(count)]
        self._script.counts.update(self._keys * count)
        options, self._follows = after(count), follows or ""
        self._numbers = [each + count for each in self._numbers]
        return options

    def _is_stale(self, note: Path) -> bool:
        """Its checkpoints are from before the stage before it was started over, or continued."""
        with contextlib.suppress(OSError):
            return bool(self._follows) and note.read_bytes() != self._follows.encode()
        return False


def _numbered(options: Options, numbers: Sequence[int]) -> Options:
    """With the name and the checkpoint directory of that stage."""
    (by_name, *by_directory), name, directory = numbers, options.name, options.settings.checkpoint_dir
    if (fork := options.launch.fork) and by_name <= len(fork.earlier_stages):
        # It only gives the script what its source's stage had ended with, and is no worker on the bus.
        settings = options.settings.replace(checkpoint_dir=fork.earlier_stages[by_name - 1])
        return structs.replace(options, bus=None, settings=settings)
    if fork:
        by_name -= len(fork.earlier_stages)
        by_directory = [by_name]
    if by_name > 1:
        options = structs.replace(options, name=stage_name(name, by_name))
    if directory and by_directory[0] > 1:
        inner = str(Path(directory, f"stage{by_directory[0]}"))
        options = structs.replace(options, settings=options.settings.replace(checkpoint_dir=inner))
    return options


def _is_first(options: Options, numbers: Sequence[int]) -> bool:
    """In its checkpoint directory, or else of its name. A fork's own stages begin with the forked one."""
    fork = options.launch.fork
    return numbers[0] <= len(fork.earlier_stages) + 1 if fork else numbers[-1] == 1


def count_stage(options: Options, is_new: bool = True) -> list[int]:
    """Its number among the stages of its name and, if it has one, of its checkpoint directory."""
    counts, keys = _this_script().counts, _keys_of(options)
    counts.update(keys if is_new else [])
    return [counts[key] for key in keys]


def _keys_of(options: Options) -> list[str]:
    directory = options.settings.checkpoint_dir
    return [f"name {options.name} on {options.bus}", *([f"directory {directory}"] if directory else [])]


def _this_script() -> _Script:
    key = os.getpid()

    def end(error: BaseException | None) -> None:
        if (options := _scripts.pop(key).with_bus) and (bus := options.own_bus):
            bus.is_shared = False
            bus.close(is_finished=bus.is_finished and error is None)

    if key not in _scripts:
        _scripts[key] = _Script()
        at_script_end(end)
    return _scripts[key]
