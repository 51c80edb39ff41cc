"""The answer that a site owes to an order which takes its weights. Several threads may race to give it."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import JsonValue

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Release, Weights
from busrun.state.weights import pack_weights
from busrun.transport import bulk
from busrun.transport.channel import Channel
from busrun.worker.member import Member


class Owed:
    def __init__(self, member: Member, order_id: str) -> None:
        self.order_id = order_id
        self._member = member
        self._unanswered = threading.Lock()

    def refuse(self, message: str, result: JsonValue = None) -> None:
        if self._unanswered.acquire(blocking=False):
            self._member.answer(self.order_id, "refused", message, result=result)

    def pay(
        self, gather: Callable[[], Mapping[str, Any] | None], result: JsonValue, wait: Callable[[], bool] = lambda: True
    ) -> None:
        """All ranks call it. Rank 0 uploads what it gathers in the background, and answers once `wait` returns.

        If that is with False, the answer is still owed.
        """
        member = self._member
        snapshot = member.snapshot()

        def answer(weights: Weights | None) -> None:
            if self._unanswered.acquire(blocking=False):
                member.answer(self.order_id, applied_at=snapshot, weights=weights, result=result)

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

            assert member.courier
            member.courier.send(upload, lambda error: self.refuse(str(error)))

        member.crew.decide("an update", send)
        if not member.crew.leads:
            answer(None)
