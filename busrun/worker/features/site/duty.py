"""What a site has been asked to do, and how far it has come. All of it is in its checkpoints."""

from typing import Self

from busrun.protocol.arguments import Round
from busrun.protocol.model import Model
from busrun.state.progress import Progress


class Duty(Model):
    """One round."""

    run: str
    number: int
    start: int
    """The checksum of the global weights that it began from."""
    first_step: int
    last_step: int | None
    last_epoch: int | None
    is_done: bool = False
    is_last: bool = False

    @classmethod
    def beginning(cls, order: Round, progress: Progress) -> Self:
        # An epoch of which only the closing code is left is none of this round's.
        epoch = progress.epoch + (progress.batch > 0 and progress.batch == progress.epoch_length)
        return cls(
            run=order.run,
            number=order.number,
            start=order.blob.crc32,
            first_step=progress.step,
            last_step=None if order.steps is None else progress.step + order.steps,
            last_epoch=None if order.epochs is None else epoch + order.epochs,
        )

    def is_asked_by(self, order: Round) -> bool:
        # A federation that is continued with fewer steps would take the old length for a false claim.
        steps = None if self.last_step is None else self.last_step - self.first_step
        return (self.run, self.number, self.start, steps) == (order.run, order.number, order.blob.crc32, order.steps)

    def is_fulfilled(self, progress: Progress) -> bool:
        if self.last_step is not None:
            return progress.step >= self.last_step
        return progress.epoch >= (self.last_epoch or 0)
