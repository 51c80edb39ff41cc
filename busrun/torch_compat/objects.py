"""Tensors, modules, optimizers and schedulers."""

import torch
from torch import nn

COMPILED_CHILD = "_orig_mod"
EXTRA_STATE = "_extra_state"
HAS_STEPPED = "_opt_called"
"""torch's note on an optimizer. Without it, a scheduler that steps first after a restart warns of a wrong order."""
SCHEDULER_COUNTERS = ("_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial")


def version_of(tensor: torch.Tensor) -> int:
    """It counts changes in place, but for those through `.data`."""
    return tensor._version


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Also of one that is not coalesced."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    hooks = ("_post_accumulate_grad_hooks", "_backward_hooks", "_in_backward_optimizers")
    return any(getattr(parameter, name, None) for name in hooks)


def has_own_loading(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
