"""What a worker and the process that keeps its mirror tell each other, as lines of JSON."""

import re
from typing import Literal

from busrun.mirror.index import Home
from busrun.protocol.model import Model

_SECRETS = re.compile(r"(?<=://).*@|\?.*")


class Job(Model):
    url: str
    folder: str
    directory: str
    starts_over: bool
    opens: bool
    """Whether the worker waits to hear what the mirror has. Otherwise that is looked up with the first upload."""


class Order(Model):
    directory: str
    home: Home | None
    """None if the run has not begun after all."""
    ends: bool = False


class News(Model):
    kind: Literal["fetching", "open", "state", "done", "refused", "failed"]
    step: int | None = None
    uploading: int | None = None
    problem: str | None = None
    fetched_run: str | None = None
    serial: int = 0


def without_secrets(text: str, url: str) -> str:
    """A URL may have a password or a signature in it."""
    for secret in _SECRETS.findall(url):
        text = text.replace(secret, "")
    return text
