"""Saying which extra an adapter needs."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, *packages: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        message = f"busrun.adapters.{extra} needs {error.name}. Install it with: pip install 'busrun[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
