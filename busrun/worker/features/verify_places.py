"""Where a run under `busrun verify` keeps its checkpoints, whatever its script says."""

from pathlib import Path

from busrun.protocol.probing import LIVE
from busrun.protocol.settings import Probe

_numbers: dict[tuple[str, str | None], int] = {}


def stand_in(probe: Probe, name: str, checkpoint_dir: str | None) -> str:
    """A script with several stages or folds has a directory for each, and names them in the same order each time."""
    number = _numbers.setdefault((name, checkpoint_dir), len(_numbers))
    return str(Path(probe.directory, LIVE, "checkpoints", str(number)))
