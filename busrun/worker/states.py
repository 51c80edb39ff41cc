"""What a worker can be doing, what can happen to it, and what it then does. `machine` has the transitions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from busrun.protocol.lifecycle import State as Standing


class Ending(NamedTuple):
    state: Standing
    reason: str | None = None
    command: str | None = None
    """The terminate that has asked for it."""
    keeps: Literal["checkpoint", "note", "nothing"] = "checkpoint"


class Change(Protocol):
    """What a command has done to the saved state. The machine only passes it on."""

    @property
    def save(self) -> Callable[[], object]: ...
    @property
    def undo(self) -> Callable[[], bool]: ...


# Whether it makes steps


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Stepping:
    command: str
    by: str
    first: int
    last: int


@dataclass(frozen=True)
class Held:
    reason: str
    is_initial: bool = False
    """It was started so, and nobody has held it on purpose."""


# The command that it is applying


@dataclass(frozen=True)
class Idle:
    pass


@dataclass(frozen=True)
class Applying:
    command: str


@dataclass(frozen=True)
class Saving:
    command: str
    result: Any
    change: Change


# Where its loop is heading. `commands` are the aborts that wait for it to get there.


@dataclass(frozen=True)
class Forward:
    pass


@dataclass(frozen=True)
class GoingBack:
    """To a checkpoint, after a restart or an abort. What the script does on the way is undone."""

    commands: tuple[str, ...]


@dataclass(frozen=True)
class Back:
    commands: tuple[str, ...]


@dataclass(frozen=True)
class Dropping:
    """An evaluation."""

    commands: tuple[str, ...]


# Whether it ends


@dataclass(frozen=True)
class Live:
    pass


@dataclass(frozen=True)
class Finishing:
    ending: Ending
    was_blocked: bool


@dataclass(frozen=True)
class Blocked:
    """The end that the script has asked for could not be saved, and is not tried again before a release."""


@dataclass(frozen=True)
class Ended:
    ending: Ending


class State(NamedTuple):
    """Four parts, since they vary independently."""

    pace: Running | Stepping | Held = Running()
    work: Idle | Applying | Saving = Idle()
    way: Forward | GoingBack | Back | Dropping = Forward()
    life: Live | Finishing | Blocked | Ended = Live()


# Events. All ranks get the same ones, in the same order. A `cause` is what a `step` that is cut short is told of.


@dataclass(frozen=True)
class Event:
    pass


@dataclass(frozen=True)
class Hold(Event):
    reason: str
    cause: str
    step: int
    replaces: bool = False
    """Whether its reason takes the place of an earlier hold's."""


@dataclass(frozen=True)
class Release(Event):
    cause: str
    step: int


@dataclass(frozen=True)
class MakeSteps(Event):
    command: str
    by: str
    step: int
    count: int


@dataclass(frozen=True)
class StepsMade(Event):
    pass


@dataclass(frozen=True)
class StopStepping(Event):
    cause: str
    step: int


@dataclass(frozen=True)
class Begin(Event):
    command: str


@dataclass(frozen=True)
class Applied(Event):
    """Whatever has to survive a kill is on disk."""

    result: Any = None


@dataclass(frozen=True)
class Changed(Event):
    result: Any
    change: Change


@dataclass(frozen=True)
class Deferred(Event):
    """Whoever has taken the command answers it."""


@dataclass(frozen=True)
class Refused(Event):
    reason: str


@dataclass(frozen=True)
class ChangeSaved(Event):
    pass


@dataclass(frozen=True)
class ScriptAsks(Event):
    """For an abort or a checkpoint or, with no command, to have its queued functions run."""

    command: str | None


@dataclass(frozen=True)
class GoBack(Event):
    command: str | None = None


@dataclass(frozen=True)
class Arrived(Event):
    pass


@dataclass(frozen=True)
class Drop(Event):
    command: str


@dataclass(frozen=True)
class Settled(Event):
    """Nothing is left of what an abort has discarded."""


@dataclass(frozen=True)
class End(Event):
    ending: Ending


@dataclass(frozen=True)
class EndSaved(Event):
    ending: Ending


@dataclass(frozen=True)
class EndFailed(Event):
    error: str
    remedy: str
    step: int
    can_hold: bool
    """Whether anyone could resume it."""
    is_wanted: bool = True
    """Whether anyone has asked for checkpoints."""


@dataclass(frozen=True)
class Reopen(Event):
    """A script with no block has begun another loop."""


@dataclass(frozen=True)
class Exit(Event):
    """With no more to save, as after an exception."""

    ending: Ending


# Effects


@dataclass(frozen=True)
class Acknowledge:
    command: str
    result: Any = None


@dataclass(frozen=True)
class Refuse:
    command: str
    reason: str


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class UndoChange:
    """And then refuse its command."""

    change: Change
    command: str
    reason: str


@dataclass(frozen=True)
class Apply:
    command: str


@dataclass(frozen=True)
class SaveChange:
    change: Change


@dataclass(frozen=True)
class ServeScript:
    command: str | None


@dataclass(frozen=True)
class SaveEnding:
    ending: Ending


@dataclass(frozen=True)
class Fail:
    error: str


Work = Apply | SaveChange | ServeScript | SaveEnding | Fail
"""The effects that take all ranks, and whose result comes back as an event. The others are carried out at once."""
Effect = Acknowledge | Refuse | Say | UndoChange | Work
