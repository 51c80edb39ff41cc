"""The state of the dropout between an RNN's layers, which cuDNN keeps outside the generator.

torch has one for each GPU, and draws it anew at the first use after the generator was seeded or set
(`get_dropout_state` in ATen's cudnn/RNN.cpp). It shows only as an argument of the kernel, so a tiny RNN is started, and
stopped before that runs.
"""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


class _Stop(Exception):
    pass


class _Spy(TorchDispatchMode):
    def __init__(self, may_make: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state: torch.Tensor | None = None
        self._may_make = may_make

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator.overloadpacket is _aten._cudnn_rnn:
            self.state = arguments[-1]
            raise _Stop
        if operator.overloadpacket is _aten.random_:
            if not self._may_make:
                raise _Stop
            # The seed of a state that is about to be written over. The generator must not move for it.
            return arguments[0].zero_()
        return operator(*arguments, **keywords or {})


def read_dropout_state(device: torch.device) -> torch.Tensor | None:
    """A copy, or None if the next use draws it anew."""
    state = _find(device, may_make=False)
    if state is None:
        # Looking has used up torch's note that it is to be drawn anew.
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    return None if state is None else state.clone()


def write_dropout_state(device: torch.device, saved: torch.Tensor) -> None:
    """After the generator has been set."""
    if (state := _find(device, may_make=True)) is not None and state.shape == saved.shape:
        state.copy_(saved)
    else:
        # It is of another model of GPU.
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


def _find(device: torch.device, may_make: bool) -> torch.Tensor | None:
    spy = _Spy(may_make)
    with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device), contextlib.suppress(_Stop):
        given, hidden = (torch.zeros(layers, 1, 1, device=device, dtype=torch.float32) for layers in (1, 2))
        weights = [given.new_zeros(1, 1) for _ in range(4)]
        with spy:
            torch.rnn_tanh(given, hidden, weights, False, 2, 0.5, True, False, False)
    return spy.state
