"""Restoring what has no parts but its values: arrays and random generators."""

import functools
import random
from typing import Any

import numpy as np
import torch
from torch import nn

from busrun.found import arrays, making, mapped
from busrun.found.baseline import WHOLE
from busrun.found.making import MISSING
from busrun.found.matching import ALL, Match, Round
from busrun.found.node import ABSENT, Context, Node
from busrun.state.randomness import SEEDS, kind_of, read_state, set_seed_sequence
from busrun.state.shards import is_sharded
from busrun.torch_compat.objects import TENSOR_HOOKS, set_hook_table

_BIT_GENERATORS = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}


def restore_array(round: Round, match: Match) -> Any:
    value = _restore_values(round, match)
    if value is not MISSING and (match.saved.slots or (match.node and match.node.slots)):
        round.to_fill.append(functools.partial(_set_attributes, round, match, round.read(value, match.path())))
    return value


def _set_attributes(round: Round, match: Match, node: Node) -> None:
    saved, marks = match.saved.slots, ALL if WHOLE in match.marks else match.marks
    gone = [key for key in node.slots if key not in saved and key in marks]
    slots = round.slots(node, saved, match.known, marks)
    for name in TENSOR_HOOKS:
        if name in gone or (name in slots and slots[name] is not getattr(node.value, name)):
            round.to_place.append(functools.partial(set_hook_table, node.value, name, slots.get(name)))
        slots.pop(name, None)
    making.write_attributes(node.value, slots, gone)


def _restore_values(round: Round, match: Match) -> Any:
    description, trains, content, digest, gradient = match.saved.detail
    present, source = match.present, None
    if description is None or is_sharded(present) or (not round.is_first and match.node and match.marks is ALL):
        return present
    if content and content[0] == "view":
        return _view(round, match)
    if content and match.node and match.node.is_weight_like and round.whole.lies_in_a_weight(present):
        # It has come to since, and filling it would change that weight.
        present.data = present.data.clone()
    if content:
        stored = round.whole.stored[content[1]] if content[0] == "tensor" else content[1]
        source = arrays.from_stored(description, stored, is_constant=content[0] == "constant")
    if digest is not None and (source := _for_unchanged(round, match, source)) is MISSING:
        return present
    value = _fill_or_make(round, match, source)
    if isinstance(value, torch.Tensor) and value.is_leaf and not value.is_inference():
        value.requires_grad_(trains)
        if type(gradient) is int:
            value.grad = round.whole.stored[gradient].to(value, copy=True)
        # True stands for one that has been used, or that an optimizer saves.
        elif gradient is not None and value.grad is not None and id(value) not in round.optimized:
            value.grad = value.grad.zero_() if gradient and not value.grad.is_sparse else None
    return value


def _view(round: Round, match: Match) -> Any:
    description, _, (_, part, place), *_ = match.saved.detail
    owner, present = round.part(part, ABSENT, match.path), match.present
    if owner is MISSING or not arrays.fits_in(owner, place):
        return present
    view = arrays.view_of(owner, description, place)
    is_buffer = match.marks is not ALL and match.node and match.node.is_weight_like and isinstance(owner, torch.Tensor)
    if is_buffer or (isinstance(present, nn.Parameter) and isinstance(owner, nn.Parameter)):
        present.data = view
        return present
    if match.marks is ALL:
        return view
    # It is the same view, unless the loop has given it other memory.
    return present if WHOLE not in match.marks or arrays.fill(present, description, view) else view


def _for_unchanged(round: Round, match: Match, source: Any) -> Any:
    """What to fill one with that the loop had not changed by then. None if it is right, and MISSING if it cannot be."""
    description, *_, digest, _ = match.saved.detail
    node, known, report = match.node, match.known, round.report
    if node and arrays.is_readable(node.value) and round.baseline.digest_of(node) == digest:
        return None
    if node is None or (known and known.digest == digest):
        source = known.spare if source is None and known and known.digest == digest else source
        report.lost |= {match.path()} if source is None else set()
        return MISSING if source is None else source
    is_base = bool(node.context & Context.BASE)
    can_put_back = (
        (round.whole.trusts_script or is_base) and source is not None and arrays.fits(node.value, description)
    )
    if can_put_back and not arrays.owns_memory(node.value):
        place = _place_in(match.saved.detail[2])
        can_put_back = bool(place and mapped.written_place(node.value) == place and mapped.copy_aside(place))
    (report.put_back if can_put_back else report.differing).add(match.path())
    report.other_base |= {match.path()} if is_base and not can_put_back else set()
    return source if can_put_back else MISSING


def _fill_or_make(round: Round, match: Match, source: Any) -> Any:
    present, (description, _, content, *_) = match.present, match.saved.detail
    place = _place_in(content) if source is not None else None
    if place and (array := _fill_file(round, match, source, place)) is not None:
        return array
    # A new one that merely stands in its place may be a view of something else, such as the data.
    if present is not MISSING and (match.marks is not ALL or source is None or isinstance(present, nn.Parameter)):
        if (source is None and not isinstance(present, torch.Tensor)) or arrays.fill(present, description, source):
            return present
    elif present is not MISSING and arrays.digest_of(present) == arrays.digest_of(source):
        return present
    value, kind = arrays.make(description, source), round.definitions.find(match.saved.type)
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)) or kind is torch.Tensor:
        return value
    return nn.Parameter(value, requires_grad=False) if kind is nn.Parameter else value.as_subclass(kind)


def _fill_file(round: Round, match: Match, source: Any, place: list[Any]) -> Any:
    """The mapped array to go on with. None if only one in memory is to be had."""
    present, is_scripts = match.present, match.marks is not ALL
    is_there = mapped.written_place(present) == place or (is_scripts and mapped.stands_for(present, place))
    if is_scripts and not is_there:
        round.report.differing.add(match.path())
        return present
    if (array := present if is_there else mapped.open_at(place)) is not None:
        if arrays.digest_of(array) == arrays.digest_of(source):
            return array
        if (is_there or mapped.may_fill(place)) and arrays.fill(array, match.saved.detail[0], source):
            return array
    round.report.lost.add(f"the file behind {match.path()}")
    return None


def _place_in(content: list[Any] | None) -> Any:
    """That of the file which it was written to, if any."""
    return content[2] if content and len(content) > 2 else None


def restore_mapped(_round: Round, match: Match) -> Any:
    if match.node and (match.marks is not ALL or match.node.detail == match.saved.detail):
        return match.present
    array = mapped.open_at(match.saved.detail)
    return MISSING if array is None else array


def restore_random(round: Round, match: Match) -> Any:
    generator, device, state = match.present, match.saved.detail[0], read_state(match.saved.detail[1])
    seeds = state.pop(SEEDS, None) if isinstance(state, dict) else None
    if generator is MISSING:
        if device:
            generator = torch.Generator(device)
        elif isinstance(state, tuple):
            generator = random.Random()
        else:
            bits = _BIT_GENERATORS[state["bit_generator"]]()
            generator = np.random.RandomState(bits) if "gauss" in state else np.random.Generator(bits)
    elif not (WHOLE in match.marks or round.whole.trusts_script):
        return generator
    access = kind_of(generator)
    assert access
    if seeds:
        set_seed_sequence(generator, seeds)
    access.set(generator, state)
    return generator
