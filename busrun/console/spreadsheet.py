"""Records as CSV, in which users' text cannot become a formula."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from busrun.notices import printable
from busrun.protocol.records import FIELDS, Record, headings


def write_csv(records: Iterable[Record], keys: Sequence[str], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*FIELDS, *headings(keys, _as_text)])
    for record in records:
        # JSON's spelling has all 64 bits, and NaN and the infinities as `history --json` gives them.
        values = (json.dumps(record.values[key]) if key in record.values else "" for key in keys)
        writer.writerow([_as_text(record.worker), record.rank, record.step, record.time, *values])
    # At exit, a reader that has left would be reported as an exception.
    file.flush()


def _as_text(name: str) -> str:
    # A spreadsheet that splits lines at semicolons would begin a cell after each.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(name))
