"""Each command's one declaration: its name, who takes it, its help and its arguments.

Clients check the arguments before sending, and workers again before applying them. Where the spec has `help`, the class
also makes a method of `Bus`, with the class's docstring, and a command line. Run bin/write_stubs.py after a change.
"""

import re
import sys
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, get_args

from msgspec import Meta

from busrun.protocol.declaration import Option, Spec
from busrun.protocol.errors import UsageError
from busrun.protocol.inputs import Before, parse_input
from busrun.protocol.lifecycle import FINISHED, Role, State
from busrun.protocol.messages import Blob, Weights
from busrun.protocol.model import Invalid, JsonTable, JsonValue, Model, convert
from busrun.protocol.names import NAME_PATTERN
from busrun.protocol.records import Id
from busrun.protocol.snapshot import Count, Name

MOST_PROFILED_STEPS = 1000


def _check_label(label: Any) -> str:
    is_name = isinstance(label, str) and re.fullmatch(NAME_PATTERN, label)
    if not is_name or re.fullmatch(r"[\d._]+(e[+-]?\d+)?", label, re.IGNORECASE):
        raise ValueError(
            "a label is no number, and has up to 64 letters and digits, with any of _ . @ + = - among them"
        )
    return str(label)


def _check_place(place: object) -> int | str:
    if isinstance(place, str) and not re.fullmatch(r"[+-]?\d+(_\d+)*", place):
        return _check_label(place)
    return int(convert(int(place) if isinstance(place, str) else place, Count, strict=False))


Label = Annotated[str, Before(_check_label)]
Place = Annotated[int | str, Before(_check_place)]
"""A step or a pin's label."""


class Arguments(Model, forbid_unknown_fields=True):
    # An option that a worker does not know must be refused: ignoring it would acknowledge what did not happen.
    spec: ClassVar[Spec]

    @staticmethod
    def skips_safe_point(args: Mapping[str, JsonValue]) -> bool:
        """Each rank then acts by itself. It goes by the wire's form, since the coordinator parses no arguments."""
        return False


class Interrupt(Arguments):
    """Hold at the next safe point. `offload` frees the GPU until the worker is resumed."""

    spec = Spec("interrupt", help="Hold at the next safe point.", example="trainer --offload")
    checkpoint: Annotated[bool, Option("Also write a checkpoint.")] = False
    offload: Annotated[bool, Option("Free the GPU until the worker is resumed.")] = False


class Resume(Arguments):
    spec = Spec("resume", help="Go on with the next batch.")


class Step(Arguments):
    """Make exactly `n` more steps, and return when the worker holds again."""

    spec = Spec("step", help="Make exactly n more steps, then hold.", example="trainer -n 10")
    n: Annotated[int, Meta(ge=1, le=2**63 - 1), Option("How many steps.")] = 1


class Terminate(Arguments):
    """End the run. Returns once its checkpoint is on disk. `force` ends its processes at once, with none."""

    spec = Spec("terminate", help="End the run.", already_done=FINISHED)
    checkpoint: Annotated[bool, Option("Write a last checkpoint.")] = True
    force: Annotated[
        bool, Option("End its processes now, with no safe point and no checkpoint.", keyword_only=True)
    ] = False

    @staticmethod
    def skips_safe_point(args: Mapping[str, JsonValue]) -> bool:
        return args.get("force") is True


class Abort(Arguments):
    """Have a trainer go back to its last checkpoint, or the one whose step or label is `to`, and hold.

    An evaluator drops the evaluation in progress.
    """

    spec = Spec("abort", help="Go back to a checkpoint and hold, or drop an evaluation.", example="trainer --to 2000")
    to: Annotated[Place | None, Option("The step or label to go back to.", metavar="STEP")] = None


class Rollback(Arguments):
    """Have a trainer go back to any step since its oldest checkpoint, or to a label, and hold.

    By default it goes to its newest checkpoint with finite weights. A later step than the present one brings back
    what was discarded. A time-out or Ctrl-C takes the rollback back.
    """

    spec = Spec("rollback", roles=("trainer",), help="Go back to any step, and hold.", example="trainer --to 1950")
    to: Annotated[Place | None, Option("The step or label to go back to.", metavar="STEP")] = None


class Skip(Arguments):
    """Pass over the batches of the next `n` steps. A loop that draws its own gets other random numbers."""

    spec = Spec("skip", roles=("trainer",), help="Pass over the next steps' batches.", example="trainer -n 200")
    n: Annotated[int, Meta(ge=1, le=1_000_000), Option("How many steps' batches.")] = 1


class Checkpoint(Arguments):
    """Write a checkpoint. Returns once it is safe on disk; training goes on meanwhile."""

    spec = Spec("checkpoint", roles=("trainer",), help="Write a checkpoint now.", notice="{worker} wrote {checkpoint}")


class Pin(Arguments):
    """Give a label to a new checkpoint, or to the one that is kept of `step`. It is then never pruned."""

    spec = Spec("pin", roles=("trainer",), help="Keep a checkpoint for good, under a label.", example="trainer warm")
    label: Label
    step: Annotated[Count | None, Option("Pin the checkpoint of this step, not a new one.", metavar="N")] = None


class Unpin(Arguments):
    """Take a label away. Its checkpoint is then pruned like any other."""

    spec = Spec("unpin", roles=("trainer",), help="Let a pinned checkpoint be pruned.", example="trainer warm")
    label: Label


class Set(Arguments):
    spec = Spec("set")
    values: Annotated[JsonTable, Meta(min_length=1)]


class Call(Arguments):
    spec = Spec("call")
    function: Annotated[str, Meta(max_length=200)]
    arguments: JsonTable = {}


class Stack(Arguments):
    spec = Spec("stack")

    @staticmethod
    def skips_safe_point(args: Mapping[str, JsonValue]) -> bool:
        return True


class Profile(Arguments):
    spec = Spec("profile")
    steps: Annotated[int, Meta(ge=1, le=MOST_PROFILED_STEPS)] = 20


class Inspect(Arguments):
    spec = Spec("inspect")
    name: Annotated[str, Meta(max_length=500)] | None = None


class GetWeights(Arguments):
    spec = Spec("weights")
    follower: str | None = None
    """Send the modules that this evaluator scores, in place of the model."""


class LoadWeights(Arguments):
    spec = Spec("load_weights")
    blob: Blob


class Evaluate(Arguments):
    spec = Spec("evaluate", roles=("evaluator",))
    weights: Weights | None = None
    """None has the evaluator score the weights that it holds."""


class Enlist(Arguments):
    spec = Spec("enlist", roles=("trainer",), for_sites=True)
    federation: Name
    run: Id
    """Tells one federation from an earlier one of that name."""
    private: list[str] | None = None
    """None leaves the site's filter as it is."""
    proximal: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 0.0
    evaluate: str | None = None
    fine_tune: Count = 0
    checkpoints: bool = True
    send_weights: bool = False


class Round(Arguments):
    spec = Spec("round", roles=("trainer",), for_sites=True)
    run: Id
    number: Count
    blob: Blob
    steps: Count | None = None
    epochs: Count | None = None
    reset_optimizer: bool = False


class ScoreGlobal(Arguments):
    spec = Spec("score_global", roles=("trainer",), for_sites=True)
    blob: Blob


class Dismiss(Arguments):
    spec = Spec("dismiss", roles=("trainer",), for_sites=True)
    federation: Name
    run: Id
    blob: Blob | None = None


class ForkRequest(Model):
    """No command, since its caller carries it out."""

    source: Name
    name: Name
    at: Place | None = None
    values: JsonTable = {}


def parse_fork(**fields: Any) -> ForkRequest:
    try:
        return parse_input(ForkRequest, fields, strict=False)
    except Invalid as error:
        raise UsageError(f"cannot fork with these arguments. {error}") from None


BY_COMMAND = {kind.spec.name: kind for kind in Arguments.__subclasses__()}
PLAIN = [kind for kind in BY_COMMAND.values() if kind.spec.help]
"""Those whose method and command line follow from their declaration."""
FOR_SITES = tuple(name for name, kind in BY_COMMAND.items() if kind.spec.for_sites)
COMMANDS: dict[Role, tuple[str, ...]] = {
    role: tuple(name for name, kind in BY_COMMAND.items() if role in kind.spec.roles) for role in get_args(Role)
}


def parse_arguments(command: str, args: Mapping[str, Any]) -> Arguments:
    if command not in BY_COMMAND:
        raise UsageError(f"there is no command {command!r}; there are {', '.join(BY_COMMAND)}")
    try:
        return parse_input(BY_COMMAND[command], args, strict=False)
    except Invalid as error:
        raise UsageError(f"cannot {command} with these arguments. {error}") from None


def name_of(arguments: Arguments) -> str:
    return arguments.spec.name


def to_wire(arguments: Arguments) -> dict[str, JsonValue]:
    return arguments.non_defaults()


def is_already_done(command: str, state: State) -> bool:
    return command in BY_COMMAND and state in BY_COMMAND[command].spec.already_done


def cannot_obey(command: str, role: Role, offered: Collection[str]) -> str | None:
    if command in offered:
        return None
    if command in FOR_SITES:
        # The user has said `federate`, and knows nothing of its commands.
        return f"this {role} cannot be a site of `federate`"
    return f"this {role} does not take {command!r}; it takes {', '.join(sorted(set(offered) - set(FOR_SITES)))}"
