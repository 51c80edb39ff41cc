"""A site's local evaluation of the global model, which leaves no trace in the site."""

import functools
import numbers
from collections.abc import Callable, Mapping

from busrun.protocol.arguments import Enlist
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing
from busrun.state.staging import Staging
from busrun.worker.calls import call_exposed
from busrun.worker.member import Member
from busrun.worker.owner import Owner


def find_scorer(member: Member, owner: Owner, terms: Enlist) -> Callable[[], object]:
    name, functions = terms.evaluate or "", member.options.functions
    if name in functions and not terms.fine_tune:
        return functools.partial(call_exposed, functions, name, {})
    if owner.scorer:
        return functools.partial(call_exposed, {name: owner.scorer(name, terms.fine_tune)}, name, {})
    if terms.fine_tune:
        raise BusrunError("fine-tuning takes a busrun.Trainer")
    raise BusrunError(
        f"evaluate names a Trainer's split or an exposed function, and it has no function {name!r}. "
        f"It has: {listing(functions) or 'none'}"
    )


def score_aside(member: Member, load: Callable[[], None], scorer: Callable[[], object]) -> dict[str, float]:
    pieces, staging = [member.registry.pieces[key] for key in member.registry.modules], Staging()
    saved = [piece.capture(staging) for piece in pieces]
    try:
        member.crew.together("a load", load)
        scores = member.crew.together("a local evaluation", scorer)
    finally:
        for piece, content in zip(pieces, saved, strict=True):
            piece.restore(content)
    if not (isinstance(scores, Mapping) and all(isinstance(each, numbers.Real) for each in scores.values())):
        raise BusrunError(f"its local evaluation must return a dict of numbers, not {scores!r:.80}")
    return {key: float(value) for key, value in scores.items()}
