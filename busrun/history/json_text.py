"""A table as JSON Lines, with no step of Python's for each value."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from busrun.history.table import Table

_BEFORE_VALUES = 5


def json_text(table: Table) -> Iterator[bytes]:
    """Many lines at a time. NaN and the infinities are the strings that float() and JavaScript's Number() read."""
    openings = [f'{{"worker": {json.dumps(worker)}, "rank": {rank}, "step": ' for worker, rank in table.sources]
    for part in table.slices():
        # A line's pieces: five before its values, a name and a number for each of those, and its end.
        lengths = np.full(len(part.steps), _BEFORE_VALUES + 1)
        for column in part.columns.values():
            lengths[column.rows] += 2
        starts, pieces = lengths.cumsum() - lengths, np.empty(lengths.sum(), object)
        pieces[starts] = np.array(openings, object)[part.source_numbers]
        for place, each in enumerate((_spelled(part.steps), ', "time": ', _spelled(part.times), ', "values": {'), 1):
            pieces[starts + place] = np.asarray(each, object)
        ends = starts + _BEFORE_VALUES
        for key, (rows, values) in part.columns.items():
            name, places = f"{json.dumps(key)}: ", ends[rows]
            pieces[places] = np.array([name, f", {name}"], object)[(places > starts[rows] + _BEFORE_VALUES) * 1]
            pieces[places + 1] = _spelled(values)
            ends[rows] += 2
        pieces[ends] = np.asarray("}}\n", object)
        yield "".join(pieces.tolist()).encode()


def _spelled(numbers: NDArray[Any]) -> NDArray[Any]:
    # The shortest digits that give the same bits, as repr's are, in a tenth of its time.
    words = msgspec.json.encode(numbers.tolist())[1:-1].decode().split(",")
    for place in np.flatnonzero(~np.isfinite(numbers)):
        words[place] = f'"{json.dumps(float(numbers[place]))}"'
    return np.fromiter(words, object, len(words))
