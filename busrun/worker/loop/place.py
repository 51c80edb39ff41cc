"""Which of a script's loops is running. Pure."""

from typing import Literal, Self

from msgspec import Struct

from busrun.checkpoint.content import SavedPosition


class LoopPlace(Struct):
    number: int = -1
    limit: int | None = None
    """Its epochs or its `until_step`."""
    kind: Literal["epochs", "batches"] | None = None
    """None while the script is outside it."""
    start: tuple[int, int] = 0, 0
    """The step and the epoch at which it began."""
    range: tuple[int, int] | None = None
    """The start and the step of the range that it goes through, if it does."""
    next_range: tuple[int, int] | None = None
    counts_steps: bool = False
    """Whether a range is all that it has for batches."""

    def following(self, returning_to: SavedPosition | None, now: tuple[int, int]) -> Self:
        if not (returning_to and returning_to["loop"] == self.number + 1):
            return type(self)(self.number + 1, start=now, range=self.next_range)
        (step, epoch), saved = returning_to.get("loop_start", (0, 0)), returning_to.get("loop_range")
        own = self.next_range
        is_alike = saved and own and saved[1] == own[1]
        return type(self)(
            self.number + 1, start=(step, epoch), range=(saved[0], saved[1]) if saved and is_alike else own
        )
