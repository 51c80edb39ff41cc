"""What a federation keeps in its checkpoints: the global model, the strategy's state, and where it stands."""

from collections.abc import Mapping
from typing import Any

from busrun.federation.model import GlobalModel
from busrun.federation.strategies import Strategy
from busrun.protocol.names import new_id
from busrun.state.plain import freeze, thaw
from busrun.state.registry import Registry
from busrun.state.staging import Staging
from busrun.state.state_adapters import StateAdapter


class FederationState:
    def __init__(self, strategy: Strategy) -> None:
        self.model = GlobalModel()
        self.strategy = strategy
        self.run = new_id()
        self.first_round = 0
        """The rounds that earlier federations of this name had made."""
        self.essence: dict[str, str] = {}
        self.leaving: list[str] = []
        """Sites that have run out of epochs, and have yet to be dismissed."""
        self.uncounted: dict[str, Any] | None = None
        """Of a round that the model includes already: its sites, their samples, and its metrics so far."""
        self.has_only_first_weights = False
        """Whether the model is still the first site's, and no average."""
        self.shortfall: str | None = None
        """Why it has ended for want of sites, if it has."""
        self.knows_shortfall = True
        """False after loading a checkpoint from before that was saved."""
        self._saved_strategy: Any = None

    def registry(self) -> Registry:
        registry = Registry({"model": self.model})
        registry.pieces = {"model": _ModelAdapter("model", self.model), "ledger": _Uncopied("ledger", self)}
        return registry

    def begin_anew(self, first_round: int, only_to_end: bool) -> None:
        """One that only ends hands out the last one's average, and so keeps the id by which its sites know that."""
        self.run = self.run if only_to_end else new_id()
        self.first_round, self.leaving, self.uncounted = first_round, [], None

    def continue_strategy(self) -> None:
        kind, state = self._saved_strategy
        if kind == type(self.strategy).__name__:
            self.strategy.load_state_dict(state)

    def forget_saved_strategy(self) -> None:
        self._saved_strategy = None

    def state_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in _SAVED}
        own |= {"has_only_first_weights": self.has_only_first_weights, "shortfall": self.shortfall}
        return {**own, "strategy": self._saved_strategy or (type(self.strategy).__name__, self.strategy.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({key: state[key] for key in _SAVED})
        self.has_only_first_weights = state.get("has_only_first_weights", False)
        self.shortfall, self.knows_shortfall = state.get("shortfall"), "shortfall" in state
        self._saved_strategy = state["strategy"]


_SAVED = ("run", "first_round", "essence", "leaving", "uncounted")


class _Uncopied(StateAdapter):
    """Nothing changes while a checkpoint is written, so that needs no copy."""

    def capture(self, staging: Staging) -> Any:
        return freeze(self.read(), self.path, lambda tensor, _: tensor.detach())


class _ModelAdapter(_Uncopied):
    """Saved as any module is. It takes whatever shapes its checkpoint has."""

    kind = "module"

    def read(self) -> Any:
        parameters = dict.fromkeys(sorted(self.value.parameter_names), True)
        return {"weights": self.value.weights, "training": {}, "requires_grad": parameters}

    def restore(self, saved: Any) -> None:
        if saved["weights"]:
            self.value.adopt(thaw(saved["weights"], lambda tensor: tensor), saved["requires_grad"])
