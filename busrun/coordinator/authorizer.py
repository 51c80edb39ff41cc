"""Who holds which key. Every message is checked, since ZeroMQ cannot close a connection whose key was revoked."""

from collections.abc import Container

from busrun.coordinator.effects import Route
from busrun.protocol.access import permitted
from busrun.protocol.errors import WrongKey
from busrun.protocol.messages import Error, Message, Ping
from busrun.transport.credentials import OWNER, Guests

_REVOKED = "wrong key: this invitation was revoked. The bus's owner can make another with `busrun invite`."
_OTHER_FOLDER = "wrong bus: this address is now that of a copy of it. Start its own coordinator again."


class Authorizer:
    def __init__(self, owner_key: str, guests: Guests, folders: Container[int]) -> None:
        """`folders` are those that this coordinator's connection files have named."""
        self._owner_key = owner_key
        self._guests = {each.public: each for each in guests.guests}
        self._keys: dict[Route, str] = {}
        """Of the guests' connections."""
        self._folders = folders
        self._strays: set[Route] = set()
        """Connections that were meant for another folder's coordinator."""

    def admits(self, key: str) -> bool:
        return key == self._owner_key or key in self._guests

    def check(self, route: Route, key: str, message: Message) -> tuple[str, Message]:
        """The sender's name, and the message as it is to be taken."""
        if isinstance(message, Ping) and message.folder is not None and message.folder not in self._folders:
            self._strays.add(route)
        if route in self._strays:
            raise WrongKey(_OTHER_FOLDER)
        if key == self._owner_key:
            return OWNER, message
        self._keys[route] = key
        if key not in self._guests:
            raise WrongKey(_REVOKED)
        guest = self._guests[key]
        return guest.name, permitted(guest.name, guest.role, message, guest.follows)

    def screen(self, route: Route, message: Message) -> Message:
        """An answer may have been on its way since before the key was revoked."""
        if route in self._keys and self._keys[route] not in self._guests:
            return Error(id=message.id, code=WrongKey.code, message=_REVOKED)
        return message

    def change_guests(self, guests: Guests) -> list[Route]:
        """The connections that are no longer welcome."""
        self._guests = {each.public: each for each in guests.guests}
        return [route for route, key in self._keys.items() if key not in self._guests]

    def routes(self) -> list[Route]:
        return [*self._keys, *self._strays]

    def forget(self, route: Route) -> None:
        self._keys.pop(route, None)
        self._strays.discard(route)
