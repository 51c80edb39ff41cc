"""A config's entry with a `count` stands for that many workers, each of which knows its index."""

from typing import Any

MOST_COPIES = 10_000


def expand_counts(workers: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The workers' tables, and the entry that each copy comes from. Raises a ValueError."""
    expanded, entries = {}, {}
    for entry, table in workers.items():
        if not (isinstance(table, dict) and "count" in table):
            expanded[entry] = table
            continue
        count = table["count"]
        if type(count) is not int or not 1 <= count <= MOST_COPIES:
            raise ValueError(f"workers.{entry}.count: it is a whole number from 1 to {MOST_COPIES}, not {count!r}")
        for index in range(count):
            name = f"{entry}-{index}"
            if name in workers:
                raise ValueError(f"workers.{entry}.count makes a worker {name}, and there is a [workers.{name}] too")
            copy = {key: _filled(value, index, count, key in ("args", "env")) for key, value in table.items()}
            del copy["count"]
            if isinstance(env := copy.get("env", {}), dict):
                copy["env"] = {**env, "BUSRUN_INDEX": str(index), "BUSRUN_COUNT": str(count)}
            expanded[name], entries[name] = copy, entry
    return expanded, entries


def _filled(value: Any, index: int, count: int, stays_text: bool) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, index, count, stays_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, index, count, stays_text) for item in value]
    if not isinstance(value, str):
        return value
    text = value.replace("{index}", str(index)).replace("{count}", str(count))
    return int(text) if value in ("{index}", "{count}") and not stays_text else text
