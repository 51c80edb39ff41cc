"""The devices `toy:0` and `toy:1`. They stay a process's accelerator for good, so each test starts its own."""

import os
import sys
from pathlib import Path

import torch

NAME = "toy"
LIBRARY_VARIABLE = "SIMULATED_DEVICE_LIBRARY"


def build(folder):
    from torch.utils import cpp_extension

    source = Path(__file__).with_suffix(".cpp")
    return cpp_extension.load("simulated", [str(source)], build_directory=folder, is_python_module=False)


class Gauges:
    """`bytes_in_use`, `capacity`, `waits`, `is_busy`, `has_failed` and `events_destroyed`."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return torch.ops.simulated.read(name)

    def __setattr__(self, name, value):
        torch.ops.simulated.write(name, int(value))


gauges = Gauges()


class Backend:
    """What `torch.cuda` is to CUDA. Each device has a random generator of its own."""

    def __init__(self):
        self.generators = [torch.Generator(), torch.Generator()]
        self.model = "Toy 1"

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(self.generators)

    def current_device(self):
        return torch.accelerator.current_device_index()

    def get_device_name(self, device):
        return self.model

    def memory_reserved(self, device):
        return 0 if torch.device(device).index else gauges.bytes_in_use

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def generator_of(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        return self.generators[self.current_device() if index is None else index]

    def get_rng_state(self, device=NAME):
        return self.generator_of(device).get_state()

    def set_rng_state(self, state, device=NAME):
        self.generator_of(device).set_state(state)


_libraries = []


def install():
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(os.environ[LIBRARY_VARIABLE])
    torch._register_device_module(NAME, backend := Backend())
    on_cpu = torch.ops.simulated.as_cpu_tensor
    kernels, collectives = torch.library.Library("aten", "IMPL"), torch.library.Library("c10d", "IMPL")
    _libraries.extend((kernels, collectives))

    def drawing(method):
        def draw(tensor, *parameters, generator=None):
            getattr(on_cpu(tensor), method)(*parameters, generator=backend.generator_of(tensor.device))
            return tensor

        return draw

    def with_cpu_tensors(value):
        if isinstance(value, list):
            return [with_cpu_tensors(each) for each in value]
        return on_cpu(value) if isinstance(value, torch.Tensor) else value

    def through_gloo(collective):
        return lambda *arguments: collective(*with_cpu_tensors(list(arguments)))

    def dropout(tensor, share, _is_training):
        kept = torch.empty_like(tensor).bernoulli_(1 - share)
        return tensor * kept / (1 - share), kept.bool()

    for name in ("normal_", "uniform_", "bernoulli_.float"):
        kernels.impl(name, drawing(name.partition(".")[0]), "PrivateUse1")
    kernels.impl("native_dropout", dropout, "PrivateUse1")
    for name in ("broadcast_", "allreduce_", "allgather_", "barrier"):
        collectives.impl(name, through_gloo(getattr(torch.ops.c10d, name).default), "AutogradPrivateUse1")


if __name__ == "__main__":
    print(build(sys.argv[1]))
