"""`--mlflow` and `--wandb`: once for `history`, and again and again for `monitor`."""

import contextlib
import importlib.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import click

from busrun.cli.common import tell
from busrun.history.reader import BusReader
from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError
from busrun.protocol.masking import masked_text
from busrun.protocol.messages import Columns
from busrun.transport.directory import BusLocation

if TYPE_CHECKING:
    from busrun.results.tracking import Tracker

mlflow_option = click.option("--mlflow", metavar="URI", help="Send params, metrics and status to that MLflow store.")
wandb_option = click.option("--wandb", metavar="PROJECT", help="The same for that W&B project, or ENTITY/PROJECT.")

_SYNC_SECONDS = 2.0
_DEFAULTS = {
    # Newer releases refuse a folder unless told that it is meant.
    "MLFLOW_ALLOW_FILE_STORE": "true",
    # With its own seven, a mistyped address is minutes of silence.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}
_TITLES = {"mlflow": "MLflow", "wandb": "W&B"}


class Export(NamedTuple):
    location: BusLocation
    target: list[str]
    wanted: Columns
    each_rank: bool
    places: dict[str, str | None]
    """By the tracker's package."""

    def once(self) -> None:
        with self._syncs(tell) as syncs:
            counts = {title: sync() for title, sync in syncs.items()}
        for title, count in counts.items():
            tell(f"sent {count} new steps to {title}." if count else f"there are no new steps for {title}.")

    @contextlib.contextmanager
    def meanwhile(self, warn: Callable[[str], None]) -> Iterator[None]:
        """A tracker that is away holds nothing up, and gets all when it is back."""
        stopping, told = threading.Event(), dict[str, str]()

        def keep_syncing(title: str, sync: Callable[[], int]) -> None:
            pause = 0.0
            while not stopping.wait(pause):
                began = time.monotonic()
                try:
                    sync()
                    told.pop(title, None)
                except NoCoordinator:
                    pass
                except BusrunError as error:
                    if told.get(title) != str(error):
                        warn(f"{told.setdefault(title, str(error))} It is tried again.")
                pause = max(_SYNC_SECONDS, min(10 * (time.monotonic() - began), 60))

        with self._syncs(warn) as syncs:
            threads = [threading.Thread(target=keep_syncing, args=each, daemon=True) for each in syncs.items()]
            for thread in threads:
                thread.start()
            try:
                yield
            finally:
                stopping.set()
                for thread, (title, sync) in zip(threads, syncs.items(), strict=True):
                    tell(f"sending the rest to {title}.")
                    thread.join()
                    with contextlib.suppress(NoCoordinator):
                        sync()

    @contextlib.contextmanager
    def _syncs(self, warn: Callable[[str], None]) -> Iterator[dict[str, Callable[[], int]]]:
        with contextlib.ExitStack() as stack:
            syncs: dict[str, Callable[[], int]] = {}
            for package, place in ((package, each) for package, each in self.places.items() if each is not None):
                from busrun.results.tracking import Sync

                # As Slurm and Docker end it. W&B's ledger is written on the way out.
                for number in (signal.SIGTERM, signal.SIGHUP):
                    signal.signal(number, lambda number, _: sys.exit(128 + number))
                explained = _explaining_failure(_TITLES[package])
                tracker = explained(_open)(package, place)
                stack.callback(explained(tracker.close))
                reader = stack.enter_context(BusReader(self.location, lambda _: None, warn))
                syncs[_TITLES[package]] = explained(Sync(reader, self.target, self.wanted, self.each_rank, tracker))
            yield syncs


def _open(package: str, place: str) -> "Tracker":
    if not place.strip():
        raise UsageError(f"--{package} was given nothing. It takes {'a URI' if package == 'mlflow' else 'a project'}.")
    if not importlib.util.find_spec(package):
        raise BusrunError(f"--{package} takes an extra: pip install 'busrun[{package}]'.")
    os.environ |= _DEFAULTS | dict(os.environ)
    if package == "mlflow":
        from busrun.results.to_mlflow import Mlflow

        return Mlflow(place)
    from busrun.results.to_wandb import Wandb

    return Wandb(place)


@contextlib.contextmanager
def _explaining_failure(title: str) -> Iterator[None]:
    try:
        yield
    except BusrunError:
        raise
    except Exception as error:
        # Each has errors of its own, and those of whichever store or client it uses.
        raise BusrunError(f"cannot send to {title}: {masked_text(str(error)).rstrip('.')}.") from None
