"""Everything that the user registered with `state=`."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from busrun.protocol.errors import UsageError
from busrun.protocol.names import model_key
from busrun.state.pieces import GeneratorPiece, ModulePiece, OptimizerPiece, piece_for
from busrun.state.randomness import Generators
from busrun.state.staging import Staging


class Registry:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise UsageError(
                f"state= takes a dict with string keys, such as {{'model': model, 'optimizer': optimizer}}, "
                f"not a {type(state).__name__}."
            )
        self.pieces = {key: piece_for(key, value) for key, value in state.items() if value is not None}
        pieces = self.pieces.items()
        self.modules: dict[str, nn.Module] = {key: each.value for key, each in pieces if isinstance(each, ModulePiece)}
        self.optimizers = {key: each for key, each in pieces if isinstance(each, OptimizerPiece)}
        self.generators = Generators({key: each.value for key, each in pieces if isinstance(each, GeneratorPiece)})
        # Accelerate's wrapper keeps the real one in `scheduler`.
        self.schedulers = {
            key: each.value
            for key, each in pieces
            if isinstance(getattr(each.value, "scheduler", each.value), LRScheduler)
        }

    def model(self) -> nn.Module:
        return self.modules[model_key(list(self.modules))]

    def holds(self, value: object) -> bool:
        return any(piece.value is value for piece in self.pieces.values())

    def capture(self, staging: Staging) -> dict[str, Any]:
        return {key: {"kind": piece.kind, "saved": piece.capture(staging)} for key, piece in self.pieces.items()}

    def misfits(self, saved: Mapping[str, Any]) -> list[str]:
        """Why pieces that are both saved and registered cannot be restored."""
        problems = []
        for key, piece in self.pieces.items():
            if key in saved:
                kind = saved[key]["kind"]
                problem = (
                    piece.misfit(saved[key]["saved"]) if kind == piece.kind else f"{kind} there, {piece.kind} here"
                )
                problems += [f"{piece.path}: {problem}"] if problem else []
        return problems

    def restore(self, saved: Mapping[str, Any]) -> None:
        # Modules first: an optimizer's state takes its shape and device from their parameters.
        for key in sorted(self.pieces, key=lambda key: key not in self.modules):
            if key in saved:
                self.pieces[key].restore(saved[key]["saved"])
