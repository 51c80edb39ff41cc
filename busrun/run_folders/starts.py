"""How each worker of a bus was started: a line of JSON for each start, with no secret."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from busrun.checkpoint.manifest import FORMAT
from busrun.protocol.masking import OPTION
from busrun.protocol.model import Invalid, Model
from busrun.transport.directory import BusDirectory

_ASSIGNMENT = re.compile(r"([+~@/\w.-]+)=(.*)", re.DOTALL)


class Commit(Model):
    hash: str
    branch: str | None = None
    has_changes: bool | None = None
    """To tracked files. None if git took too long to tell."""


class Start(Model, kw_only=True):
    format: int = FORMAT
    time: float
    program: list[str]
    arguments: list[str]
    directory: str
    host: str
    ranks: int
    settings: dict[str, str]
    versions: dict[str, str]
    commit: Commit | None


def add_start(directory: BusDirectory, worker: str, start: Start) -> None:
    directory.make()
    directory.starts(worker).parent.mkdir(exist_ok=True)
    with directory.starts(worker).open("ab") as file:
        # A line of its own, also after one that a full disk has cut short.
        file.write(b"\n" * bool(file.tell()) + start.to_json().encode())


def read_starts(directory: BusDirectory, worker: str) -> list[Start]:
    starts = []
    with contextlib.suppress(OSError):
        for line in directory.starts(worker).read_bytes().splitlines():
            with contextlib.suppress(Invalid):
                starts.append(Start.from_json(line))
    return starts


def named_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """As far as that can be told without the script's parser. A flag has no value, and a positional one a number."""

    def pairs() -> Iterator[tuple[str, list[str]]]:
        values: list[str] | None = None
        for place, word in enumerate(arguments, 1):
            if pair := _ASSIGNMENT.fullmatch(word):
                yield pair[1], [pair[2]]
                values = None
            elif OPTION.fullmatch(word):
                yield word, (values := [])
            elif values is None:
                yield f"#{place}", [word]
            else:
                values.append(word)

    named: dict[str, list[str]] = {}
    for name, values in list(pairs()):
        named.setdefault(name, []).extend(values)
    return {name: " ".join(values) for name, values in named.items()}
