"""Continuing on other GPUs than the checkpoint was written on, as on `cuda:1` in place of `cuda:0`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from busrun.checkpoint.content import FOUND, Content
from busrun.found.graph import pack, unpack


def moves_between(old: Sequence[str], new: Sequence[str]) -> dict[str, str]:
    """Each old device's new one. They trade places, so that no two generators' states land on one device."""
    if len(old) != len(new) or {each.partition(":")[0] for each in old} != {each.partition(":")[0] for each in new}:
        return {}
    freed, taken = [each for each in old if each not in new], [each for each in new if each not in old]
    return {before: now for before, now in zip([*old, *taken], [*new, *freed], strict=True) if before != now}


def moved_to(content: Content, devices: Sequence[str]) -> Content:
    """With its random states and its tensors' places on `devices`, where the model is now."""
    moves = moves_between(content.get("devices", devices), devices)
    if not moves:
        return content
    moved = _renamed(content, moves) | {"description": content["description"]}
    if found := moved.get(FOUND):
        found["graphs"] = pack(_renamed(unpack(found["graphs"]), moves))
        found["ended"] = [(number, pack(_renamed(unpack(each), moves))) for number, each in found["ended"]]
    return cast(Content, moved)


def _renamed(value: Any, moves: Mapping[str, str]) -> Any:
    if type(value) is dict:
        return {_renamed(key, moves): _renamed(item, moves) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_renamed(item, moves) for item in value)
    return moves.get(value, value) if type(value) is str else value
