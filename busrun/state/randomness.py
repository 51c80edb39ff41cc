"""The random generators of torch, NumPy and Python behind one interface."""

import contextlib
import copy
import functools
import hashlib
import random
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from busrun.state import twisters
from busrun.state.accelerators import backend_in_use, devices_in_use, is_present
from busrun.state.instances import instances_of
from busrun.torch_compat.rnn_dropout import read_dropout_state, write_dropout_state

Result = TypeVar("Result")


class Kind(NamedTuple):
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


def _set_legacy_numpy(generator: Any, state: dict[str, Any]) -> None:
    if state["bit_generator"] == "MT19937":
        # NumPy reads the key item by item, which takes 48 µs from an array and 4 from a list.
        state = {**state, "state": {**state["state"], "key": state["state"]["key"].tolist()}}
    generator.set_state(state)


def _seed_legacy_numpy(generator: Any, seed: int) -> None:
    generator.seed(seed % 2**32)


_TORCH = Kind(torch.Generator.get_state, torch.Generator.set_state, torch.Generator.manual_seed)
_PYTHON = Kind(lambda g: g.getstate(), lambda g, state: g.setstate(state), lambda g, seed: g.seed(seed))
_LEGACY_NUMPY = Kind(lambda g: g.get_state(legacy=False), _set_legacy_numpy, _seed_legacy_numpy)
_NUMPY = Kind(
    lambda g: g.bit_generator.state,
    lambda g, state: setattr(g.bit_generator, "state", state),
    lambda g, seed: setattr(g.bit_generator, "state", type(g.bit_generator)(seed).state),
)
_KINDS = {
    torch.Generator: _TORCH,
    random.Random: _PYTHON,
    np.random.RandomState: _LEGACY_NUMPY,
    np.random.Generator: _NUMPY,
}

SEEDS = "seed_sequence"
GLOBAL_GENERATORS: dict[str, Any] = {"torch": torch.default_generator, "numpy": np.random, "python": random}


def kind_of(value: object) -> Kind | None:
    """None for anything but a generator whose state can be saved."""
    if value is np.random or value is random:
        return _PYTHON if value is random else _LEGACY_NUMPY
    if issubclass(type(value), random.SystemRandom):
        return None
    return next((kind for base, kind in _KINDS.items() if issubclass(type(value), base)), None)


def seed_sequence_of(generator: object) -> dict[str, Any] | None:
    """What a NumPy generator's `spawn` goes by, which is no part of its state."""
    sequence = generator.bit_generator.seed_seq if isinstance(generator, np.random.Generator) else None
    return dict(sequence.state) if isinstance(sequence, np.random.SeedSequence) else None


def set_seed_sequence(generator: np.random.Generator, saved: Mapping[str, Any]) -> None:
    if isinstance(sequence := generator.bit_generator.seed_seq, np.random.SeedSequence):
        sequence.__init__(**saved)  # type: ignore[misc]


def write_state(state: Any) -> Any:
    """As MessagePack can hold it."""
    match state:
        case dict():
            return {key: write_state(each) for key, each in state.items()}
        case tuple():
            return ["tuple", *map(write_state, state)]
        case np.ndarray():
            return ["array", state.dtype.name, state.tolist()]
        case torch.Tensor():
            return state.numpy().tobytes()
    return state


def read_state(saved: Any) -> Any:
    match saved:
        case dict():
            return {key: read_state(each) for key, each in saved.items()}
        case ["tuple", *items]:
            return tuple(map(read_state, items))
        case ["array", dtype, items]:
            return np.array(items, dtype)
        case bytes():
            return torch.frombuffer(bytearray(saved), dtype=torch.uint8)
    return saved


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Generators:
    """Named generators that are saved, restored and seeded together."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._members = [(name, each, kind) for name, each in named.items() if (kind := kind_of(each))]

    def states(self, only: Container[str] | None = None) -> dict[str, Any]:
        return {name: kind.get(each) for name, each, kind in self._members if only is None or name in only}

    def noted_states(self) -> dict[str, Callable[[], Any]]:
        """For states that are taken at each batch, and seldom used."""
        return {
            name: twisters.note_state(each) or functools.partial(copy.copy, kind.get(each))
            for name, each, kind in self._members
        }

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, generator, kind in self._members:
            if name in states:
                kind.set(generator, states[name])

    def seed(self, seed: int) -> None:
        for name, generator, kind in self._members:
            kind.seed(generator, derive_seed(seed, name))

    def call_seeded(self, seed: int, function: Callable[[], Result]) -> Result:
        """What `function` draws depends on `seed` alone, and what is drawn afterwards does not depend on it at all."""
        states = self.states()
        try:
            self.seed(seed)
            return function()
        finally:
            self.restore(states)


_GLOBALS = Generators(GLOBAL_GENERATORS)
_RNN_DROPOUT = "cuDNN's RNN dropout"
_rnns: weakref.WeakSet[torch.nn.RNNBase] = weakref.WeakSet()


def generator_states(only: Container[str] | None = None) -> dict[str, Any]:
    """Of the global generators. Each GPU's is under that device's name."""
    return _GLOBALS.states(only) | _states_on_gpus(only)


def generator_marks() -> dict[str, bytes]:
    """For each of those, bytes that change when it is drawn from. Its state would take ten times as long to read."""
    bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_twister = type(bits) is np.random.MT19937
    return {
        "torch": torch.default_generator.get_state().numpy().tobytes(),
        "numpy": twisters.numpys_words(bits) if is_twister else ascii(bits.state).encode(),
        "python": twisters.pythons_words(twisters.PYTHONS_GLOBAL),
        **{name: each.numpy().tobytes() for name, each in _states_on_gpus(None).items()},
    }


def _states_on_gpus(only: Container[str] | None) -> dict[str, Any]:
    on_gpus = devices_in_use() if hasattr(backend := backend_in_use(), "get_rng_state") else ()
    return {str(each): backend.get_rng_state(each) for each in on_gpus if only is None or str(each) in only}


def note_rnns() -> None:
    """Those whose dropout has a state of its own if they are on a GPU."""
    if torch.cuda.is_initialized():
        _rnns.update(each for each in instances_of(torch.nn.RNNBase) if each.dropout and each.num_layers > 1)


def global_states() -> dict[str, Any]:
    devices = {each.device for rnn in _rnns for each in rnn.parameters() if each.is_cuda}
    dropout = {str(each): read_dropout_state(each) for each in devices if torch.backends.cudnn.enabled}
    return generator_states() | ({_RNN_DROPOUT: dropout} if dropout else {})


def restore_global_states(states: Mapping[str, Any]) -> None:
    _GLOBALS.restore(states)
    # The first release's checkpoints have a list.
    on_gpus = {f"cuda:{index}": each for index, each in enumerate(states.get("cuda", ()))}
    for name, state in (on_gpus | {name: each for name, each in states.items() if ":" in name}).items():
        if is_present(name):
            torch.get_device_module(device := torch.device(name)).set_rng_state(state, device)
    for name, state in states.get(_RNN_DROPOUT, {}).items():
        if state is not None and is_present(name) and torch.backends.cudnn.enabled:
            write_dropout_state(torch.device(name), state)


@contextlib.contextmanager
def randomness_kept() -> Iterator[None]:
    """For code that an unbroken run would not have run."""
    states = global_states()
    try:
        yield
    finally:
        restore_global_states(states)
