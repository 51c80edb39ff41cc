"""Reading a checkpoint on all ranks, also when they are another number or on other GPUs than wrote it."""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec import structs

from busrun.checkpoint.content import Content
from busrun.checkpoint.files import Checkpoint, at_epoch_start, read_part
from busrun.data.resharing import Seen
from busrun.notices import say
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.optimizers import OptimizerAdapter
from busrun.state.plain import freeze
from busrun.state.staging import Staging
from busrun.worker.moving import moved_to
from busrun.worker.run_state import random_states
from busrun.worker.worker import Worker


def read_together(worker: Worker, choose: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Rank 0 chooses a checkpoint and checks all its files. Each rank then has its own part of it."""
    ranks, chosen = worker.ranks, None

    def look() -> str | None:
        nonlocal chosen
        chosen = choose()
        return str(chosen.path) if chosen else None

    path = ranks.decide("the choice of a checkpoint", look)
    if path is None:
        return None
    checkpoint = ranks.together("reading a checkpoint", lambda: chosen or read_part(Path(path), ranks.rank, ranks.size))
    checkpoint = structs.replace(checkpoint, content=moved_to(checkpoint.content, worker.devices))
    if checkpoint.ranks == ranks.size:
        return checkpoint
    if worker.registry.has_flat_shards():
        raise BusrunError(
            f"the checkpoint {path} is of {checkpoint.ranks} rank(s), and there are {ranks.size} now. The optimizer's "
            f"state under FullyShardedDataParallel fits only the same number. Start it on {checkpoint.ranks}, or "
            f"{START_OVER}."
        )
    content, way = _for_other_ranks(_with_mean_gradients(checkpoint))
    if ranks.leads:
        say(
            f"the checkpoint is of {checkpoint.ranks} rank(s), and there are {ranks.size} now. Its state is loaded"
            f"{way}. The bits may differ from an unbroken run's: this resume is not exact."
        )
    else:
        # Rank 0's would give all ranks the same dropout masks.
        content["random"] = freeze(random_states(worker), "random", Staging().copy)
        content["records"] = freeze(worker.recorder.capture(), "records", Staging().copy)
        content["epoch_random"], content["undelivered"] = None, []
    return structs.replace(checkpoint, content=content)


def _for_other_ranks(content: Content) -> tuple[Content, str]:
    position = content["position"]
    if seen := content.get("seen"):
        way = f", and the rest of epoch {position['epoch']} is shared anew, so that each sample is seen once"
        return {**content, "seen": list(Seen(*seen)._replace(is_reshared=True))}, way
    if position.get("counts_steps"):
        return content, ", and any pass over a DistributedSampler starts from its beginning"
    way = f", and epoch {position['epoch']} starts from its beginning, since busrun cannot share its batches anew"
    return at_epoch_start(content), way if position["batch"] else ""


def _with_mean_gradients(checkpoint: Checkpoint) -> Content:
    """Those that wait for an update are each rank's own under `no_sync`, and DDP is yet to average them."""
    assert checkpoint.path
    content = checkpoint.content
    state = dict(content["state"])
    for key, piece in content["state"].items():
        waiting = piece["saved"]["gradients"] if piece["kind"] == OptimizerAdapter.kind else ()
        if any(type(each) is torch.Tensor for each in waiting):
            parts = (read_part(checkpoint.path, rank, checkpoint.ranks) for rank in range(checkpoint.ranks))
            columns = zip(*(each.content["state"][key]["saved"]["gradients"] for each in parts), strict=True)
            means = [sum(each) / len(each) if {*map(type, each)} == {torch.Tensor} else each[0] for each in columns]
            state[key] = {**piece, "saved": {**piece["saved"], "gradients": means}}
    return {**content, "state": state}
