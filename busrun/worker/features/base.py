"""What a feature can have a say in. It overrides the few that concern it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from busrun.checkpoint.content import FOUND, Content
from busrun.checkpoint.files import Checkpoint
from busrun.gate import NEVER
from busrun.protocol.arguments import Arguments
from busrun.protocol.messages import Message
from busrun.state.staging import Staging
from busrun.worker.commands import QueuedCommand
from busrun.worker.requests import RankRequests
from busrun.worker.states import Applied, Changed, Deferred, Ending

Handler = Callable[[QueuedCommand, Any], Applied | Changed | Deferred]
"""Gets the command and its arguments. It refuses by raising a BusrunError, on all ranks alike."""
Handlers = Mapping[type[Arguments], Handler]


class Feature:
    """Unless it says otherwise, a method is called on every rank's training thread, in the features' order."""

    section: str | None = None
    """Its key in a checkpoint."""

    def __init_subclass__(cls) -> None:
        if cls.section in (FOUND, *Content.__annotations__):
            raise TypeError(f"every checkpoint has the key {cls.section!r}, so {cls.__name__} needs another section")

    def open(self) -> None:
        """Once the name and the checkpoint directory are this process's."""

    def close(self, wait: bool) -> None:
        """After work in the background is done, if told to `wait`."""

    # Commands

    def handlers(self) -> Handlers:
        return {}

    def can_begin(self, arguments: Arguments) -> bool:
        """On rank 0. A command that cannot waits in the queue, where it can still be withdrawn."""
        return True

    def hear(self, message: Message) -> bool | None:
        """On the link's thread: a withdrawal, or the reply to a request of its own. True if it will answer that."""
        return None

    def tick(self) -> None:
        """On the link's thread, four times a second."""

    # Safe points

    def reach_safe_point(self) -> None:
        pass

    def leave_safe_point(self) -> None:
        pass

    def watch_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """What a loop of busrun's fetches from, until the next safe point."""
        return batches

    def next_due(self) -> int:
        """On rank 0: the step after which it needs one."""
        return NEVER

    def turns_back(self, requests: RankRequests) -> bool:
        """Before anything is saved, scored or sent: whether it has just sent the loop back to a checkpoint."""
        return False

    def prepare(self) -> None:
        """Before any feature looks, for a change to the weights that all must see."""

    def look(self, requests: RankRequests) -> Any:
        """On rank 0: what only that can know, as plain data. It is sent to the others with the other features'."""
        return None

    def act(self, news: Any, requests: RankRequests) -> RankRequests:
        """With what it has looked up. It may add to the requests, which the later features then see."""
        return requests

    def settle(self, requests: RankRequests) -> None:
        """When all have acted, and so a checkpoint that was due has been begun."""

    def obstacle(self) -> str | None:
        """What the worker has to wait for before its next step. Unlike a hold, `resume` does not lift it."""
        return None

    def note_epoch_end(self) -> None:
        pass

    def leave_gpu(self) -> None:
        pass

    # Checkpoints

    def capture(self, staging: Staging) -> object:
        """Its section."""
        return None

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        """At a restart, or else an abort."""

    def before_saved(self) -> Callable[[], None] | None:
        """As a checkpoint is begun: what rank 0's writer calls before that appears. An OSError fails it."""
        return None

    def when_saved(self) -> Callable[[], None] | None:
        """As a checkpoint is begun: what to call on the writer's thread, if that gets to the disk."""
        return None

    # The end

    def begin_finishing(self) -> bool:
        """Whether it needs one more safe point, after the last step."""
        return False

    def review_ending(self, ending: Ending) -> Ending:
        return ending

    def begin_saving_end(self, ending: Ending) -> None:
        pass

    def finish_saving_end(self, ending: Ending) -> None:
        """It raises CannotWrite to keep the run from ending."""

    def reopen(self) -> None:
        """The run had completed, and goes on with another loop."""

    def note_failure(self) -> None:
        """The script has left by an exception. The ranks do not sync."""

    def note_forced_end(self, reason: str) -> None:
        """On another thread, and with no sync of the ranks."""


def overriding(features: Iterable[Feature], *methods: str) -> list[Feature]:
    """For the calls of each safe point, where those that do nothing would add a tenth to a command's round trip."""
    return [each for each in features if any(getattr(type(each), m) is not getattr(Feature, m) for m in methods)]
