"""Whether alerts are wanted. Most buses have none, and need not import what sends them."""

import os
from typing import TYPE_CHECKING

from busrun.protocol.settings import ALERT_VARIABLE

if TYPE_CHECKING:
    from busrun.coordinator.alert_sender import AlertSender


def sender_for(urls: str | None) -> "AlertSender | None":
    """Takes the variable out of the environment, so that no worker of this process gets it."""
    inherited = os.environ.pop(ALERT_VARIABLE, None)
    if not (chosen := urls or inherited):
        return None
    from busrun.coordinator.alert_sender import AlertSender

    return AlertSender(chosen)
