"""The process that keeps a mirror. It shares no GIL with the loop, and a bucket that hangs it holds nothing else up.

It gets its orders on its standard input, and ends at once when its worker has.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

from busrun.checkpoint.waiting import WAITING
from busrun.mirror import directory as local
from busrun.mirror.bucket import Bucket
from busrun.mirror.index import Home, Plan
from busrun.mirror.messages import Job, News, Order, without_secrets
from busrun.mirror.writer import BEAT_SECONDS, NotOurs, Writer
from busrun.protocol.errors import BusrunError
from busrun.protocol.settings import PREEMPTING_SIGNALS

_LOOK_SECONDS = 1.0
_MOST_PAUSE_SECONDS = 10.0
_NICENESS = 10
_RELEASE_SECONDS = 3.0

_news = os.fdopen(os.dup(1), "wb", buffering=0)


class Uploader:
    def __init__(self, job: Job, orders: "queue.SimpleQueue[Order]") -> None:
        self._job, self._orders = job, orders
        self._directory = Path(job.directory)
        self._writer = Writer(Bucket(job.url, job.folder), job.starts_over)
        self._home: Home | None = None
        self._is_ending = False
        self._beating, self._is_over = threading.Lock(), False

    def open(self) -> None:
        plan = self._claim()
        index = self._writer.index
        assert index
        if plan == "fetch":
            _tell(News(kind="fetching", step=index.contents.head_step()))
            self._writer.fetch(self._directory)
        run = index.home.run if index.home and plan == "fetch" else None
        _tell(News(kind="open", fetched_run=run, serial=index.serial))

    def keep_up(self) -> None:
        """Until it is told to end, and the mirror has all."""
        mirrored, pause = None, 0.0
        self._take_orders(None)
        while self._home:
            try:
                if (seen := self._look()) != mirrored:
                    mirrored, pause = seen if self._update(self._home) else None, 0
                elif self._is_ending:
                    return
                else:
                    pause = _LOOK_SECONDS
            except NotOurs:
                raise
            except Exception as error:
                # A file that the trainer has deleted meanwhile is no fault of the bucket's.
                if not (isinstance(error, FileNotFoundError) and str(self._directory) in str(error.filename)):
                    self._tell_state(problem=_describe(error, self._job.url))
                mirrored, pause = None, min(2 * pause + 0.25, 1.0 if self._is_ending else _MOST_PAUSE_SECONDS)
            self._take_orders(pause)

    def release(self) -> None:
        """It only spares the next writer a wait, so it is not worth one."""

        def release() -> None:
            with self._beating, contextlib.suppress(Exception):
                self._is_over = True
                self._writer.release()

        if self._writer.index:
            (thread := threading.Thread(target=release, daemon=True)).start()
            thread.join(_RELEASE_SECONDS)

    def _claim(self) -> Plan:
        plan = self._writer.claim(self._directory)
        threading.Thread(target=self._keep_beating, daemon=True).start()
        return plan

    def _update(self, home: Home) -> bool:
        if self._writer.index is None and self._claim() == "fetch":
            raise NotOurs("the run has gone on from it elsewhere. Start this one again to continue from there")
        is_done = self._writer.update(self._directory, home, lambda step: self._tell_state(uploading=step))
        self._tell_state()
        return is_done

    def _look(self) -> object:
        """What is worth an upload. Weights that wait for a score are not, and go along with the rest."""
        assert self._home
        contents = local.read_contents(self._directory)
        if contents.files and local.read_home(self._directory) is None:
            self._writer.has_lost_directory = True
            local.write_home(self._directory, self._home)
        texts = {path: each for path, each in contents.texts.items() if not path.startswith(WAITING)}
        return contents.checkpoints(), texts, contents.best, local.segments_of(self._directory)

    def _take_orders(self, patience: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                order = self._orders.get(timeout=patience)
                self._directory, self._home = Path(order.directory), order.home
                self._is_ending, patience = self._is_ending or order.ends, 0

    def _keep_beating(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            with self._beating, contextlib.suppress(Exception):
                if not self._is_over:
                    self._writer.beat()

    def _tell_state(self, uploading: int | None = None, problem: str | None = None) -> None:
        index, home = self._writer.index, self._home
        is_ours = index and index.home and home and index.home.run == home.run
        step = index.contents.head_step() if index and is_ours else None
        _tell(News(kind="state", step=step, uploading=uploading, problem=problem))


def _describe(error: Exception, url: str) -> str:
    text = str(error) if isinstance(error, BusrunError) else f"{type(error).__name__}: {error}"
    return without_secrets(text, url).rstrip(".")[:1000]


def _tell(news: News) -> None:
    with contextlib.suppress(OSError):
        _news.write(news.to_json().encode() + b"\n")


def _listen(orders: "queue.SimpleQueue[Order]") -> None:
    for line in sys.stdin.buffer:
        orders.put(Order.from_json(line))
    os._exit(0)


def _watch(parent: int) -> None:
    """A loader's workers may keep the pipe open after it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def main() -> None:
    # A scheduler signals all of a job's processes, and this one's work is then still to do.
    for name in PREEMPTING_SIGNALS:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    os.nice(_NICENESS)
    os.umask(0o077)
    # What a library prints is no news.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    job, orders = Job.from_json(sys.stdin.buffer.readline()), queue.SimpleQueue[Order]()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    threading.Thread(target=_watch, args=(int(sys.argv[1]),), daemon=True).start()
    uploader, last = None, News(kind="done")
    try:
        uploader = Uploader(job, orders)
        if job.opens:
            uploader.open()
        uploader.keep_up()
    except Exception as error:
        is_final = isinstance(error, NotOurs) or uploader is None
        last = News(kind="refused" if is_final else "failed", problem=_describe(error, job.url))
    if uploader:
        uploader.release()
    _tell(last)
    os._exit(0)
