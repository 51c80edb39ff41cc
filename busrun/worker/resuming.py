"""Deciding at the start whether a run continues from its checkpoint, and saying so."""

import torch

from busrun.checkpoint.files import Checkpoint
from busrun.checkpoint.store import CheckpointStore
from busrun.notices import say, warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.protocol.names import listing
from busrun.protocol.settings import Resume
from busrun.worker.identity import differences
from busrun.worker.run_state import RunState

_CONTINUE = f'Continue it all the same with --resume (resume="always"), or {START_OVER}.'
_LIKE_ITS_SOURCE = "A fork's script has to set up the run that its source had. Undo what makes it differ."


def choose_checkpoint(store: CheckpointStore, mode: Resume, state: RunState) -> Checkpoint | None:
    """A refusal leaves the directory as it was."""
    description, registry, is_fork = state.description, state.worker.registry, state.worker.options.launch.fork
    kinds = {torch.device(each).type for each in registry.devices()}
    if kinds := {each for each in kinds if not hasattr(getattr(torch, each, None), "get_rng_state")}:
        warn(f"a resume may not be exact: busrun cannot save the random state of {listing(kinds)} devices.")
    if mode == "never":
        if aside := store.put_run_aside():
            say(f"starting over. The earlier run's checkpoints are kept in {aside}.")
        return None
    checkpoint = store.read_head()
    if checkpoint is None:
        return None
    saved, old = checkpoint.content["state"], checkpoint.content["description"]
    if misfits := state.misfits(checkpoint):
        raise BusrunError(
            f"the checkpoint {checkpoint.path} is of another model or optimizer:{_lines(misfits)}\n"
            + (_LIKE_ITS_SOURCE if is_fork else f"Undo the change, or {START_OVER}.")
        )
    given, overridden = differences(old, description, "given"), differences(old, description, "params", "starting")
    if saved.keys() != registry.pieces.keys():
        given.append(f"the keys of state: were {listing(saved, most=100)}, are {listing(registry.pieces, most=100)}")
    if mode == "auto" and (given or overridden):
        raise BusrunError(
            f"this run was edited since its checkpoint {checkpoint.path} was written:{_lines(given + overridden)}\n"
            + (_LIKE_ITS_SOURCE if is_fork else _CONTINUE)
        )
    if given:
        say(f"continuing although the run was edited:{_lines(given)}")
    if overridden:
        say(
            "the checkpoint overrides these edits; use `busrun set` to change a run that is under "
            f"way:{_lines(overridden)}"
        )
    if differences(old, description, "source"):
        warn("the script's source has changed since the checkpoint. The run continues with the new code.")
    if moved := differences(old, description, "platform"):
        warn(f"this resume may not be exact, since arithmetic can differ with {'; '.join(moved)}.")
    store.put_damaged_aside()
    return checkpoint


def _lines(items: list[str]) -> str:
    return "".join(f"\n  {item}" for item in items)
