"""What the holder of each kind of key may send."""

from typing import Literal

from busrun.protocol import messages as m
from busrun.protocol.errors import BusrunError

Access = Literal["owner", "operator", "worker", "viewer"]
INVITED: tuple[Access, ...] = ("worker", "operator", "viewer")

_WATCHING = (m.Ping, m.Status, m.Wait, m.Read, m.Withdraw)
_WEIGHTS = (m.Put, m.Get)
_WORKING = (m.Hello, m.Report, m.Ack, m.Records, m.Branch, m.Offer, m.Take, m.Scored, m.Bye, m.Launch)
_ALLOWED: dict[Access, tuple[type[m.Message], ...]] = {
    "owner": (m.Message,),
    "operator": (*_WATCHING, *_WEIGHTS, m.Command, m.Release),
    "worker": (*_WATCHING, *_WEIGHTS, *_WORKING),
    "viewer": _WATCHING,
}
_SUMMARIES: dict[Access, str] = {
    "operator": "may watch and command, but not join or invite",
    "worker": "may work under that name only, and watch itself, but not command",
    "viewer": "may only watch",
}


def permitted(name: str, access: Access, message: m.Message) -> m.Message:
    """The message, narrowed to what its sender may see. Raises if it may not be sent at all."""
    is_allowed = isinstance(message, _ALLOWED[access])
    if access == "worker" and isinstance(message, m.Hello | m.Launch):
        follower = message.follower if isinstance(message, m.Hello) else None
        is_allowed = message.snapshot.worker == name and (follower is None or follower.name == name)
    elif access == "worker" and isinstance(message, m.Status | m.Wait | m.Read):
        is_allowed = message.target in ([name], ["*"])
        # As a glob, so that it matches nobody before the worker has joined, and is not refused.
        message = message.model_copy(update={"target": [f"[{name[0]}]{name[1:]}"]})
    if not is_allowed:
        raise BusrunError(
            f"this connection file is the invitation of the {access} {name!r}, which {_SUMMARIES[access]}. "
            "The bus's owner can make another with `busrun invite`."
        )
    return message
