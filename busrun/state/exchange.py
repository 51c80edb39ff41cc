"""What the ranks of a worker say to each other. Every rank makes the same calls, in the same order."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Exchange:
    """This one is for a worker of one rank. Between several, tuples arrive as lists."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Each rank's value."""
        return [value]

    def decide(self, topic: str, decision: Callable[[], Result]) -> Result:
        """Only rank 0 calls `decision`. All get its result, or raise its BusrunError."""
        return decision()

    def together(self, topic: str, work: Callable[[], Result]) -> Result:
        """Each rank does its `work`. If one raises a BusrunError, all do."""
        return work()

    def spread(self, topic: str, content: memoryview | None) -> memoryview:
        """Rank 0's bytes."""
        assert content is not None
        return content


ALONE = Exchange()
