"""Which tensors of a checkpoint are worth keeping apart, since they are likely to be the same in the next."""

import collections
from collections.abc import Container, Mapping

import torch

from busrun.checkpoint.content import Content
from busrun.checkpoint.tensor_files import with_tensors
from busrun.state.kept_buffers import Large


class Stillness:
    """A wrong guess here costs a write. What is saved goes by the content alone."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, int]] = {}
        """By path, the last digest, and the step at which it was first seen."""

    def choose(self, content: Content, large: Mapping[int, Large], stored: Container[str]) -> dict[str, Large]:
        """By a key that names the content. `stored` has the keys that are kept apart already."""
        step, seen, still = content["position"]["step"], {}, {}
        twins: collections.Counter[str] = collections.Counter()
        for each in _untrained_in(content, large):
            digest, before = each.digest(), self._seen.get(each.path)
            since = before[1] if before and before[0] == digest else step
            seen[each.path] = digest, since
            # Equal tensors must not come back as one.
            key = f"{digest}-{twins[digest]}"
            if key in stored or since != step or (each.is_frozen and before is None):
                still[key] = each
                twins[digest] += 1
        self._seen = seen
        staying = _of_ordinary_modules(content, {id(each.tensor) for each in still.values()}) if still else set()
        return {key: each for key, each in still.items() if id(each.tensor) not in staying}


def _untrained_in(content: Content, large: Mapping[int, Large]) -> list[Large]:
    """Not every buffer is in the content itself: a shard's is not."""
    untrained, found = {key: each for key, each in large.items() if not each.is_trained}, {}

    def note(tensor: torch.Tensor) -> None:
        if id(tensor) in untrained:
            found[id(tensor)] = untrained[id(tensor)]

    if untrained:
        with_tensors(content, note)
    return list(found.values())


def _of_ordinary_modules(content: Content, still: set[int]) -> set[int]:
    """The weights of those that mostly change. They stay whole in `state.pt`, for a plain `torch.load`."""
    staying: set[int] = set()
    for piece in content["state"].values():
        if piece["kind"] == "module":
            weights = piece["saved"]["weights"].values()
            sizes = {id(each): each.numel() * each.element_size() for each in weights if isinstance(each, torch.Tensor)}
            if 2 * sum(sizes[key] for key in still & sizes.keys()) <= sum(sizes.values()):
                staying.update(sizes)
    return staying
