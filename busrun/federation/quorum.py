"""Whom a round asks, and when it closes. Nothing here touches a socket or a clock."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from busrun.protocol.lifecycle import FINISHED, State
from busrun.protocol.names import listing

Presence = Literal["here", "expected", "gone", "left"]
Sites = Mapping[str, Presence]

GRACE_SECONDS = 5.0
"""For a lost or failed site: a connection may heal, and a launcher may start it again."""


def presence_of(state: State | None, seconds_away: float) -> Presence:
    """A site with no state has been named, and has not joined yet."""
    if state in FINISHED:
        return "left"
    if state in ("lost", "failed"):
        return "gone" if seconds_away >= GRACE_SECONDS else "expected"
    return "expected" if state in (None, "starting", "preempted") else "here"


@dataclass(frozen=True)
class Rules:
    share: float = 1.0
    minimum: int = 1
    deadline: float | None = None
    seed: int = 0


class Verdict(NamedTuple):
    kind: Literal["close", "wait", "fail"]
    awaited: list[str] = []
    shortfall: str | None = None
    """Why the sites at hand do not make the minimum."""


class Quorum:
    def __init__(self, rules: Rules, number: int, sites: Sites) -> None:
        self._rules = rules
        self._number = number
        self.counted: set[str] = set()
        self.out: dict[str, str] = {}
        """The sites that were left out, with the cause."""
        self._aborted: set[str] = set()
        self._asked: set[str] = set()
        self._retried: set[str] = set()
        self._overdue: set[str] | None = None
        at_hand = self._in_order([name for name, each in sites.items() if each in ("here", "expected")])
        self.chosen = set(at_hand[: max(round(rules.share * len(at_hand)), rules.minimum, 1)])

    def to_ask(self, sites: Sites, seconds: float) -> list[str]:
        """Takes them as asked."""
        self._draft(sites, seconds)
        due = [name for name in self._hopeful(sites) if sites[name] == "here" and name not in self._asked]
        self._asked.update(due)
        return due

    def count(self, site: str) -> None:
        self.counted.add(site)

    def ask_again(self, site: str) -> None:
        """Its process or its connection has gone, and may come back."""
        self._asked.discard(site)

    def refused(self, site: str, cause: str) -> None:
        # A first refusal may come from a process that was started again in between.
        if site in self._retried:
            self.leave_out(site, cause)
        self._retried.add(site)
        self._asked.discard(site)

    def leave_out(self, site: str, cause: str, is_aborted: bool = False) -> None:
        self.counted.discard(site)
        self.out[site] = cause
        if is_aborted:
            self._aborted.add(site)

    def verdict(self, sites: Sites, seconds: float) -> Verdict:
        minimum, hopeful = self._rules.minimum, self._hopeful(sites)
        if len(self.counted) >= minimum:
            return Verdict("close" if not hopeful or self._is_late(seconds) else "wait", hopeful)
        if len(self.counted) + len(hopeful) >= minimum:
            return Verdict("wait", hopeful)
        gone = [name for name, each in sites.items() if each == "gone" and name not in self.counted | self.out.keys()]
        shortfall = f"it needs {minimum} site(s), and has {len(self.counted) + len(hopeful)}"
        if gone:
            return Verdict("wait", hopeful, f"{shortfall}. Start {listing(gone)} again")
        if len(sites) < minimum:
            return Verdict("wait", hopeful, f"{shortfall}. More can join")
        # The others' answers may tell more.
        return Verdict("wait" if hopeful else "fail", hopeful, shortfall)

    def _is_late(self, seconds: float) -> bool:
        return self._rules.deadline is not None and seconds >= self._rules.deadline

    def _hopeful(self, sites: Sites) -> list[str]:
        open_ones = self.chosen - self.counted - self.out.keys()
        return sorted(name for name in open_ones if sites.get(name) in ("here", "expected"))

    def _draft(self, sites: Sites, seconds: float) -> None:
        """Take in others for as long as the minimum is out of reach. Last, have aborted sites make the round anew."""
        if self._is_late(seconds) and self._overdue is None:
            self._overdue = set(self._hopeful(sites))
        missing = self._rules.minimum - len(self.counted) - len(set(self._hopeful(sites)) - (self._overdue or set()))
        at_hand = [name for name, each in sites.items() if each in ("here", "expected")]
        others = self._in_order([name for name in at_hand if name not in self.chosen])
        for name in [*others, *sorted(self._aborted.intersection(at_hand))][: max(missing, 0)]:
            self.chosen.add(name)
            self.out.pop(name, None)
            self._aborted.discard(name)
            self._asked.discard(name)

    def _in_order(self, names: Collection[str]) -> list[str]:
        """Shuffled, by nothing but the seed, the round and the names."""
        return sorted(
            names, key=lambda name: hashlib.sha256(f"{self._rules.seed}/{self._number}/{name}".encode()).digest()
        )
