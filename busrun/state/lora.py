"""A model with PEFT's adapters, such as LoRA. The script loads its frozen base, which is no part of its weights."""

import contextlib
import enum
import functools
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from busrun.protocol.messages import PeftAdapter
from busrun.state.shards import is_sharded
from busrun.torch_compat.objects import is_flattened, version_of

_BASE = "base_model.model."
_AS_LOADED = "_busrun_version_as_loaded"


def frozen_base(module: nn.Module) -> dict[str, nn.Parameter]:
    """By each of their names. Not a sharded one, which only the ranks together can compare with a checkpoint's."""
    base = {}
    for prefix, holder in _holders(module):
        names = ((each, name.partition(".")[0]) for each in holder.modules() for name in _adapters_in(each))
        parts = (getattr(each, name, None) for each, name in names)
        adapters = {id(each) for part in parts if isinstance(part, nn.Module) for each in part.parameters()}
        adapters |= _resized_embeddings(holder) | {id(each) for each in _prompt_parameters(holder).values()}
        for name, each in holder.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            if not (_is_trained(each) or id(each) in adapters or is_sharded(each) or is_flattened(each)):
                base[name] = each
    return base


def take_out_of_base(parameter: nn.Parameter) -> None:
    """It has been given values that no pretrained model has."""
    vars(parameter)[_AS_LOADED] = -1


def _is_trained(parameter: nn.Parameter) -> bool:
    """Also one that has been frozen again since."""
    if parameter.requires_grad:
        vars(parameter).setdefault(_AS_LOADED, version_of(parameter))
        return True
    return _AS_LOADED in vars(parameter) and vars(parameter)[_AS_LOADED] != version_of(parameter)


def end_of_base(module: nn.Module) -> list[nn.Parameter]:
    """Its last tensors, up to the size of what trains. A head that the script has drawn at random is among them."""
    base = {id(each): each for each in frozen_base(module).values()}
    room = sum(each.nbytes for each in module.parameters() if each.requires_grad) if base else 0
    last = list(reversed(base.values()))
    sizes = itertools.accumulate(each.nbytes for each in last)
    return [each for each, size in zip(last, sizes, strict=True) if size <= room]


def adapter_of(module: nn.Module) -> PeftAdapter | None:
    """If it has just one."""
    holders = list(_holders(module))
    if len(holders) != 1 or len(configs := holders[0][1].peft_config) != 1:  # type: ignore[arg-type]
        return None
    (prefix, holder), [(name, config)] = holders[0], configs.items()  # type: ignore[union-attr,operator]
    # PEFT's file has what an encoder makes of its prompt, from which the encoder cannot be trained on.
    if _prompt_parameters(holder).keys() - {f"{name}.embedding.weight"}:
        return None
    kinds = {each.__name__ for each in type(holder).__mro__}
    stored = "" if "PeftModel" in kinds else "base_model." if "BaseTuner" in kinds else _BASE
    # AdaLoRA's pruned ranks are among the weights, as zeros, and its pattern would have PEFT expect them cut out.
    whole = {"rank_pattern": None} if type(config).__name__ == "AdaLoraConfig" else {}
    text = json.dumps({**config.to_dict(), "inference_mode": True, **whole}, indent=2, sort_keys=True, default=_as_json)
    return PeftAdapter(name=name, config=text, prefix=prefix, stored_prefix=stored)


def stored_name(key: str, adapter: PeftAdapter) -> str:
    """As PEFT's own file has it."""
    if not key.startswith(adapter.prefix):
        return key
    name, key = re.escape(adapter.name), key.removeprefix(adapter.prefix)
    key = re.sub(rf"\.lora_magnitude_vector\.{name}\.weight$", ".lora_magnitude_vector", key)
    if re.fullmatch(rf"prompt_encoder\.{name}\.embedding\.weight", key):
        return "prompt_embeddings"
    own_names = rf"\.modules_to_save\.{name}(?=\.)|\.{name}(?=(\.[^.]+)?$)"
    return adapter.stored_prefix + re.sub(own_names, "", key)


def _holders(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost submodules that PEFT has adapted, each with what its keys begin with."""
    # Not imported here: a script that uses it has done that.
    if (layer := getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None)) is None:
        return
    if isinstance(getattr(module, "peft_config", None), dict):
        if _prompt_parameters(module) or any(isinstance(each, layer) for each in module.modules()):
            yield prefix, module
        return
    for name, child in module.named_children():
        yield from _holders(child, f"{prefix}{name}.")


def _prompt_parameters(holder: nn.Module) -> dict[str, nn.Parameter]:
    """With prompt or prefix tuning, which adapt no layer."""
    encoders = dict(holder.named_children()).get("prompt_encoder")
    return {} if encoders is None else dict(encoders.named_parameters())


def _resized_embeddings(holder: Any) -> set[int]:
    """Their new rows are in no pretrained model, so PEFT saves them too."""
    config: Any = getattr(holder, "config", None)
    size, source = getattr(config, "vocab_size", None), getattr(config, "name_or_path", None)
    if not (size and source) or _vocabulary_in(config.from_pretrained, source) in (None, size):
        return set()
    layers = filter(None, (holder.get_input_embeddings(), holder.get_output_embeddings()))
    return {id(each) for layer in layers for each in layer.parameters()}


@functools.cache
def _vocabulary_in(load: Any, source: str) -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return int(load(source, local_files_only=True).vocab_size)
    return None


def _adapters_in(layer: nn.Module) -> tuple[str, ...]:
    return tuple(vars(layer).get("adapter_layer_names") or getattr(type(layer), "adapter_layer_names", ()))


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else value.value if isinstance(value, enum.Enum) else str(value)
