"""What the holder of each kind of key may send."""

from collections.abc import Iterator, Sequence
from typing import Literal

from busrun.protocol import messages as m
from busrun.protocol.errors import BusrunError
from busrun.protocol.snapshot import Snapshot

Access = Literal["owner", "operator", "worker", "viewer"]
INVITED: tuple[Access, ...] = ("worker", "operator", "viewer")

_WATCHING = (m.Ping, m.Status, m.Wait, m.Read, m.Withdraw)
_WEIGHTS = (m.Put, m.Get)
_WORKING = (m.Hello, m.Report, m.Ack, m.Records, m.Branch, m.Offer, m.Take, m.Scored, m.Recovered, m.Bye, m.Launch)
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


def permitted(name: str, access: Access, message: m.Message, follows: Sequence[str] = ()) -> m.Message:
    """The message, narrowed to what its sender may see. Raises if it may not be sent at all.

    `follows` has the trainers whose weights a worker may score.
    """
    is_allowed = isinstance(message, _ALLOWED[access])
    if access == "worker" and isinstance(message, m.Status | m.Wait | m.Read):
        is_allowed = message.target in ([name], ["*"])
        # As a glob, so that it matches nobody before the worker has joined, and is not refused.
        narrowed = {"target": [f"[{name[0]}]{name[1:]}"]}
        message = message.replace(
            **narrowed | ({"branches_of": [name, *follows]} if isinstance(message, m.Read) else {})
        )
    elif access == "worker" and is_allowed:
        follower = message.follower if isinstance(message, m.Hello) else None
        snapshots = list(_snapshots_in(message))
        is_allowed = all(each.worker == name for each in snapshots) and (follower is None or follower.name == name)
        if is_allowed and (trainer := next((x.follows for x in snapshots if x.follows not in (None, *follows)), None)):
            raise BusrunError(
                f"the invitation of {name!r} does not let it follow {trainer!r}, whose weights it would get. The bus's "
                f"owner can run `busrun revoke {name}`, and invite it again with --follows {trainer}."
            )
    if not is_allowed:
        raise BusrunError(
            f"this connection file is the invitation of the {access} {name!r}, which {_SUMMARIES[access]}. "
            "The bus's owner can make another with `busrun invite`."
        )
    return message


def _snapshots_in(message: m.Message) -> Iterator[Snapshot]:
    """Any of them may become what the bus knows of the worker."""
    if isinstance(message, m.Hello | m.Launch | m.Report | m.Recovered | m.Bye):
        yield message.snapshot
    if isinstance(message, m.Hello):
        yield from (each.outcome.snapshot for each in message.recent)
    if isinstance(message, m.Bye):
        yield from (each.snapshot for each in message.outcomes.values())
    if isinstance(message, m.Ack):
        yield from filter(None, (message.outcome.snapshot, message.latest))
