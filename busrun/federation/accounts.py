"""Whether what a site says of its round can be true."""

from collections.abc import Mapping
from typing import Any

from busrun.protocol.errors import BusrunError
from busrun.protocol.model import Invalid, JsonValue
from busrun.protocol.rounds import Account, Plan

MOST_SAMPLES_PER_STEP = 10**9


def read_account(result: JsonValue, number: int, plan: Plan) -> Account:
    try:
        account = Account.parse(result, strict=True)
    except Invalid as error:
        raise BusrunError(f"its account of the round is malformed ({error})") from None
    if account.number != number:
        raise BusrunError(f"it is an update for round {account.number}")
    if not 0 <= account.steps <= (plan.steps or 2**40):
        raise BusrunError(f"it claims {account.steps} steps")
    return account


def training_samples(uncounted: Mapping[str, Any], site: str) -> float:
    """In the round that waits for its scores. An older checkpoint has only the sum over all sites."""
    samples: float = uncounted.get("samples", {}).get(site, uncounted["values"]["samples"] / len(uncounted["sites"]))
    return samples


def samples_of(site: str, account: Account, plan: Plan) -> int:
    declared = plan.samples_per_step
    per_step = declared.get(site) if isinstance(declared, dict) else declared
    samples = account.samples if per_step is None else per_step * account.steps
    if samples is None:
        raise BusrunError(
            "its samples cannot be counted, since its batches do not come from a DataLoader that batches them. "
            "Give --samples-per-step (samples_per_step=), or have its loop call run.declare_samples(n)"
        )
    if not 0 < samples <= account.steps * MOST_SAMPLES_PER_STEP:
        raise BusrunError(f"it claims {samples} samples in {account.steps} steps")
    return samples
