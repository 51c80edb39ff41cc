"""Errors that are shown to users as they are. Each knows its wire code and the command line's exit code."""

START_OVER = 'start over with --fresh (resume="never"), which keeps the old run aside'


class BusrunError(Exception):
    """Something was refused or failed. The message names the cause and the way out."""

    code = "refused"
    exit_code = 1


class UsageError(BusrunError, ValueError):
    """An argument or a config is wrong in itself, whatever the state of the bus."""

    code = "usage"
    exit_code = 2


class TimedOut(BusrunError, TimeoutError):
    code = "timeout"
    exit_code = 3


class NoCoordinator(BusrunError, ConnectionError):
    code = "no_coordinator"
    exit_code = 3


class WrongKey(BusrunError):
    code = "wrong_key"


class WrongVersion(BusrunError):
    code = "version"


class Malformed(BusrunError):
    """Bytes from a peer are not what the protocol allows."""

    code = "malformed"


def error_from_wire(code: str, message: str) -> BusrunError:
    by_code = {kind.code: kind for kind in BusrunError.__subclasses__() if "code" in vars(kind)}
    return by_code.get(code, BusrunError)(message)
