"""How the local scores of ranks and of sites are combined, so that each sample has the same weight."""

from collections.abc import Iterable, Mapping, Sequence

from busrun.protocol.errors import BusrunError

SAMPLES = "samples"
"""The key under which a local evaluation says how many samples it has scored."""

Scores = Mapping[str, float]


def samples_scored(scores: Scores) -> int | None:
    """None if it does not say."""
    count = scores.get(SAMPLES)
    if count is not None and not (0 <= count <= 2**53 and count == int(count)):
        raise BusrunError(f"it claims to have scored {count:g} samples")
    return None if count is None else int(count)


def weighted_scores(parts: Iterable[tuple[Scores, float]]) -> dict[str, float]:
    """Each key's mean over the parts that have it. A part with no weight is skipped, since its means may be NaN."""
    columns: dict[str, list[tuple[float, float]]] = {}
    for scores, weight in parts:
        for key, value in scores.items():
            if weight and key != SAMPLES:
                columns.setdefault(key, []).append((value, weight))

    def mean(column: list[tuple[float, float]]) -> float:
        # Rounding must not make early stopping see a change in a score that all agree on.
        if len({value for value, _ in column}) == 1:
            return column[0][0]
        return sum(value * weight for value, weight in column) / sum(weight for _, weight in column)

    return {key: mean(column) for key, column in columns.items()}


def scores_of_site(ranks: Sequence[Scores]) -> dict[str, float]:
    """Each rank speaks of the samples that it has scored itself. One whose samples another has counted says nothing."""
    said = [each for each in ranks if each]
    counts = [samples_scored(each) for each in said]
    if len(said) <= 1:
        return dict(said[0]) if said else {}
    if None in counts:
        return weighted_scores((each, count != 0) for each, count in zip(said, counts, strict=True))
    return {**weighted_scores((each, each[SAMPLES]) for each in said), SAMPLES: sum(each[SAMPLES] for each in said)}
