"""The settings of a worker that both `attach` and a config can give, and how a launcher hands them over."""

import datetime
import math
import re
import signal
import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from busrun.protocol.errors import UsageError
from busrun.protocol.inputs import Before
from busrun.protocol.model import JsonTable, Model, is_unicode
from busrun.protocol.names import check_name
from busrun.protocol.snapshot import Follower

ALERT_VARIABLE = "BUSRUN_ALERT"
LAUNCH_VARIABLE = "BUSRUN_LAUNCH"
FORK_VARIABLE = "BUSRUN_FORK"
GRACE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
Resume = Literal["auto", "always", "never"]
Order = Literal["seeded", "loader"]
DEFAULT_SIGNALS = ("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1")
PREEMPTING_SIGNALS = (*DEFAULT_SIGNALS, "SIGUSR2", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGURG")
DUPLICATE_SECONDS = 0.4
"""A Ctrl-C reaches a worker from the terminal and again from its launcher. No person is that quick."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d) ?"


def parse_duration(text: str) -> float:
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    if not re.fullmatch(f"(?:{_PART})+", text) or seconds <= 0:
        raise ValueError(f"{text!r} is not a duration such as '30s', '10m' or '1h30m'; a number of steps has no quotes")
    return seconds


def _check_interval(value: object) -> int | str:
    if isinstance(value, str):
        parse_duration(value)
        return value
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r} is neither a number of steps, 1 or more, nor a duration such as '10m'")
    return value


def _check_signal(value: object) -> str:
    by_number: dict[object, str] = {each.value: each.name for each in signal.Signals}
    name = by_number.get(value) if isinstance(value, int) else "SIG" + str(value).upper().removeprefix("SIG")
    if name is None or name not in PREEMPTING_SIGNALS:
        raise ValueError(f"{value!r} is not one of {', '.join(PREEMPTING_SIGNALS)}")
    return name


def _parse_size(value: object) -> object:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([kmgtpe])(i?))?b?\s*", value.lower())):
            raise ValueError(f"{value!r} is not a size such as '500MB' or '10GiB'")
        value = float(match[1]) * (1024 if match[3] else 1000) ** " kmgtpe".index(match[2] or " ")
    return int(value) if isinstance(value, float) and math.isfinite(value) else value


def _check_sendable(value: object) -> object:
    if isinstance(value, str) and not is_unicode(value):
        raise ValueError(f"{value!r:.80} is not UTF-8 text")
    return value


SENDABLE = Before(_check_sendable)
CheckedName = Annotated[str, Before(check_name)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class EarlyStopping(Model, forbid_unknown_fields=True):
    metric: Annotated[str, Meta(min_length=1), SENDABLE]
    mode: Literal["min", "max"]
    evaluator: CheckedName | None = None
    patience: Positive = 3
    min_delta: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 0.0
    warm_up: Annotated[int, Meta(ge=0)] = 0


class Recover(Model, forbid_unknown_fields=True):
    metric: Annotated[str, Meta(min_length=1, max_length=200), SENDABLE] = "loss"
    spike: Annotated[float, Meta(gt=0, le=sys.float_info.max)] | None = None
    skip: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    tries: Annotated[int, Meta(ge=0)] = 3


def _as_table(value: object) -> object:
    return {} if value is True else None if value is False else value


class Settings(Model, forbid_unknown_fields=True):
    start_interrupted: bool = False
    checkpoint_dir: str | None = None
    checkpoint_every: Annotated[int | str, Before(_check_interval)] | None = "10m"
    keep: Positive = 3
    keep_every: Positive | None = None
    recover: Annotated[Recover | None, Before(_as_table)] = None
    mirror: str | None = None
    ignore: list[str] = []
    order: Order = "seeded"
    follows: CheckedName | None = None
    every: Positive | None = None
    score: Literal["newest", "all"] = "newest"
    early_stopping: EarlyStopping | None = None
    max_backlog: Annotated[int, Meta(ge=0), Before(_parse_size)] = 10**10
    signals: list[Annotated[str, Before(_check_signal)]] = field(default_factory=lambda: list(DEFAULT_SIGNALS))


class Probe(Model):
    """What `busrun verify` asks of the script that it runs."""

    directory: str
    epoch_steps: int | None
    """None for whole epochs."""
    epochs: int
    steps: int
    """A loop is ended once it has made both these epochs and these steps."""
    to_the_end: bool = False
    makes_stops: bool = False
    is_bare: bool = False
    """It looks for no state, and writes no checkpoint."""
    seconds: float | None = None
    """It gives up if it would take longer."""


class ForkPlace(Model):
    """It takes the place of what the script or its environment say."""

    name: str
    bus: str
    checkpoint_dir: str
    has_company: bool = False
    """Whether another trainer of the bus has yet to finish, and so may write and read the same files."""
    earlier_stages: list[str] = []
    """For each stage of the script before the one that is forked, a directory with its last checkpoint."""


class LaunchNote(Model):
    """What a launcher tells its process, through LAUNCH_VARIABLE."""

    token: str | None = None
    settings: JsonTable = {}
    """They override the script's own."""
    params: JsonTable = {}
    origin: str = ""
    """Where the params were written, for a message about them."""
    config: JsonTable = {}
    """The part of the resolved config that decides what is computed."""
    followers: list[Follower] = []
    """The config's evaluators of this trainer, which may be due weights before they have joined."""
    federation: str | None = None
    """For one of a config's sites, which waits for that federation from its start."""
    private: list[str] = []
    gpus: int | None = None
    source: str | None = None
    directory: str | None = None
    """The working directory that it was started in."""
    probe: Probe | None = None
    fork: ForkPlace | None = None


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE from a command line. The value is read as TOML, or else taken as text."""
    import tomllib

    key, equals, value = text.partition("=")
    if not (key.strip() and equals and is_unicode(text)):
        raise UsageError(f"{text!r} is not KEY=VALUE, such as lr=1e-4.")
    # What a Python programmer types, and TOML spells otherwise.
    literal = re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", {"True": "true", "False": "false"}.get(value, value))
    try:
        parsed = tomllib.loads(f"value = {literal}")["value"]
    except (ValueError, RecursionError):
        parsed = value
    return key.strip(), value if isinstance(parsed, datetime.date | datetime.time) else parsed
