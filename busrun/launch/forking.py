"""`fork`: giving a new worker its source's checkpoints and history, and a command line to start it with."""

import collections
import contextlib
import itertools
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from busrun.checkpoint.forks import CommandLine, ForkNote, checksum_of, read_command_line, read_fork_note, write_note
from busrun.checkpoint.lines import LINE, Route, present_line, read_reach
from busrun.checkpoint.manifest import EARLIER_BESTS, STAGE, entries_in, read_manifest
from busrun.checkpoint.since import read_since, write_since
from busrun.checkpoint.stage_note import read_stage_note
from busrun.checkpoint.waiting import SCORES, WAITING
from busrun.console.saved import directory_of
from busrun.files import link
from busrun.history.reader import BusReader
from busrun.launch.plan import WorkerPlan
from busrun.notices import say
from busrun.protocol.arguments import ForkRequest
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import BranchEvent, RecordsEvent
from busrun.protocol.lifecycle import FINISHED, LIVE
from busrun.protocol.messages import Records, Score
from busrun.protocol.names import new_id, stage_name, unknown_worker
from busrun.protocol.records import Mark, lies_within, pack_rows, unpack_rows
from busrun.protocol.settings import FORK_VARIABLE, ForkPlace
from busrun.protocol.snapshot import Parent, Snapshot
from busrun.transport.directory import OWN_FILES, BusDirectory, BusLocation
from busrun.transport.spill import Segment, write_segment

_BATCHES_IN_A_SEGMENT = 64


def prepare_fork(bus: BusLocation, request: ForkRequest) -> WorkerPlan:
    """A refusal changes nothing. One that was cut off is continued."""
    if bus.directory is None:
        raise BusrunError(
            f"a fork starts beside its source's checkpoints, so give it the bus directory, and not {bus}."
        )
    try:
        with BusReader(bus, say) as reader:
            workers = {each.worker: each for each in reader.standing(["*"]) if each.rank == 0}
            source, home = _source_in(workers, bus, request.source)
            is_on_bus = home == bus.directory.checkpoints(source.worker)
            directory = home.with_name(request.name if is_on_bus else f"{home.name}-{request.name}")
            line = _checked(read_command_line(home))
            if not _is_continued(_last_stage_of(request.name, workers), directory, request):
                _copy_run(reader, bus.directory, source, home, directory, request, line.earlier_stages)
    except OSError as error:
        raise BusrunError(f"cannot fork {request.source}: {error}.") from None
    except BusrunError as error:
        raise type(error)(f"cannot fork {request.source}: {str(error).rstrip('.')}.") from None
    earlier = [str(_earlier_stage(directory, number)) for number in range(len(line.earlier_stages))]
    others = (each for name, each in workers.items() if name.partition("-stage")[0] != request.name)
    place = ForkPlace(
        name=request.name,
        bus=str(bus.directory.path),
        checkpoint_dir=str(directory),
        has_company=any(each.role == "trainer" and each.state not in FINISHED for each in others),
        earlier_stages=earlier,
    )
    variables = line.variables | {"BUSRUN_NAME": request.name, FORK_VARIABLE: place.to_json()}
    note = line.note.replace(fork=place)
    return WorkerPlan(
        request.name, "trainer", line.command, note, variables, ranks=line.ranks, directory=line.directory
    )


def _source_in(workers: dict[str, Snapshot], bus: BusLocation, name: str) -> tuple[Snapshot, Path]:
    if (source := workers.get(name)) is None:
        raise BusrunError(unknown_worker(name, workers))
    if source.role != "trainer" or source.round is not None:
        raise BusrunError("only a trainer that is no site of a federation can be forked")
    if (home := directory_of(source, bus)) is None:
        raise BusrunError(f"its checkpoints are not to be found here. Fork it on {source.host}, once it has one")
    return source, home


def _checked(line: CommandLine) -> CommandLine:
    if not line.command:
        raise BusrunError("it was not started as a script, so there is no command to start the fork with")
    for path in map(Path, (line.command[0], line.directory, *line.sources)):
        if not path.exists():
            raise BusrunError(f"{path} is gone. Put it back")
        if str(path) in line.sources and checksum_of(path) != line.sources[str(path)]:
            raise BusrunError(f"{path} has changed since it was started, so the fork would be another run. Undo that")
    return line


def _last_stage_of(name: str, workers: dict[str, Snapshot]) -> Snapshot | None:
    later = itertools.takewhile(workers.__contains__, (stage_name(name, number) for number in itertools.count(2)))
    return workers.get([name, *later][-1])


def _is_continued(namesake: Snapshot | None, directory: Path, request: ForkRequest) -> bool:
    """One that has ended before it had its values is made anew."""
    note = read_fork_note(directory)
    if note and not (namesake and namesake.state in LIVE | FINISHED):
        if not note.has_begun:
            return False
        is_same = (note.parent.source, note.values) == (request.source, request.values)
        if is_same and request.at in (None, note.at, note.parent.step):
            return True
    if namesake or directory.exists():
        raise BusrunError(f"the name {request.name} is taken. Choose another")
    return False


def _copy_run(
    reader: BusReader,
    bus: BusDirectory,
    source: Snapshot,
    home: Path,
    directory: Path,
    request: ForkRequest,
    earlier_stages: Sequence[str | None],
) -> None:
    # A killed worker's snapshot may be behind its last checkpoint.
    since, last_step = read_since(home), max(source.step, entries_in(home)[-1].step)
    reach = read_reach(home, present_line(home, last_step, since))
    route = reach.route_with_commands(last_step) if request.at is None else reach.route_to(request.at)
    if request.values and source.state == "completed" and route.step == last_step:
        raise BusrunError("it has completed, so no step is left for those values. Fork it --at an earlier step")
    judges = [each.worker for each in reader.snapshots() if each.follows == source.worker]
    events = list(reader.past([source.worker, *judges], ("records", "branch")))
    branches = [each for each in events if isinstance(each, BranchEvent) and each.worker == source.worker]
    lineage = route.line.lineage or [
        mark for each in branches[-1:] for mark in (*each.ancestors, Mark(each.branch, 2**63 - 1))
    ]
    batches = [each for each in events if isinstance(each, RecordsEvent) and lies_within(each.basis, None, lineage)]
    # From now, it has the commands of this very step too.
    kept = route.line.since.up_to(route.step + (request.at is None), route.serial)
    partial = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(mode=0o700)
        first_step = _link_checkpoints(home, route, partial)
        for number, stage in enumerate(earlier_stages):
            if stage:
                _link_end_of_stage(Path(stage), _earlier_stage(partial, number))
        _copy_stage_note(home, partial)
        write_since(partial, kept.replace(terminated=None), may_use_spare=False)
        parent, epoch = Parent(source=source.worker, step=route.step), source.epoch if request.at is None else 0
        scores = [
            Score(evaluator=each.worker, step=record.step, basis=each.basis, values=record.values)
            for each in batches
            for record in (each.records() if each.worker in judges else ())
            if each.basis and first_step <= record.step <= route.step
        ]
        note = ForkNote(
            parent=parent, epoch=epoch, at=request.at, values=request.values, scores=scores, lineage=lineage
        )
        write_note(partial, note)
        fork = source.replace(worker=request.name, state="starting", reason=None, checkpoint=None)
        _copy_history([each for each in batches if each.worker == source.worker], first_step, fork, bus)
        with contextlib.suppress(FileNotFoundError):
            own = (bus.fork_files(each) / OWN_FILES for each in (source.worker, request.name))
            shutil.copytree(next(own), next(own), dirs_exist_ok=True)
        shutil.rmtree(directory, ignore_errors=True)
        partial.rename(directory)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _link_checkpoints(home: Path, route: Route, target: Path) -> int:
    """No file of a checkpoint is ever written twice, so the two can share them. Returns the newest one's step."""
    start = Path(route.start)
    for name in route.checkpoints():
        folder = start if name == start.name else home / name
        try:
            shutil.copytree(folder, target / name, copy_function=link, ignore=shutil.ignore_patterns(LINE))
        except OSError:
            shutil.rmtree(target / name, ignore_errors=True)
            # The source may have pruned it meanwhile.
            if folder == start:
                raise
    with contextlib.suppress(FileNotFoundError):
        shutil.copytree(home / EARLIER_BESTS, target / EARLIER_BESTS, copy_function=link)
    if (scores := home / WAITING / SCORES).exists():
        (target / WAITING).mkdir()
        shutil.copyfile(scores, target / WAITING / SCORES)
    return entries_in(target)[-1].step


def _earlier_stage(directory: Path, number: int) -> Path:
    return directory / "earlier-stages" / str(number + 1)


def _link_end_of_stage(home: Path, target: Path) -> None:
    """The fork's script goes through it as a restarted one does."""
    last, since = entries_in(home)[-1:], read_since(home)
    # One that has failed, as with too large a batch, does so again.
    has_failed = (note := read_stage_note(home)) is not None and note.failure is not None
    if not last or not (read_manifest(last[0].path).outcome or since.terminated is not None or has_failed):
        raise BusrunError(
            f"an earlier stage of its script has no checkpoint of its end in {home}. Let the script train that again"
        )
    shutil.copytree(last[0].path, target / last[0].path.name, copy_function=link, ignore=shutil.ignore_patterns(LINE))
    write_since(target, since, may_use_spare=False)
    _copy_stage_note(home, target)


def _copy_stage_note(home: Path, target: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.copyfile(home / STAGE, target / STAGE)


def _copy_history(events: Sequence[RecordsEvent], last_step: int, fork: Snapshot, bus: BusDirectory) -> None:
    """As records that the fork has spilled. It makes the later steps again, and logs them itself."""
    by_rank: dict[int, list[Records]] = collections.defaultdict(list)
    copy = new_id()
    for number, event in enumerate(events):
        if rows := [row for row in unpack_rows(event.rows) if row[0] <= last_step]:
            by_rank[event.rank].append(Records(mark=Mark(copy, number), basis=event.basis, rows=pack_rows(rows)))
    for rank, batches in by_rank.items():
        snapshot = fork.replace(rank=rank)
        for serial in range(0, len(batches), _BATCHES_IN_A_SEGMENT):
            messages = batches[serial : serial + _BATCHES_IN_A_SEGMENT]
            segment = Segment(time=time.time(), incarnation=copy, snapshot=snapshot, messages=[*messages])
            write_segment(bus.spill, serial, segment)
