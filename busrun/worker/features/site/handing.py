"""The answer that a site owes to a command which takes its weights. Several threads may race to give it."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Release, Weights
from busrun.protocol.model import JsonValue
from busrun.state.weights import pack_weights
from busrun.transport import bulk
from busrun.transport.channel import Channel
from busrun.worker.worker import Worker


class Owed:
    def __init__(self, worker: Worker, command_id: str) -> None:
        self.command_id = command_id
        self._worker = worker
        self._unanswered = threading.Lock()

    def refuse(self, message: str, result: JsonValue = None) -> None:
        if self._unanswered.acquire(blocking=False):
            self._worker.answer(self.command_id, "refused", message, result=result)

    def pay(
        self, gather: Callable[[], Mapping[str, Any] | None], result: JsonValue, wait: Callable[[], bool] = lambda: True
    ) -> None:
        """All ranks call it. Rank 0 uploads what it gathers in the background, and answers once `wait` returns.

        If that is with False, the answer is still owed.
        """
        worker = self._worker
        snapshot = worker.snapshot()

        def answer(weights: Weights | None) -> None:
            if self._unanswered.acquire(blocking=False):
                worker.answer(self.command_id, applied_at=snapshot, weights=weights, result=result)

        def send() -> None:
            if self._unanswered.locked():
                return
            content = gather()
            pieces = None if content is None else pack_weights(content, copy=True)

            def upload(channel: Channel) -> None:
                blob = None if pieces is None or self._unanswered.locked() else bulk.upload(channel, pieces)
                if wait():
                    answer(Weights(step=snapshot.step, modules={"model": blob}) if blob else None)
                elif blob:
                    with contextlib.suppress(BusrunError):
                        channel.ask(Release(blobs=[blob.id]))

            assert worker.transfers
            worker.transfers.send(upload, lambda error: self.refuse(str(error)))

        worker.ranks.decide("an update", send)
        if not worker.ranks.leads:
            answer(None)
