"""Which part of the curves is shown, and how. Pure."""

from typing import NamedTuple

from busrun.dashboard.curves import Window

_LEAST_STEPS = 4.0
_PAN_SHARE = 0.25


class View(NamedTuple):
    width: float | None = None
    """In steps. With None, all are shown."""
    end: float | None = None
    """With None, it follows the newest step."""
    is_logarithmic: bool = False

    def window(self, whole: Window) -> Window | None:
        if self.width is None:
            return None
        end = whole[1] if self.end is None else min(self.end, whole[1])
        return max(end - self.width, whole[0]), end

    def zoomed(self, factor: float, whole: Window) -> "View":
        """It stays at the newest step, or else about its middle."""
        before = self.width or whole[1] - whole[0]
        if (width := max(before / factor, _LEAST_STEPS)) >= whole[1] - whole[0]:
            return self._replace(width=None, end=None)
        return self._replace(width=width)._ending_at(self.end and self.end + (width - before) / 2, whole)

    def panned(self, direction: int, whole: Window) -> "View":
        if self.width is None:
            return self
        return self._ending_at((self.end or whole[1]) + direction * _PAN_SHARE * self.width, whole)

    def _ending_at(self, end: float | None, whole: Window) -> "View":
        return self._replace(end=None if end is None or end >= whole[1] else max(end, whole[0] + (self.width or 0)))
