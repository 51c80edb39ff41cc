"""Tensors, modules, optimizers and schedulers."""

import collections
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

COMPILED_CHILD = "_orig_mod"
EXTRA_STATE = "_extra_state"
HAS_STEPPED = "_opt_called"
"""torch's note on an optimizer. Without it, a scheduler that steps first after a restart warns of a wrong order."""
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
SCHEDULER_COUNTERS = ("_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial")


def built_accelerator() -> torch.device | None:
    """The kind that this torch is built for. Before 2.7, `torch.accelerator` raises if there is none."""
    device = torch._C._get_accelerator()
    return None if device.type == "cpu" else device


def version_of(tensor: torch.Tensor) -> int:
    """It counts changes in place, but for those through `.data`."""
    return tensor._version


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """It keeps its values in a way of its own, as a sharded or a packed tensor does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def swap_contents(one: torch.Tensor, other: torch.Tensor) -> None:
    """Data and autograd's notes. `torch.utils.swap_tensors` refuses a parameter that DDP holds, and swaps types too."""
    torch._C._swap_tensor_impl(one, other)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Also of one that is not coalesced."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    return any(getattr(parameter, name, None) for name in (*TENSOR_HOOKS, "_in_backward_optimizers"))


def hook_tables(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that it has. They lie outside its `__dict__`."""
    if tensor._backward_hooks is None and tensor._post_accumulate_grad_hooks is None:
        return {}
    return {name: table for name in TENSOR_HOOKS if (table := getattr(tensor, name)) is not None}


def set_hook_table(tensor: torch.Tensor, name: str, table: Any) -> None:
    if table is None:
        # torch keeps calling a table that was taken off.
        getattr(tensor, name).clear()
    else:
        setattr(tensor, name, table)
        _skip_numbers(table)


def has_own_loading(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def inner_schedulers(scheduler: object) -> Any:
    """Of a SequentialLR or a ChainedScheduler."""
    return vars(scheduler).get("_schedulers", ())


PARAMETER_TABLE = "_parameters"
MODULE_TABLES = ("_modules", PARAMETER_TABLE, "_buffers")
"""Whose entries a script spells as the module's own attributes."""
HOOK_TABLES = frozenset(
    {name for name, each in vars(nn.Module()).items() if isinstance(each, dict | set)} - {*MODULE_TABLES}
)
"""Of each module, and nearly always empty."""
COMPILER = "torch._dynamo"
_WRAPPERS = ("torch.nn.parallel.", f"{COMPILER}.", "torch.distributed.")
_OPTIMIZERS_OWN = ("step", "_zero_grad_profile_name", "_wrapped_by_lr_sched")


def own_attributes(value: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """Of a module or an optimizer, less what torch keeps for this process: reducers, compiled code, patched methods."""
    is_wrapper = type(value).__module__.startswith(_WRAPPERS)
    if isinstance(value, torch.optim.Optimizer):
        if is_wrapper and "optim" in attributes:
            return {name: attributes[name] for name in ("optim", "param_groups")}
        return {name: each for name, each in attributes.items() if name not in _OPTIMIZERS_OWN}
    if isinstance(value, torch.jit.ScriptModule):
        return {**dict(value.named_parameters()), **dict(value.named_buffers())}
    if is_wrapper and not manages_parameters(value):
        return {name: attributes[name] for name in ("_modules", "training") if name in attributes}
    return {name: each for name, each in attributes.items() if name not in HOOK_TABLES or each}


def wraps(value: object) -> str | None:
    """For a wrapper that a script may add or leave off from one start to the next: its name for what it wraps."""
    if issubclass(type(value), nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return COMPILED_CHILD if issubclass(type(value), nn.Module) and type(value).__name__ == "OptimizedModule" else None


def manages_parameters(module: object) -> bool:
    """FSDP swaps them between whole and sharded by itself, and adds hooks when it is first used."""
    return type(module).__module__.startswith("torch.distributed.fsdp.")


def is_flattened(array: object) -> bool:
    """One of FullyShardedDataParallel's flat parameters, or a view of one, which it makes anew for each pass."""
    if "torch.distributed.fsdp" not in sys.modules or not isinstance(array, torch.Tensor):
        return False
    return "_fsdp_flattened" in vars(array if array._base is None else array._base)


def saved_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """Those that an ordinary state dict has, with none of its hooks run."""
    for each in module.modules():
        yield from (tensor for tensor in each._parameters.values() if tensor is not None)
        passing = each._non_persistent_buffers_set
        yield from (tensor for name, tensor in each._buffers.items() if tensor is not None and name not in passing)


def prepare_empty(value: object) -> None:
    """What its constructor would have done for torch itself."""
    if isinstance(value, nn.Module):
        nn.Module.__init__(value)
    elif isinstance(value, torch.optim.Optimizer):
        torch.optim.Optimizer.__setstate__(value, {"defaults": {}, "state": collections.defaultdict(dict)})


def note_hooks(module: nn.Module) -> None:
    _skip_numbers([key for name in HOOK_TABLES for key in vars(module).get(name, ())])


def _skip_numbers(keys: Iterable[object]) -> None:
    """A hook that is added later must not take the number of one that was restored."""
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(each + 1 for each in keys if type(each) is int)])


def copy_module_versions(state_dict: object, copy: Any) -> None:
    """`load_state_dict` goes by them."""
    if versions := getattr(state_dict, "_metadata", None):
        copy._metadata = versions
