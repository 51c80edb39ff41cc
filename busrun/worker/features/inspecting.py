"""`inspect`: the loop's variables, as they are at a safe point."""

from typing import Any

from busrun.distributed.ranks import Ranks
from busrun.found.state import FoundState
from busrun.inspection.entries import Entries
from busrun.inspection.variables import Variables
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.worker.commands import QueuedCommand
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.states import Applied


class Inspecting(Feature):
    def __init__(self, ranks: Ranks, found: FoundState, why_none_is_saved: str | None) -> None:
        self._ranks, self._found, self._why_none_is_saved = ranks, found, why_none_is_saved

    def handlers(self) -> Handlers:
        return {commands.Inspect: self._inspect}

    def _inspect(self, _command: QueuedCommand, inspect: commands.Inspect) -> Applied:
        result: dict[str, Any] = {}
        problem = None
        try:
            entries = Entries(Variables(self._found, self._why_none_is_saved))
            result = entries.of_all() if inspect.name is None else entries.in_depth(inspect.name)
        except BusrunError as error:
            problem = str(error)
        except Exception as error:
            # A look must not end a run, whatever the script has made. The error's text might quote a secret.
            problem = f"reading its variables raised a {type(error).__name__}. Ask for one by its name"
        # Only some ranks may have that variable.
        if all(problems := self._ranks.gather("an inspection", problem)):
            raise BusrunError(problems[0])
        return Applied(result)
