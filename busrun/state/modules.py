"""A module's weights under the same keys whether it is plain, wrapped for data parallelism or compiled."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import PeftAdapter
from busrun.protocol.names import listing
from busrun.state import lora
from busrun.state.shards import Shard, Stored, is_sharded, laid_out
from busrun.torch_compat.objects import COMPILED_CHILD, EXTRA_STATE, has_own_loading

TrainingFlags = list[tuple[nn.Module, bool]]


def unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    inner = dict(module.named_children()).get(COMPILED_CHILD)
    return module if inner is None else unwrap(inner)


def canonical(key: str) -> str:
    # Parts of a model may be compiled on their own.
    if COMPILED_CHILD not in key:
        return key
    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD)


def has_shards(module: nn.Module) -> bool:
    """After a forward pass with no backward, `fully_shard` leaves a root with whole parameters until it is asked."""
    return any(map(is_sharded, (*module.parameters(), *module.buffers()))) or _has_layer_of_fsdp(module, "FSDPModule")


def has_flat_shards(module: nn.Module) -> bool:
    """As under FullyShardedDataParallel. All ranks have to ask for its weights together."""
    return _has_layer_of_fsdp(module, "FullyShardedDataParallel")


def _has_layer_of_fsdp(module: nn.Module, name: str) -> bool:
    # Not imported here: that takes a while, and a script that uses it has done it.
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), name, None)
    return kind is not None and any(isinstance(each, kind) for each in module.modules())


def weights_of(module: nn.Module) -> dict[str, Any]:
    with _whole_on_all_ranks(module):
        weights = without_frozen_base(module, unwrap(module).state_dict())
    return {canonical(key): value for key, value in weights.items()}


def without_frozen_base(module: nn.Module, state_dict: Any) -> Any:
    if not (base := lora.frozen_base(unwrap(module))):
        return state_dict
    kept = copy.copy(state_dict)
    for key in state_dict:
        # A quantized weight has its scales under its own name.
        if key in base or key.rpartition(".weight.")[0] + ".weight" in base:
            del kept[key]
    return kept


def peft_adapter_of(module: nn.Module) -> PeftAdapter | None:
    adapter = lora.adapter_of(unwrap(module))
    return adapter and adapter.replace(prefix=canonical(adapter.prefix))


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return {canonical(key): value for key, value in unwrap(module).named_parameters()}


def submodules_of(module: nn.Module) -> dict[str, nn.Module]:
    return {canonical(key): value for key, value in unwrap(module).named_modules()}


def passes_filter(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob, or the name of a submodule."""
    return any(fnmatchcase(name, each) or name.startswith(f"{each}.") for each in patterns)


def names_kept_back(module: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Those that pass the filter, and any other name of the same tensors."""
    if not patterns:
        return set()
    if has_flat_shards(module):
        raise BusrunError("private weights cannot be kept back under FullyShardedDataParallel. Use fully_shard.")
    own = {canonical(key): value for key, value in unwrap(module).state_dict(keep_vars=True).items()}
    chosen = {key for key in own if passes_filter(key, patterns)}
    tensors = {id(own[key]) for key in chosen if isinstance(own[key], torch.Tensor)}
    return chosen | {key for key, value in own.items() if id(value) in tensors}


def modes_of(modules: Iterable[nn.Module]) -> TrainingFlags:
    return [(each, each.training) for module in modules for each in module.modules()]


def set_modes(modes: TrainingFlags) -> None:
    for module, training in modes:
        module.training = training


@contextlib.contextmanager
def modes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    modes = modes_of(modules)
    try:
        yield
    finally:
        set_modes(modes)


def is_unbuilt(module: nn.Module) -> bool:
    """Whether a lazy layer has yet to see its first batch."""
    return any(nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers()))


def misfit(module: nn.Module, weights: Mapping[str, Any]) -> str | None:
    """How the weights differ from what the module needs."""
    own, elastic = weights_of(module), _self_loading_buffers(module)
    if base := _base_of(module):
        own |= {key: base[key] for key in base.keys() & weights.keys()}
    reshaped = [
        f"{key} is {_shape(weights[key])} there and {_shape(value)} here"
        for key, value in own.items()
        if key in weights
        and isinstance(value, torch.Tensor)
        and not nn.parameter.is_lazy(value)
        and not key.endswith(EXTRA_STATE)
        and key not in elastic
        and _shape(weights[key]) != _shape(value)
    ]
    problems = {"missing": own.keys() - weights.keys(), "unexpected": weights.keys() - own.keys(), "shapes": reshaped}
    return "; ".join(f"{label}: {listing(keys, most=8)}" for label, keys in problems.items() if keys) or None


def load_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """All of them or none: `load_state_dict` alone copies what fits before it raises."""
    if adapter := peft_adapter_of(module):
        own_names = {lora.stored_name(key, adapter): key for key in weights_of(module)}
        weights = {own_names.get(key, key): each for key, each in weights.items()}
    if problem := misfit(module, weights):
        raise BusrunError(f"the weights do not fit the model ({problem}).")
    inner, base = unwrap(module), _base_of(module)
    # A base that has been written to would go into every checkpoint.
    weights = {key: each for key, each in weights.items() if key not in base or not _equals(base[key], each)}
    with _whole_on_all_ranks(module):
        # The module's own state dict has its spelling of the keys, and the version notes that loading looks at.
        state = inner.state_dict()
        for key in [key for key in state if canonical(key) not in weights]:
            del state[key]
        state.update(laid_out({key: weights[canonical(key)] for key in state}, state))
        inner.load_state_dict(state, strict=not base)
    for key in base.keys() & weights.keys():
        lora.take_out_of_base(base[key])


def _base_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return {canonical(key): each for key, each in lora.frozen_base(unwrap(module)).items()}


def _equals(own: torch.Tensor, given: object) -> bool:
    return isinstance(given, torch.Tensor) and own.dtype == given.dtype and torch.equal(own, given.to(own.device))


@contextlib.contextmanager
def _whole_on_all_ranks(module: nn.Module) -> Iterator[None]:
    """Whatever kind of state dict the script has chosen for its own saves."""
    if not has_flat_shards(module):
        yield
        return
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT):
            yield


def _self_loading_buffers(module: nn.Module) -> set[str]:
    """Their modules may resize them to fit, as the observers of quantization do."""
    return {
        f"{name}.{buffer}".lstrip(".")
        for name, each in submodules_of(module).items()
        # A norm layer has its own loading too, but only to supply a counter that old files lack.
        if has_own_loading(each) and not hasattr(each, "running_mean")
        for buffer, _ in each.named_buffers(recurse=False)
    }


def _shape(value: object) -> str:
    if isinstance(value, Shard | Stored):
        return str(list(value.shape))
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"{'' if value.layout == torch.strided else 'sparse '}{list(value.shape)}"
