"""A site's local evaluation of the global model, which leaves no trace in the site."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping

from busrun.protocol.arguments import Enlist
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing
from busrun.protocol.scores import scores_of_site
from busrun.state.staging import Staging
from busrun.worker.features.changes.calls import call_exposed
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.worker import Worker


def find_scorer(worker: Worker, driver: LoopDriver, terms: Enlist) -> Callable[[], object]:
    name, functions = terms.evaluate or "", worker.options.functions
    if name in functions and not terms.fine_tune:
        return functools.partial(call_exposed, functions, name, {})
    if scorer := driver.scorer(name, terms.fine_tune):
        return functools.partial(call_exposed, {name: scorer}, name, {})
    if terms.fine_tune:
        raise BusrunError("fine-tuning takes a busrun.Trainer")
    raise BusrunError(
        f"evaluate names a Trainer's split or an exposed function, and it has no function {name!r}. "
        f"It has: {listing(functions) or 'none'}"
    )


def score_aside(worker: Worker, load: Callable[[], None], scorer: Callable[[], object]) -> dict[str, float]:
    """Over all of the site's ranks."""
    with _modules_kept(worker):
        worker.ranks.together("a load", load)
        scores = worker.ranks.together("a local evaluation", lambda: _as_numbers(scorer()))
    return scores_of_site(worker.ranks.gather("the local scores", scores))


@contextlib.contextmanager
def _modules_kept(worker: Worker) -> Iterator[None]:
    pieces, staging = [worker.registry.pieces[key] for key in worker.registry.modules], Staging()
    saved = [piece.capture(staging) for piece in pieces]
    try:
        yield
    finally:
        for piece, content in zip(pieces, saved, strict=True):
            piece.restore(content)


def _as_numbers(scores: object) -> dict[str, float]:
    if not (isinstance(scores, Mapping) and all(isinstance(each, numbers.Real) for each in scores.values())):
        raise BusrunError(f"its local evaluation must return a dict of numbers, not {scores!r:.80}")
    return {key: float(value) for key, value in scores.items()}
