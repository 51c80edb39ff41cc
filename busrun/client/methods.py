"""Methods made from the declarations of commands."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, TypeVar

from msgspec import structs

from busrun.client.commands import Target
from busrun.protocol.arguments import PLAIN, Arguments
from busrun.protocol.declaration import bare_type, option_of
from busrun.protocol.snapshot import Snapshot

Client = TypeVar("Client", bound=type)


def with_plain_commands(client: Client) -> Client:
    """Add a method for each, which calls the class's `_command`. Type checkers read them in `typed.pyi`."""
    for kind in PLAIN:
        setattr(client, kind.spec.name, _method_for(kind, client))
    return client


def signature_of(kind: type[Arguments]) -> inspect.Signature:
    fields = [
        Parameter(
            field.name,
            Parameter.KEYWORD_ONLY if option_of(field.type).keyword_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if field.required else field.default,
            annotation=bare_type(field.type),
        )
        for field in structs.fields(kind)
    ]
    parameters = [
        Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
        Parameter("target", Parameter.POSITIONAL_OR_KEYWORD, annotation=Target),
        *fields,
        Parameter("timeout", Parameter.KEYWORD_ONLY, default=None, annotation=float | None),
    ]
    return inspect.Signature(parameters, return_annotation=list[Snapshot])


def _method_for(kind: type[Arguments], client: type) -> Callable[..., Any]:
    name, signature = kind.spec.name, signature_of(kind)
    needs_only_target = not any(each.required for each in structs.fields(kind))

    def method(*positional: Any, **keywords: Any) -> Any:
        # Binding takes a twentieth of an interrupt's round trip.
        if needs_only_target and len(positional) == 2 and keywords.keys() <= {"timeout"}:
            return positional[0]._command(name, positional[1], keywords.get("timeout"))
        try:
            given = signature.bind(*positional, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{method.__qualname__}() {error}") from None
        return given.pop("self")._command(name, given.pop("target"), given.pop("timeout", None), **given)

    method.__name__, method.__qualname__, method.__module__ = name, f"{client.__name__}.{name}", client.__module__
    method.__doc__ = kind.__doc__ or kind.spec.help
    vars(method)["__signature__"] = signature
    return method
