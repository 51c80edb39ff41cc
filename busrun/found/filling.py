"""Restoring what has no parts but its values: arrays, random generators, and the iterators of DataLoaders."""

import collections
import itertools
import random
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from busrun.found import arrays
from busrun.found.baseline import WHOLE, Baseline, Known
from busrun.found.definitions import Definitions
from busrun.found.graph import Saved
from busrun.found.making import MISSING
from busrun.found.moments import WAITING, swap_random_state
from busrun.found.node import Node
from busrun.state.plain import thaw
from busrun.state.randomness import kind_of
from busrun.torch_compat import loader_iterators

_BIT_GENERATORS = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}


@dataclass
class Report:
    """Paths, as the script spells them."""

    lost: set[str] = field(default_factory=set)
    differing: set[str] = field(default_factory=set)
    """What the loop had not changed, and this process has made otherwise."""
    put_back: set[str] = field(default_factory=set)
    """The same, but restored all the same."""


@dataclass
class Filler:
    stored: Sequence[Any]
    baseline: Baseline
    report: Report
    trusts_script: bool
    optimized: Container[int]

    def array(
        self,
        saved: Saved,
        node: Node | None,
        known: Known | None,
        marks: Container[Any],
        owner: Any,
        definitions: Definitions,
        path: Callable[[], str],
        is_filled: bool,
    ) -> Any:
        description, trains, content, digest, gradient = saved.detail
        present = MISSING if node is None else node.value
        if description is None or is_filled:
            return present
        if content and content[0] == "view":
            if owner is MISSING or not arrays.fits_in(owner, content[2]):
                return present
            view = arrays.view_of(owner, description, content[2])
            if saved.origin is None or present is MISSING:
                return view
            # It is the same view, unless the loop has given it other memory.
            return present if WHOLE not in marks or arrays.fill(present, description, view) else view
        source = self._source(description, content)
        if digest is not None:
            if node is None or self.baseline.digest_of(node) != digest:
                is_as_made = known is not None and known.digest == digest
                source = known.spare if source is None and known and is_as_made else source
                if (
                    not is_as_made
                    and node
                    and not (self.trusts_script and source is not None and arrays.fits(present, description))
                ):
                    self.report.differing.add(path())
                    return present
                if source is None:
                    self.report.lost.add(path())
                    return present
                if not is_as_made:
                    self.report.put_back.add(path())
            else:
                source = None
        value = self._fill_or_make(saved, present, source, definitions)
        if isinstance(value, torch.Tensor) and value.is_leaf and not value.is_inference():
            value.requires_grad_(trains)
            self._set_gradient(value, gradient)
        return value

    def _source(self, description: list[Any], content: list[Any] | None) -> Any:
        if content is None:
            return None
        stored = self.stored[content[1]] if content[0] == "tensor" else content[1]
        return arrays.from_stored(description, stored, is_constant=content[0] == "constant")

    def _fill_or_make(self, saved: Saved, present: Any, source: Any, definitions: Definitions) -> Any:
        description = saved.detail[0]
        # A new one that merely stands in its place may be a view of something else, such as the data.
        if present is not MISSING and (saved.origin or source is None or isinstance(present, nn.Parameter)):
            if (source is None and not isinstance(present, torch.Tensor)) or arrays.fill(present, description, source):
                return present
        elif present is not MISSING and source is not None and arrays.digest_of(present) == arrays.digest_of(source):
            return present
        value, kind = arrays.make(description, source), definitions.find(saved.type)
        if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)) or kind is torch.Tensor:
            return value
        return nn.Parameter(value, requires_grad=False) if kind is nn.Parameter else value.as_subclass(kind)

    def _set_gradient(self, tensor: torch.Tensor, gradient: int | bool | None) -> None:
        """True stands for one that has been used, or that an optimizer saves."""
        if type(gradient) is int:
            tensor.grad = self.stored[gradient].to(tensor, copy=True)
        elif gradient is False and id(tensor) not in self.optimized:
            tensor.grad = None
        elif gradient and tensor.grad is not None and id(tensor) not in self.optimized:
            tensor.grad = None if tensor.grad.is_sparse else tensor.grad.zero_()

    def random(self, saved: Saved, present: Any, has_changed: bool) -> Any:
        device, place = saved.detail
        state = thaw(self.stored[place])
        if present is MISSING:
            if device:
                present = torch.Generator(device)
            elif isinstance(state, tuple):
                present = random.Random()
            else:
                bits = _BIT_GENERATORS[state["bit_generator"]]()
                present = np.random.RandomState(bits) if "gauss" in state else np.random.Generator(bits)
        elif not (has_changed or self.trusts_script):
            return present
        access = kind_of(present)
        assert access
        access.set(present, state)
        return present

    def loader(self, iterator: Any, parts: Mapping[Any, Any], place: Mapping[str, Any], path: str) -> None:
        if any(each is MISSING for each in parts.values()):
            self.report.lost.add(path)
            return
        is_alike = loader_iterators.is_made_from(iterator, parts, place["settings"])
        is_stream = loader_iterators.is_stream(parts) and loader_iterators.stream_of(parts) is None
        if is_stream and not (place["is_idle"] or place["is_over"]):
            now = loader_iterators.place_of(iterator) if is_alike else None
            if not (now and now["seed"] == place["seed"] and now["given"] <= place["given"]):
                loader_iterators.remake(iterator, parts, place["settings"], place["seed"], is_empty=False)
            behind = place["given"] - loader_iterators.place_of(iterator)["given"]
            collections.deque(itertools.islice(iterator, behind), maxlen=0)
            return
        if not is_alike or is_stream:
            loader_iterators.remake(iterator, parts, place["settings"], place["seed"], is_empty=True)
        loader_iterators.set_waiting_batches(iterator, parts.get(WAITING, ()), place["given"])
        loader_iterators.set_parts(iterator, parts)
        if "workers" in place:
            loader_iterators.ask_workers(iterator, swap_random_state, place["workers"])
