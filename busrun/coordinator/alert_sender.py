"""Delivering alerts through Apprise, on a thread of their own. The URL is a secret, and is never printed."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from busrun.coordinator.effects import Alert
from busrun.notices import printable, say
from busrun.protocol.errors import UsageError
from busrun.protocol.masking import masked_text, names_a_secret, without
from busrun.protocol.settings import ALERT_VARIABLE
from busrun.threads import JobThread

_LAST_SECONDS = 3.0
_MOST_LINE_LENGTH = 1000


class AlertSender:
    def __init__(self, urls: str) -> None:
        try:
            import apprise
        except ModuleNotFoundError:
            raise UsageError("alerts need Apprise. Install it with: pip install 'busrun[alerts]'") from None
        # Its messages quote the URL.
        logging.getLogger("apprise").disabled = True
        # Python would wait at its exit for the threads that the first two bring. Each request has its own time-out.
        asset = apprise.AppriseAsset(async_mode=False, service_timeout=0, app_id="busrun", interpret_emojis=False)
        self._services: Any = apprise.Apprise(asset=asset)
        if not self._services.add(urls.strip()):
            raise UsageError(
                f"--alert (or ${ALERT_VARIABLE}) is not a URL that Apprise can use. Its documentation has the form for "
                "each service, such as ntfy://TOPIC, slack://TOKEN_A/TOKEN_B/TOKEN_C or jsons://HOST/PATH."
            )
        self._thread = JobThread("busrun-alerts", self._deliver)
        self._thread.start()

    def send(self, alert: Alert) -> None:
        self._thread.submit(alert)

    def close(self) -> None:
        """For when the bus has closed, since the last alert is of that end."""
        self._thread.finish(patience=_LAST_SECONDS)
        if self._thread.is_alive():
            say(f"the last alert has not been delivered within {_LAST_SECONDS:g} s, and is given up.")

    def _deliver(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            # A reason may quote an exception, and goes to someone else's server.
            secrets = [value for name, value in os.environ.items() if names_a_secret(name)]
            body = "\n".join(printable(masked_text(without(each, secrets))[:_MOST_LINE_LENGTH]) for each in alert.lines)
            kind = "failure" if alert.is_trouble else "info"
            if not self._services.notify(body, alert.title, notify_type=kind, body_format="text"):
                say(f"an alert could not be delivered, so check its URL and the network. It said: {alert.title}.")
