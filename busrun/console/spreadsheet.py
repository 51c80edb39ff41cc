"""Records as CSV, in which users' text cannot become a formula."""

import csv
import json
import re
from collections.abc import Sequence
from typing import TextIO

from busrun.notices import printable
from busrun.protocol.records import Record

_FIELDS = ("worker", "rank", "step", "time")


def write_csv(records: Sequence[Record], file: TextIO) -> None:
    keys = list(dict.fromkeys(key for record in records for key in record.values))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*_FIELDS, *headings(keys)])
    for record in records:
        # JSON's spelling has all 64 bits, and NaN and the infinities as `history --json` gives them.
        values = (json.dumps(record.values[key]) if key in record.values else "" for key in keys)
        writer.writerow([_as_text(record.worker), record.rank, record.step, record.time, *values])
    # At exit, a reader that has left would be reported as an exception.
    file.flush()


def headings(keys: Sequence[str]) -> list[str]:
    """All different. A name that can stand as it is does, whatever the others have to become."""
    taken, chosen = set(_FIELDS), dict[str, str]()
    for key in sorted(keys, key=lambda key: (key in _FIELDS or _as_text(key) != key, key)):
        heading = _as_text(key)
        while heading in taken:
            heading = f"values.{heading}"
        taken.add(chosen.setdefault(key, heading))
    return [chosen[key] for key in keys]


def _as_text(name: str) -> str:
    # A spreadsheet that splits lines at semicolons would begin a cell after each.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(name))
