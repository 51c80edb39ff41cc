"""Where the unbroken run of `busrun verify` leaves something to start again from. Pure."""

from dataclasses import dataclass

from busrun.protocol.probing import Stop

# Odd, so that a loop which counts in twos or fours is caught halfway.
_MIDDLE = 3
# By step. The later ones are for a run that is all one epoch.
_IN_FIRST_EPOCH: dict[int, Stop] = {1: "middle", 11: "middle", 14: "kill"}


@dataclass
class Stops:
    """A run may end at any time, so early stops are made too, and a later one of a kind replaces them."""

    epochs: int
    _epoch: int = 0
    _first_step: int = 0
    _longest: int = 0
    _has_edge: bool = False
    _has_kill: bool = False

    def due(self, step: int, epoch: int, batch: int, is_last_batch: bool, begins_later_loop: bool) -> Stop | None:
        """The same until `made` is called, since a framework may have to save and come again."""
        if epoch != self._epoch:
            start = step - (batch > 0)
            self._longest = max(self._longest, start - self._first_step)
            self._epoch, self._first_step = epoch, start
        done, late = step - self._first_step, self.epochs - 2
        if is_last_batch and not self._has_edge:
            return "edge"
        if epoch == 0:
            return _IN_FIRST_EPOCH.get(step, "later" if begins_later_loop else None)
        if batch == 0 and epoch in (1, late):
            return "between"
        if epoch == late and done == min(_MIDDLE, self._longest - 1):
            return "middle"
        if epoch > late and not self._has_kill:
            return "kill"
        return "later" if begins_later_loop else None

    def made(self, stop: Stop) -> None:
        self._has_edge |= stop == "edge"
        self._has_kill |= stop == "kill" and self._epoch > 0
