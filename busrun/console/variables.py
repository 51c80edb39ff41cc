"""What `inspect` gives, as a table."""

import json
from collections.abc import Mapping
from typing import Any

from busrun.console.text import columns, number
from busrun.notices import printable

Entry = Mapping[str, Any]

_WIDEST_VALUE = 60


def variables_table(entries: Mapping[str, Entry]) -> list[str]:
    rows = [[name, each["type"], _saved(each), _summary(each, _WIDEST_VALUE)] for name, each in entries.items()]
    return columns([("NAME", "TYPE", "SAVED", "VALUE"), *([*map(printable, row)] for row in rows)])


def describe_variable(name: str, entry: Entry) -> list[str]:
    if not entry:
        return [printable(f"it has no {name}")]
    saved = "saved" if entry["saved"] else f"not saved, since {entry['why']}"
    lines = [printable(each) for each in (f"{name}: {entry['type']}, {saved}", _summary(entry, None)) if each]
    return lines + (variables_table(entry["parts"]) if "parts" in entry else [])


def _saved(entry: Entry) -> str:
    return "yes" if entry["saved"] else "no"


def _summary(entry: Entry, widest: int | None) -> str:
    words = []
    if "value" in entry:
        value = entry["value"]
        text = number(value) if type(value) is float and widest else json.dumps(value, ensure_ascii=False)
        words.append(text if widest is None or len(text) <= widest else f"{text[: widest - 3]}...")
    elif "length" in entry:
        words.append(f"length {entry['length']:,}")
    words += [f"{entry['parameters']:,} parameters"] if "parameters" in entry else []
    words += [f"shape {tuple(entry['shape'])}"] if entry.get("shape") else []
    words += [f"{entry['dtype']} on {entry['device']}"] if "dtype" in entry else []
    words += (
        [f"{number(entry['min'])} to {number(entry['max'])}"] if entry.get("shape") != [] and "min" in entry else []
    )
    words += [f"{entry[key]:,} {label}" for key, label in (("nan", "NaN"), ("infinite", "infinite")) if entry.get(key)]
    reason = f"  ({entry['why']})" if widest and "why" in entry else ""
    return f"{', '.join(words)}{reason}".strip()
