"""`mirror`: a copy of the checkpoints and the records in a bucket, from which an empty machine continues."""

import collections
import contextlib
import math
import queue
import time
from collections.abc import Callable
from pathlib import Path

from busrun.checkpoint.manifest import HISTORY, entries_in
from busrun.checkpoint.store import CheckpointStore
from busrun.mirror import directory as local
from busrun.mirror.handle import MirrorProcess
from busrun.mirror.index import Home
from busrun.mirror.messages import Job, News, Order, without_secrets
from busrun.notices import printable, say
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import new_id
from busrun.protocol.snapshot import Mirrored
from busrun.worker.features.base import Feature
from busrun.worker.link.history_copy import HistoryCopy
from busrun.worker.options import Options
from busrun.worker.worker import Worker

_NOTICE_SECONDS = 5.0
# Each is longer than it takes to see that an earlier writer has died.
_START_SECONDS, _EMPTY_START_SECONDS = 20.0, 60.0
_FAILING_SECONDS = 30.0


_directories: dict[tuple[str | None, str], list[Path | None]] = collections.defaultdict(list)


def _folder_for(options: Options) -> str:
    """A script may make several runs under one name, as for its folds, and a launcher several that train apart."""
    earlier, directory = _directories[options.settings.mirror, options.name], options.checkpoint_directory()
    earlier += [directory] * (directory not in earlier)
    record = options.own_bus.folder.record if options.own_bus and options.own_bus.folder else None
    parts = [options.name, *[f"run {earlier.index(directory) + 1}"] * (directory != earlier[0])]
    return ",".join([*parts, *(record.part.split(", ")[1:] if record else ())]).replace(" ", "-")


class Mirror(Feature):
    """Each rank keeps a copy of its records in the directory. All else is rank 0's to do."""

    def __init__(self, worker: Worker, directory: Callable[[], Path], wait_for_writes: Callable[[], None]) -> None:
        assert worker.options.settings.mirror
        self._worker, self._directory, self._wait_for_writes = worker, directory, wait_for_writes
        self._url = worker.options.settings.mirror
        self._name = printable(without_secrets(self._url, self._url))
        self._folder = _folder_for(worker.options)
        self._history = HistoryCopy(worker, directory)
        self._process: MirrorProcess | None = None
        self._home: Home | None = None
        self._failing_since = math.inf
        self._is_given_up = False

    def fetch(self, store: CheckpointStore | None) -> None:
        """Before a checkpoint is chosen: bring the directory up to date, if the mirror is ahead of it."""
        self._worker.ranks.decide("the mirror", lambda: self._fetch(store))

    def open(self) -> None:
        if self._worker.options.role == "evaluator":
            self.fetch(None)
        self._history.open()
        if self._worker.ranks.leads:
            directory = self._directory()
            is_fresh = self._worker.options.resume == "never"
            self._home = (not is_fresh and local.read_home(directory)) or Home(run=new_id(), directory=new_id())
            with contextlib.suppress(OSError):
                local.write_home(directory, self._home)
            self._worker.mirror = self._worker.mirror or Mirrored()
            self._process = self._process or self._start(opens=False)
            self._order()

    def before_saved(self) -> None:
        self._history.save_soon()

    def when_saved(self) -> Callable[[], None]:
        return self._order

    def close(self, wait: bool) -> None:
        try:
            if wait:
                self._wait_for_writes()
                self._history.close()
                self._finish()
        finally:
            if self._process:
                self._process.stop()

    def _fetch(self, store: CheckpointStore | None) -> None:
        (directory := self._directory()).mkdir(parents=True, exist_ok=True)
        can_do_without = local.last_serial(directory) or self._worker.options.resume == "never" or not store
        if self._url.startswith("file://") and not (parent := Path(self._url.removeprefix("file://")).parent).exists():
            say(printable(f"{parent} does not exist, and is made for the mirror. If that is a drive, mount it first."))
        self._process = process = self._start(opens=True)
        news = self._next_news("an answer from", _START_SECONDS if can_do_without else _EMPTY_START_SECONDS)
        if news.kind == "fetching":
            news, can_do_without = self._next_news("the download from", math.inf), False
        if news.kind == "open":
            if news.fetched_run:
                self._take_download(store, directory, Home(run=news.fetched_run, directory=new_id()))
            if store:
                store.skip_to(news.serial)
            return
        process.stop()
        self._process = None
        if news.kind == "refused":
            raise BusrunError(f"cannot use the mirror {self._name}: {news.problem}.")
        if not can_do_without:
            raise BusrunError(
                f"cannot use the mirror {self._name}: {news.problem}. It may have a run to continue, so none was "
                "begun. Check the URL and the credentials, and start again."
            )
        self._hear(News(kind="state", problem=news.problem))

    def _take_download(self, store: CheckpointStore | None, directory: Path, home: Home) -> None:
        own, bus = entries_in(directory), self._worker.options.bus
        if store and (aside := store.put_run_aside()) and own:
            say(
                f"the run has gone on elsewhere, or is damaged here, so it continues from its mirror. This directory's "
                f"checkpoints, up to step {own[-1].step}, are kept in {aside}."
            )
        try:
            local.move_download_in(directory, home)
            if bus and bus.directory:
                # The coordinator takes them in as it does what a worker has spilled, and knows those that it has.
                segments = (each.removeprefix(f"{HISTORY}/") for each in local.segments_of(directory))
                local.link_all(directory / HISTORY, bus.directory.make() / bus.directory.spill.name, segments)
        except OSError as error:
            raise BusrunError(f"cannot put the mirror's files into {directory}: {error.strerror}.") from error
        if local.last_serial(directory):
            say(f"fetched the run from its mirror {self._name}.")

    def _start(self, opens: bool) -> MirrorProcess:
        options = self._worker.options
        job = Job(
            url=self._url,
            folder=self._folder,
            directory=str(self._directory()),
            starts_over=options.resume == "never",
            opens=opens,
        )
        return MirrorProcess(job, self._hear)

    def _order(self, ends: bool = False) -> None:
        if self._process:
            with contextlib.suppress(BusrunError, OSError):
                self._process.send(Order(directory=str(self._directory()), home=self._home, ends=ends))

    def _finish(self) -> None:
        if self._process is None or self._is_given_up:
            return
        self._order(ends=True)
        self._worker.become("waiting", "it has ended, and waits for the upload to its mirror")
        began = time.monotonic()

        def has_failed_for_long() -> bool:
            return time.monotonic() - max(self._failing_since, began) > _FAILING_SECONDS

        if self._next_news("the upload to", math.inf, has_failed_for_long).kind != "done" and self._worker.mirror:
            step, problem = self._worker.mirror.step, self._worker.mirror.problem
            has = "has no checkpoint" if step is None else f"has only step {step}"
            say(f"the mirror {self._name} {has}: {problem}. A start on this machine uploads the rest.")

    def _next_news(self, what: str, patience: float, is_hopeless: Callable[[], bool] = lambda: False) -> News:
        assert self._process
        began, is_said = time.monotonic(), False
        while (waited := time.monotonic() - began) < patience and not is_hopeless():
            with contextlib.suppress(queue.Empty):
                return self._process.news.get(timeout=0.25)
            if waited > _NOTICE_SECONDS and not is_said:
                is_said = True
                say(f"waiting for {what} the mirror {self._name}.")
        return News(kind="failed", problem=f"it has not answered in {patience:g} s")

    def _hear(self, news: News) -> None:
        """On any thread."""
        before = self._worker.mirror or Mirrored()
        if news.kind == "state":
            # A try that has only begun does not show that the fault is over.
            problem = news.problem or (before.problem if news.uploading is not None else None)
            is_behind = news.uploading is not None or problem
            since = (before.since or time.time()) if is_behind else None
            now = Mirrored(step=news.step, uploading=news.uploading, problem=problem, since=since)
        elif news.kind in ("refused", "failed") and self._home:
            self._is_given_up = True
            now = Mirrored(step=before.step, problem=news.problem, since=time.time())
        else:
            return
        self._worker.mirror = now
        self._failing_since = min(self._failing_since, time.monotonic()) if now.problem else math.inf
        if now.problem and (self._is_given_up or not before.problem):
            fate = "The run goes on without it" if self._is_given_up else "It is tried again"
            say(printable(f"cannot upload to the mirror {self._name}: {now.problem}. {fate}."))
        elif before.problem and not now.problem:
            say(f"the mirror {self._name} takes uploads again.")
