"""Which sites are on the bus, and for how long the others have been away. Pure."""

from collections.abc import Sequence

from busrun.federation.quorum import Presence, presence_of
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.names import is_glob, matches
from busrun.protocol.ranks import by_worker, summary
from busrun.protocol.snapshot import Snapshot


class Roster:
    def __init__(self, target: Sequence[str], own_name: str) -> None:
        self.snapshots: dict[str, Snapshot] = {}
        """Of the trainers that match the target."""
        self.seconds = 0.0
        """A clock that runs only while sites can be heard."""
        self._target, self._own_name = target, own_name
        self._away_since: dict[str, float] = {}
        self._unjoined: set[str] = set()

    def sites(self) -> dict[str, Presence]:
        known = {
            name: presence_of(each.state, self.seconds - self._away_since.get(name, self.seconds))
            for name, each in self.snapshots.items()
        }
        return dict(sorted({**dict.fromkeys(self._unjoined, presence_of(None, 0)), **known}.items()))

    def note(self, snapshots: Sequence[Snapshot]) -> None:
        workers = {ranks[0].worker: summary(ranks) for ranks in by_worker(snapshots)}
        self._unjoined = {name for name in self._target if not is_glob(name)} - workers.keys()
        self.snapshots = {
            name: each
            for name, each in workers.items()
            if each.role == "trainer" and name != self._own_name and matches(name, self._target)
        }
        away = [name for name, each in self.snapshots.items() if each.state not in LIVE]
        self._away_since = {name: self._away_since.get(name, self.seconds) for name in away}
