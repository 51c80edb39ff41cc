"""How many of its requests a connection may have unanswered. That bounds every queue in the coordinator."""

from busrun.coordinator.effects import Route
from busrun.protocol import messages
from busrun.protocol.errors import BusrunError

MOST_UNANSWERED = 128
_NEVER_ANSWERED = messages.Report, messages.Withdraw, messages.Ack


class Quota:
    def __init__(self) -> None:
        self._unanswered: dict[Route, int] = {}

    def take(self, route: Route, message: messages.Message) -> None:
        """Counts the refusal that it may raise too, since that is an answer."""
        if isinstance(message, _NEVER_ANSWERED) and not getattr(message, "records", None):
            return
        self._unanswered[route] = count = self._unanswered.get(route, 0) + 1
        if count > MOST_UNANSWERED:
            raise BusrunError(f"this connection has {MOST_UNANSWERED} requests unanswered. Wait for those first.")

    def note_refusal(self, route: Route, message: messages.Message) -> None:
        """One that `take` has not counted must not make room for another."""
        if isinstance(message, messages.Report | messages.Ack) and route in self._unanswered:
            self._unanswered[route] += 1

    def give_back(self, route: Route) -> None:
        if (count := self._unanswered.pop(route, 0)) > 1:
            self._unanswered[route] = count - 1

    def forget(self, route: Route) -> None:
        self._unanswered.pop(route, None)

    def routes(self) -> list[Route]:
        return list(self._unanswered)
