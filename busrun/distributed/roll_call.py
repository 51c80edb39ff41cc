"""What ranks settle through their process group's store, before they have a channel of their own."""

import json
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from busrun.distributed.ranks import is_in_group
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing
from busrun.torch_compat.distributed import default_store

_PROBE_SECONDS = 2.0
_PROBE_TAG = 0x627573
_NOTICE_SECONDS = 30.0
_ROLL_CALL_SECONDS = 1800.0


def roll_call(topic: str, word: str = "", of: range | None = None) -> tuple[Any, list[str]]:
    """Each rank leaves its word, and waits for those `of` the others, by default all. With a store for this once."""
    # A process may attach again and again, with one store.
    default, rank = default_store(), dist.get_rank()
    store = dist.PrefixStore(f"busrun/{topic}/{default.add(f'busrun/{topic}/count/{rank}', 1)}", default)
    store.set(f"here/{rank}", word)
    awaited, began = of or range(dist.get_world_size()), time.monotonic()
    next_probe, next_notice = began + _PROBE_SECONDS, began + _NOTICE_SECONDS
    while absent := [str(other) for other in awaited if not store.check([f"here/{other}"])]:
        now = time.monotonic()
        if now - began > _ROLL_CALL_SECONDS:
            raise BusrunError(f"rank {listing(absent)} did not attach. Every rank of the process group has to.")
        if now > next_probe:
            next_probe = now + _PROBE_SECONDS
            if dead := [other for other in absent if _has_died(int(other)) and not store.check([f"here/{other}"])]:
                raise BusrunError(f"rank {listing(dead)} has ended before it came to attach. Its own output says why.")
        if now > next_notice:
            next_notice = now + _NOTICE_SECONDS
            say(f"waiting for rank {listing(absent)} to attach. Every rank of the process group has to.")
        time.sleep(min(0.001 + (now - began) / 10, 1.0))
    return store, [store.get(f"here/{other}").decode() for other in awaited]


def _has_died(rank: int) -> bool:
    """A death does not show in the store. gloo refuses to receive on a connection that has closed."""
    if dist.get_backend() != "gloo":
        return False
    try:
        # Nobody sends this, and it is given up as it is freed.
        dist.irecv(torch.empty(1), rank, tag=_PROBE_TAG)
    except RuntimeError:
        return True
    return False


def has_several_hosts(host: str) -> bool:
    return is_in_group() and len(set(roll_call("hosts", host)[1])) > 1


def decided_by_rank_0(decide: Callable[[], str | None]) -> str | None:
    if not is_in_group():
        return decide()
    told: dict[str, str | None] = {}
    if dist.get_rank() == 0:
        try:
            told["decision"] = decide()
        except BusrunError as error:
            told["refusal"] = str(error)
    heard: dict[str, str | None] = json.loads(roll_call("decision", json.dumps(told), of=range(1))[1][0])
    if "refusal" in heard:
        raise BusrunError(heard["refusal"])
    return heard["decision"]
