"""What an adapter tells busrun of its framework's training loop."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from busrun.checkpoint.files import Checkpoint
from busrun.data.passes import Source
from busrun.found.borders import Borders
from busrun.found.node import ABSENT
from busrun.worker.loop.driver import LoopDriver

STEP_LOSS = "step_loss"
"""What `recover` goes by, since a framework logs the loss under any name, or as a mean with NaN left out."""
NO_DEEPSPEED = "busrun cannot save the state of DeepSpeed's engine. Use DDP or FSDP, or leave busrun out."


class Upgrade(NamedTuple):
    """The way into a checkpoint of the first release, in which the framework had saved its own state."""

    is_mid_epoch: bool
    finish: Callable[[], None]
    """Once the epoch's opening hooks have run, if it is."""


class TrainingData:
    """How a framework goes through its loader."""

    def loader(self) -> Any:
        """Several as a tuple."""
        raise NotImplementedError

    def iterate(self) -> Iterator[Any]:
        """Begin a pass anew."""
        loader: Iterable[Any] = self.loader()
        return iter(loader)

    def source(self, iterator: Iterator[Any]) -> Source:
        raise NotImplementedError

    def length(self) -> int | None:
        raise NotImplementedError

    def batches_ahead(self) -> int:
        """That it has taken from its loader, and has yet to give."""
        return 0

    def can_place(self) -> bool:
        """Whether found state may set its iterator. Otherwise the pass is gone through again."""
        return True

    def placing(self) -> contextlib.AbstractContextManager[Any]:
        """Around that. It gives the iterator to set, if no other will do."""
        return contextlib.nullcontext(ABSENT)


class Framework(LoopDriver):
    """One call of the framework's. Its state is found from `roots`, but for what it has to `capture` by itself."""

    borders: Borders
    data: TrainingData

    def roots(self) -> dict[str, Any]:
        raise NotImplementedError

    def capture(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Is repeated on the way back."""
        raise NotImplementedError

    def before_arriving(self, checkpoint: Checkpoint) -> None:
        """Its state is about to be restored for the last time."""

    def arrive(self, checkpoint: Checkpoint) -> None:
        """Its state is restored, and nothing that is logged counts yet."""

    def stay_ended(self, checkpoint: Path) -> None:
        """The run had ended there, and its state is restored. The script may go on to load its best files."""

    def tries_again(self, error: BaseException) -> bool:
        """Whether it follows that with another attempt, which is the next stage."""
        return False

    def reopen(self) -> None:
        """It goes on after its closing hooks."""

    def upgrade(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> Upgrade:
        raise NotImplementedError


def folder_of_fork(sources: str, fork: str) -> str:
    """The same for a fork that trains several times."""
    return f"{sources.rstrip('/').removesuffix(f'-{fork}')}-{fork}"


def is_of_fork(path: str, fork: str) -> bool:
    """Whether it lies in such a folder, or among the fork's own checkpoints."""
    return any(each == fork or each.endswith(f"-{fork}") for each in Path(path).parts)


def by_class(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Another machine may have others among them, such as a tracker's."""
    named: dict[str, Any] = {}
    for each in callbacks:
        name = type(each).__name__
        named[next(key for number in range(len(named) + 1) if (key := name + "'" * number) not in named)] = each
    return named
