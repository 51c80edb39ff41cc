"""What the user has to hear of found state. Each thing is said once."""

import re
from collections.abc import Callable, Iterable, Mapping
from types import CodeType

from msgspec import Struct, field

from busrun.found.bytecode import mentions
from busrun.found.kinds import Kind
from busrun.found.node import Node
from busrun.notices import say, warn
from busrun.protocol.names import listing


class Report(Struct):
    """Of a restoration. These are paths, as the script spells them."""

    lost: set[str] = field(default_factory=set)
    differing: set[str] = field(default_factory=set)
    """What the loop had not changed, and this process has made otherwise."""
    put_back: set[str] = field(default_factory=set)
    """The same, but restored all the same."""
    other_base: set[str] = field(default_factory=set)
    """Those of the differing that are part of an adapter's frozen base."""


def _family(path: str) -> str:
    """The items of a list that grows are named once."""
    return re.sub(r"\[\d+\]", "[*]", path)


class Teller:
    def __init__(self) -> None:
        self.unsaved: dict[str, str] = {}
        self.told = Report()
        self._has_doubted = self._has_named_results = False

    def name_unsaved(self, unsaved: Mapping[Node, str], is_made_again: Callable[[Node, Node], bool]) -> None:
        """`is_made_again` gets a node, and that of the variable which it was found under."""
        news, families = {}, set(map(_family, self.unsaved))
        for node, what in unsaved.items():
            chain = [node]
            while chain[-1].parent and chain[-1].parent.kind is not Kind.SCOPE:
                chain.append(chain[-1].parent)
            is_told = _family(node.path) in families or any(each in unsaved for each in chain[1:])
            if not (is_told or is_made_again(node, chain[-1])):
                news[node.path] = what
                families.add(_family(node.path))
        if news:
            self.unsaved |= news
            things = listing([f"{path} ({what})" for path, what in news.items()], most=5)
            warn(
                f"a resume may not be exact: busrun cannot save {things}. If training depends on it, keep it in a "
                "class of your own that has state_dict() and load_state_dict(). If it does not, say so: "
                f"ignore=[{_family(min(news)).partition('[*]')[0]!r}]."
            )

    def name_unseen_results(self, function: str) -> None:
        if not self._has_named_results:
            self._has_named_results = True
            warn(
                f"a resume may not be exact: busrun cannot save what {function} has returned for the block's earlier "
                "loops. Gather that with a `for` loop or a list comprehension."
            )

    def name_unseen_yields(self, generator: str) -> None:
        if (path := f"what {generator} has yielded") not in self.unsaved:
            self.unsaved[path] = "a built-in function or a library has it"
            warn(
                f"a resume may not be exact: busrun cannot save {path} so far, since a built-in function or a library "
                "has it. Gather it with a `for` loop or a list comprehension, as in sum([each for each in ...])."
            )

    def doubt_data(self, codes: Iterable[CodeType]) -> None:
        """A generator that a constructor has made is found, and saved, whatever its seed."""
        unseeded = [each.co_qualname for each in codes if each.co_name != "__init__" and mentions(each).draws_entropy]
        if unseeded and not self._has_doubted:
            self._has_doubted = True
            warn(
                f"a resume may not be exact, nor two runs alike: {listing(unseeded)} draws from the operating system's "
                "entropy or from a clock. Give it a seed."
            )

    def report(self, report: Report, trusts_script: bool) -> None:
        told = self.told
        if lost := report.lost - told.lost:
            warn(f"this resume may not be exact: {listing(lost, most=5)} could not be restored.")
        if put_back := report.put_back - told.put_back:
            say(f"{listing(put_back, most=5)} came out otherwise in this start. The run goes on with what it had.")
        if trusts_script and (differing := report.differing - report.other_base - told.differing):
            say(
                f"{listing(differing, most=5)} came out otherwise in this start, and is left as the script has made it."
            )
        told.other_base |= report.other_base
        told.lost |= report.lost
        told.put_back |= report.put_back
        told.differing |= report.differing
