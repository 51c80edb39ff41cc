"""Strategies for `federate`. The names in `__all__` are public; docs/federation.md describes them."""

from busrun.federation.averaging import Update, average
from busrun.federation.strategies import FedAdam, FedAvg, FedAvgM, FedProx, Strategy

__all__ = ["FedAdam", "FedAvg", "FedAvgM", "FedProx", "Strategy", "Update", "average"]
