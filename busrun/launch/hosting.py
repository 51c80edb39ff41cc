"""The bus of `busrun run`: a coordinator on a thread of this process, unless one is live already."""

import contextlib
import threading
from collections.abc import Sequence

from busrun.client.session import Deadline, Session
from busrun.coordinator.alert_sender import AlertSender
from busrun.coordinator.directory_guard import AlreadyRunning
from busrun.coordinator.server import DEFAULT_BIND, Coordinator, tune_process
from busrun.notices import say
from busrun.protocol.errors import NoCoordinator
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.messages import Launch, Status
from busrun.protocol.snapshot import Snapshot, name_taken
from busrun.transport.directory import BusLocation


class Hosting:
    def __init__(self, bus: BusLocation, bind: str | None, alerts: AlertSender | None) -> None:
        self._bus, self._alerts = bus, alerts
        self._session = Session(bus, tell=lambda _: None)
        self._coordinator: Coordinator | None = None
        self._thread: threading.Thread | None = None
        if bus.directory:
            with contextlib.suppress(AlreadyRunning):
                self._coordinator = Coordinator(bus.directory, bind or DEFAULT_BIND, alerts)
        if not self._coordinator:
            unused = " or ".join(name for name, given in (("--bind", bind), ("--alert", alerts)) if given)
            say(f"joining the coordinator of {bus}{f'; {unused} has no effect on it' if unused else ''}.")

    @property
    def is_embedded(self) -> bool:
        return self._coordinator is not None

    def check_names_are_free(self, names: Sequence[str]) -> None:
        if not self._coordinator:
            for snapshot in self._session.ask(Status(target=["*"]), Deadline(None)).snapshots:
                if snapshot.worker in names and snapshot.state in LIVE:
                    raise name_taken(snapshot)

    def start(self, launches: Sequence[Launch]) -> None:
        if self._coordinator:
            tune_process()
            self._thread = threading.Thread(target=self._coordinator.serve, args=(launches,), name="busrun-coordinator")
            self._thread.start()
        else:
            for launch in launches:
                self.announce(launch)

    def take_over(self) -> bool:
        """From a coordinator that has ended, as a script's own does with its run."""
        if self._bus.directory and not self._coordinator:
            with contextlib.suppress(AlreadyRunning, OSError):
                self._coordinator = Coordinator(self._bus.directory, DEFAULT_BIND, self._alerts)
                self.start(())
                return True
        return False

    def announce(self, launch: Launch) -> None:
        with contextlib.suppress(NoCoordinator):
            self._session.ask(launch, Deadline(1.0))

    def status(self) -> list[Snapshot] | None:
        """None while the coordinator is away. The workers do not need it, so neither does their launcher."""
        try:
            return self._session.ask(Status(target=["*"]), Deadline(2.0)).snapshots
        except NoCoordinator:
            return None

    def close(self, work_is_over: bool) -> None:
        self._session.close()
        if self._coordinator and self._thread:
            self._coordinator.stop(work_is_over)
            self._thread.join()
        elif self._coordinator:
            self._coordinator.close()
