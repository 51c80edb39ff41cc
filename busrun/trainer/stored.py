"""A Trainer's or an Evaluator's state outside a checkpoint: as a dict, as bytes, and from one run to the next."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from busrun.checkpoint.content import Content
from busrun.protocol.errors import BusrunError, UsageError
from busrun.state.registry import Registry
from busrun.trainer.limits import Position

FORMAT = 1


def as_state(pieces: Mapping[str, Any], run: Content | None) -> dict[str, Any]:
    return {"format": FORMAT, "state": pieces, "run": run}


def check_state(state: Any, registry: Registry) -> None:
    if not (isinstance(state, Mapping) and state.keys() >= {"format", "state", "run"}):
        raise UsageError("that is not what state_dict() returns. For a model's weights alone, use update_weights.")
    if state["format"] != FORMAT:
        raise BusrunError(f"the state has format version {state['format']}, and this busrun reads version {FORMAT}.")
    problems = registry.misfits(state["state"])
    problems += [f"it has no {key!r}" for key in registry.pieces.keys() - state["state"].keys()]
    if problems:
        raise BusrunError(f"the state does not fit, so nothing was loaded: {'; '.join(problems)}.")


def to_bytes(state: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def from_bytes(content: bytes) -> Any:
    try:
        # torch does not check the archive's checksums.
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise ValueError("a checksum does not match")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        # A damaged header can lead zipfile into any of its decompressors, each with errors of its own.
        raise UsageError(f"these are not the bytes that state_bytes() returns: {error}") from None


def without_pieces(content: Content) -> Content:
    return {**content, "state": {}, "undelivered": []}


def position_in(content: Content) -> Position:
    position = content["position"]
    return Position(position["epoch"], position["step"], position["mid_epoch"])


def origin_of(content: Content) -> str:
    """The branch that its run began with."""
    return str(content["records"]["lineage"][0][0])
