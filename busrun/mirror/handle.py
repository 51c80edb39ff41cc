"""A worker's handle on the process that keeps its mirror."""

import contextlib
import os
import queue
import subprocess
import threading
from collections.abc import Callable

from busrun.helper_process import helper_command
from busrun.mirror.messages import Job, News, Order


class MirrorProcess:
    def __init__(self, job: Job, hear: Callable[[News], None]) -> None:
        """`hear` is called on a thread of its own. All but states is also put into `news`."""
        self.news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._hear, self._writing = hear, threading.Lock()
        self._is_stopped = False
        # In a session of its own, so that a Ctrl-C leaves it to upload the last checkpoint.
        self._process = subprocess.Popen(
            helper_command("busrun.mirror.process", os.getpid()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.send(job)
        threading.Thread(target=self._listen, name="busrun-mirror", daemon=True).start()

    def send(self, message: Job | Order) -> None:
        assert self._process.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(message.to_json().encode() + b"\n")

    def stop(self) -> None:
        assert self._process.stdin
        self._is_stopped = True
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        last = None
        with self._process.stdout as lines:
            for line in lines:
                self._pass_on(last := News.from_json(line))
        if not (self._is_stopped or (last and last.kind in ("done", "refused", "failed"))):
            self._pass_on(News(kind="failed", problem="the process that uploads has died"))

    def _pass_on(self, news: News) -> None:
        self._hear(news)
        if news.kind != "state":
            self.news.put(news)
