"""The arguments of each command. Clients check them before sending, and workers again before obeying."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, JsonValue, ValidationError

from busrun.protocol.errors import UsageError
from busrun.protocol.messages import Blob, Weights
from busrun.protocol.model import Model, first_problem
from busrun.protocol.records import Id
from busrun.protocol.snapshot import Count, Name


class Arguments(Model):
    # An option that a worker does not know must be refused: ignoring it would acknowledge what did not happen.
    model_config = ConfigDict(extra="forbid")


class Interrupt(Arguments):
    checkpoint: bool = False
    offload: bool = False


class Resume(Arguments):
    pass


class Step(Arguments):
    n: Annotated[int, Field(ge=1, lt=2**63)] = 1


class Terminate(Arguments):
    checkpoint: bool = True
    force: bool = False


class Abort(Arguments):
    to: Count | None = None


class Checkpoint(Arguments):
    pass


class Stack(Arguments):
    pass


class Set(Arguments):
    values: Annotated[dict[str, JsonValue], Field(min_length=1)]


class Call(Arguments):
    function: Annotated[str, Field(max_length=200)]
    arguments: dict[str, JsonValue] = {}


class GetWeights(Arguments):
    follower: str | None = None
    """Send the modules that this evaluator scores, in place of the model."""


class LoadWeights(Arguments):
    blob: Blob


class Evaluate(Arguments):
    weights: Weights | None = None
    """None has the evaluator score the weights that it holds."""


class Enlist(Arguments):
    federation: Name
    run: Id
    """Tells one federation from an earlier one of that name."""
    private: list[str] | None = None
    """None leaves the site's filter as it is."""
    proximal: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    evaluate: str | None = None
    fine_tune: Count = 0
    checkpoints: bool = True
    send_weights: bool = False


class Round(Arguments):
    run: Id
    number: Count
    blob: Blob
    steps: Count | None = None
    epochs: Count | None = None
    reset_optimizer: bool = False


class ScoreGlobal(Arguments):
    blob: Blob


class Dismiss(Arguments):
    federation: Name
    run: Id
    blob: Blob | None = None


BY_COMMAND: dict[str, type[Arguments]] = {
    "interrupt": Interrupt,
    "resume": Resume,
    "step": Step,
    "terminate": Terminate,
    "abort": Abort,
    "checkpoint": Checkpoint,
    "set": Set,
    "call": Call,
    "stack": Stack,
    "weights": GetWeights,
    "load_weights": LoadWeights,
    "evaluate": Evaluate,
    "enlist": Enlist,
    "round": Round,
    "score_global": ScoreGlobal,
    "dismiss": Dismiss,
}


def parse_arguments(command: str, args: Mapping[str, Any]) -> Arguments:
    if command not in BY_COMMAND:
        raise UsageError(f"there is no command {command!r}; there are {', '.join(BY_COMMAND)}")
    try:
        return BY_COMMAND[command].model_validate(args)
    except ValidationError as error:
        raise UsageError(f"cannot {command} with these arguments. {first_problem(error)}") from None


def name_of(arguments: Arguments) -> str:
    return next(name for name, kind in BY_COMMAND.items() if type(arguments) is kind)


def to_wire(arguments: Arguments) -> dict[str, JsonValue]:
    # JSON mode makes lists of tuples, but it would also make null of an infinity that is to be set.
    return arguments.model_dump(mode="python" if isinstance(arguments, Set | Call) else "json", exclude_defaults=True)
