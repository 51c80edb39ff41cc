"""What a worker can be doing, what can happen to it, and what it then does. `machine` has the transitions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct

from busrun.protocol.lifecycle import State as Standing

if TYPE_CHECKING:
    from busrun.checkpoint.files import Checkpoint


class Ending(NamedTuple):
    state: Standing
    reason: str | None = None
    command: str | None = None
    """The terminate that has asked for it."""
    keeps: Literal["checkpoint", "note", "nothing"] = "checkpoint"


class Change(NamedTuple):
    """What a command has done to the saved state. The machine only passes it on."""

    save: Callable[[], object]
    undo: Callable[[], bool]
    """Returns whether it could."""


TaskKind = Literal["rollback", "skip", "fork", "recover"]


class Task(NamedTuple):
    """Something for which the loop has to move. The feature of that name says when it is done."""

    kind: TaskKind
    doing: str | None
    """For its snapshots."""
    command: str | None = None
    """The one that waits for it."""
    hold_before: "Held | None" = None


# Whether it makes steps


class Running(Struct, frozen=True):
    pass


class Stepping(Struct, frozen=True):
    command: str
    by: str
    first: int
    last: int


class Held(Struct, frozen=True):
    reason: str
    is_initial: bool = False
    """It was started so, and nobody has held it on purpose."""


# What else keeps its loop at a safe point


class Looping(Struct, frozen=True):
    pass


class Waiting(Struct, frozen=True):
    """Unlike a hold, `resume` does not end it."""

    obstacle: str


class Parked(Struct, frozen=True):
    """A Trainer's script has its thread back."""

    reason: str


# The command that it is applying


class Idle(Struct, frozen=True):
    pass


class Applying(Struct, frozen=True):
    command: str


class Saving(Struct, frozen=True):
    command: str
    result: Any
    change: Change


# Where its loop is heading. `commands` are the aborts that wait for it to get there.


class Forward(Struct, frozen=True):
    pass


class GoingBack(Struct, frozen=True):
    """To a checkpoint, after a restart or an abort. What the script does on the way is undone."""

    commands: tuple[str, ...]
    checkpoint: "Checkpoint"
    """This rank's part of it. The machine only passes it on."""


class Back(Struct, frozen=True):
    commands: tuple[str, ...]


class Dropping(Struct, frozen=True):
    """An evaluation."""

    commands: tuple[str, ...]


# What its steps are for


class Free(Struct, frozen=True):
    pass


class Busy(Struct, frozen=True):
    tasks: tuple[Task, ...]
    """At most one of each kind. A recovery may come in the middle of another."""


# Whether it ends


class Live(Struct, frozen=True):
    pass


class Finishing(Struct, frozen=True):
    ending: Ending
    was_blocked: bool


class Blocked(Struct, frozen=True):
    """The end that the script has asked for could not be saved, and is not tried again before a release."""


class Ended(Struct, frozen=True):
    ending: Ending


class State(NamedTuple):
    """Six parts, since they vary independently."""

    pace: Running | Stepping | Held = Running()
    loop: Looping | Waiting | Parked = Looping()
    work: Idle | Applying | Saving = Idle()
    way: Forward | GoingBack | Back | Dropping = Forward()
    task: Free | Busy = Free()
    life: Live | Finishing | Blocked | Ended = Live()


# Events. All ranks get the same ones, in the same order. A `cause` is what a `step` that is cut short is told of.


class Event(Struct, frozen=True):
    pass


class Hold(Event, frozen=True):
    reason: str
    cause: str
    step: int
    replaces: bool = False
    """Whether its reason takes the place of an earlier hold's."""


class Release(Event, frozen=True):
    cause: str
    step: int


class MakeSteps(Event, frozen=True):
    command: str
    by: str
    step: int
    count: int


class StepsMade(Event, frozen=True):
    pass


class StopStepping(Event, frozen=True):
    cause: str
    step: int


class Wait(Event, frozen=True):
    obstacle: str


class GoOn(Event, frozen=True):
    pass


class Park(Event, frozen=True):
    reason: str


class Unpark(Event, frozen=True):
    pass


class Begin(Event, frozen=True):
    command: str


class Applied(Event, frozen=True):
    """Whatever has to survive a kill is on disk."""

    result: Any = None


class Changed(Event, frozen=True):
    result: Any
    change: Change


class Deferred(Event, frozen=True):
    """Whoever has taken the command answers it."""


class Refused(Event, frozen=True):
    reason: str


class ChangeSaved(Event, frozen=True):
    pass


class ScriptAsks(Event, frozen=True):
    """For an abort or a checkpoint or, with no command, to have its queued functions run."""

    command: str | None


class GoBack(Event, frozen=True):
    checkpoint: "Checkpoint"
    command: str | None = None


class Arrived(Event, frozen=True):
    pass


class GiveUp(Event, frozen=True):
    """It has ended on the way back."""


class Drop(Event, frozen=True):
    command: str


class Settled(Event, frozen=True):
    """Nothing is left of what an abort has discarded."""


class BeginTask(Event, frozen=True):
    """In the place of any of its kind."""

    task: Task


class EndTask(Event, frozen=True):
    kind: TaskKind
    refusal: str | None = None
    fate: Literal["refused", "withdrawn"] = "refused"
    """Of its command, if there is a `refusal`."""


class End(Event, frozen=True):
    ending: Ending


class EndSaved(Event, frozen=True):
    ending: Ending


class EndFailed(Event, frozen=True):
    error: str
    remedy: str
    step: int
    can_hold: bool
    """Whether anyone could resume it."""
    is_wanted: bool = True
    """Whether anyone has asked for checkpoints."""


class Reopen(Event, frozen=True):
    """A script with no block has begun another loop."""


class Exit(Event, frozen=True):
    """With no more to save, as after an exception."""

    ending: Ending


# Effects


class Acknowledge(Struct, frozen=True):
    command: str
    result: Any = None


class Refuse(Struct, frozen=True):
    command: str
    reason: str
    fate: Literal["refused", "withdrawn"] = "refused"


class Say(Struct, frozen=True):
    text: str


class UndoChange(Struct, frozen=True):
    """And then refuse its command."""

    change: Change
    command: str
    reason: str


class Apply(Struct, frozen=True):
    command: str


class SaveChange(Struct, frozen=True):
    change: Change


class ServeScript(Struct, frozen=True):
    command: str | None


class SaveEnding(Struct, frozen=True):
    ending: Ending


class Fail(Struct, frozen=True):
    error: str


Work = Apply | SaveChange | ServeScript | SaveEnding | Fail
"""The effects that take all ranks, and whose result comes back as an event. The others are carried out at once."""
Effect = Acknowledge | Refuse | Say | UndoChange | Work
