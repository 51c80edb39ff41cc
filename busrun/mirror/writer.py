"""The one writer of a mirror: taking it over, fetching what it has, and bringing it up to date."""

import concurrent.futures
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from busrun.checkpoint.manifest import BEST, EARLIER_BESTS, HISTORY, MANIFEST
from busrun.files import link, sync
from busrun.heartbeat import beat, living_host
from busrun.mirror import directory as local
from busrun.mirror.bucket import Bucket
from busrun.mirror.index import Contents, Home, Index, Plan, checkpoint_of, next_contents, numbers_of, plan_start
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.protocol.names import new_id

BEAT_SECONDS = 5.0
_TRANSFERS = 8


class NotOurs(BusrunError):
    """Trying again does not help."""


class Writer:
    def __init__(self, bucket: Bucket, starts_over: bool) -> None:
        self.index: Index | None = None
        """The last that it has written."""
        self.has_lost_directory = False
        self._bucket, self._starts_over = bucket, starts_over
        self._id, self._number = new_id(), 0
        self._sent: set[str] = set()
        """Of an upload that a fault has cut short."""

    def claim(self, directory: Path) -> Plan:
        """From now on, an earlier writer can add nothing. What the mirror has is left as it is."""
        number, index = self._bucket.read_index()
        plan = plan_start(index, local.read_home(directory), local.last_serial(directory), self._starts_over)
        if index and index.home and not self._starts_over and plan == "keep":
            plan = "fetch" if local.is_head_damaged(directory, index.contents) else plan
        if plan == "refuse":
            raise NotOurs(f"it has another run than {directory}. Give this run a mirror of its own, or {START_OVER}")
        if index and index.writer != self._id:
            path = f"writers/{index.writer}"
            if host := living_host(lambda: self._bucket.read(path), BEAT_SECONDS, _is_dead):
                raise NotOurs(f"a live process on {host} writes it. End that one, or give this run another mirror")
            self._bucket.delete(path)
            if self._bucket.read_index()[0] != number:
                return self.claim(directory)
        self.beat()
        try:
            self._commit(number, (index or Index(writer=self._id)).replace(writer=self._id))
        except FileExistsError:
            return self.claim(directory)
        return plan

    def beat(self) -> None:
        self._bucket.write(f"writers/{self._id}", beat())

    def release(self) -> None:
        self._bucket.delete(f"writers/{self._id}")

    def fetch(self, directory: Path) -> None:
        """Into a folder of its own in the directory."""
        assert self.index and self.index.home
        run, contents, download = self.index.home.run, self.index.contents, directory / local.DOWNLOAD
        shutil.rmtree(download, ignore_errors=True)
        download.mkdir()
        present = self._bucket.sizes(run)
        segments = [each for each in present if local.SEGMENT.fullmatch(each)]
        # A checkpoint that lacks a file is found damaged, as on a disk, and the one before it serves.
        twins = _twins(
            Contents(), Contents(files={key: each for key, each in contents.files.items() if key in present})
        )

        def get(path: str) -> None:
            (download / path).parent.mkdir(parents=True, exist_ok=True)
            self._bucket.download(f"{run}/{path}", download / path)
            sync(download / path)

        _in_parallel(get, [*(path for path, twin in twins.items() if twin is None), *segments])
        for path, twin in twins.items():
            if twin:
                link(download / twin, download / path)
        for path, text in contents.texts.items():
            (download / path).parent.mkdir(parents=True, exist_ok=True)
            (download / path).write_text(text, "utf-8")
        if contents.best:
            (download / BEST).symlink_to(Path(EARLIER_BESTS, contents.best))

    def update(self, directory: Path, home: Home, tell: Callable[[int | None], None]) -> bool:
        """Upload one checkpoint, and all that is smaller. True if the mirror is then as the directory was."""
        index, present = self._own_index(), self._bucket.sizes(home.run)
        is_same_run = index.home is not None and index.home.run == home.run
        mirrored = _whole_part(index.contents, present) if is_same_run else Contents()
        segments, now = local.segments_of(directory), local.read_contents(directory)
        # Those of a checkpoint that has just appeared were written before it.
        segments |= local.segments_of(directory)
        # Deleting the directory must not empty the mirror.
        rescued = mirrored.lasting() if self.has_lost_directory else index.rescued if index.home == home else Contents()
        wanted = next_contents(now, mirrored).over(_whole_part(rescued, present)) if now.checkpoints() else mirrored
        if new := [each for each in wanted.checkpoints() if each not in mirrored.checkpoints()]:
            serial, step = max(map(numbers_of, new))
            tell(step)
            # So that a successor takes other names, and a late upload of ours spoils none of its files.
            self._commit(self._number, index := index.replace(serial=max(index.serial, serial)))
        self._upload(directory, home.run, _twins(mirrored, wanted), sorted(segments - present.keys()), present)
        if index.home and not is_same_run and index.contents.files:
            self._bucket.write(f"{index.home.run}/index.json", index.to_json().encode())
        self._commit(self._number, index.replace(home=home, contents=wanted, rescued=rescued))
        self.has_lost_directory = False
        stale = [each for each in present if each not in wanted.files and not each.startswith(f"{HISTORY}/")]
        for path in sorted(stale, key=lambda each: not each.endswith(MANIFEST)):
            self._bucket.delete(f"{home.run}/{path}")
        return wanted.files.keys() >= now.files.keys() or not now.checkpoints()

    def _own_index(self) -> Index:
        """Read anew: a write that seemed to fail may have happened, and the bucket may have been emptied."""
        self._number, index = self._bucket.read_index()
        if index and index.writer != self._id:
            raise NotOurs("another process has taken it over, so this one no longer writes it")
        return index or Index(writer=self._id)

    def _commit(self, after: int, index: Index) -> None:
        self._bucket.add_index(after + 1, index)
        self._number, self.index = after + 1, index
        # A writer that was away for long may have taken a number that its successor had used and deleted.
        self._own_index()

    def _upload(
        self,
        directory: Path,
        run: str,
        twins: Mapping[str, str | None],
        segments: list[str],
        present: Mapping[str, int],
    ) -> None:
        held = directory / local.UPLOAD

        def put(path: str) -> None:
            if path in self._sent and path in present:
                return
            if twin := twins.get(path):
                self._bucket.copy(f"{run}/{twin}", f"{run}/{path}")
            else:
                self._bucket.upload(held / path, f"{run}/{path}")
            self._sent.add(path)

        try:
            # The trainer may prune them meanwhile.
            local.link_all(directory, held, [*twins, *segments])
            manifests = [each for each in twins if each.endswith(f"/{MANIFEST}")]
            _in_parallel(put, [*(each for each in twins if not twins[each] and each not in manifests), *segments])
            _in_parallel(put, [each for each in twins if twins[each]])
            _in_parallel(put, manifests)
            self._sent.clear()
        finally:
            shutil.rmtree(held, ignore_errors=True)


def _twins(had: Contents, wanted: Contents) -> dict[str, str | None]:
    """Each file that is lacking, with one of the same content that is there or comes before it."""
    known = {(each.checksum, each.size): path for path, each in had.files.items() if each.checksum}
    twins: dict[str, str | None] = {}
    for path, each in wanted.files.items():
        if had.files.get(path) != each:
            first = known.setdefault((each.checksum, each.size), path) if each.checksum else path
            twins[path] = None if first == path else first
    return twins


def _whole_part(contents: Contents, present: Mapping[str, int]) -> Contents:
    """Less what someone has deleted from the bucket."""
    lost = [path for path, each in contents.files.items() if present.get(path) != each.size]
    whole = contents.without(filter(None, map(checkpoint_of, lost)))
    return whole.replace(files={path: each for path, each in whole.files.items() if path not in lost})


def _in_parallel(work: Callable[[str], None], paths: list[str]) -> None:
    with concurrent.futures.ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(work, paths))


def _is_dead(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return True
