"""What makes a run the same run: the rules for continuing from a checkpoint. Nothing here touches a checkpoint."""

import hashlib
import re
import shlex
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from busrun.protocol.names import is_secret
from busrun.state.accelerators import model_name
from busrun.state.registry import Registry
from busrun.torch_compat.objects import SCHEDULER_COUNTERS
from busrun.worker.link.displaying import displayable
from busrun.worker.options import Options

# How long a run goes on and where it runs do not change what its steps compute.
_INCIDENTAL = re.compile(
    r"((max|num|n|total)[-_])?(train[-_])?(epochs|steps|iters|iterations)|until[-_]step|num[-_]workers|device"
)

Described = dict[str, str]

# A notebook cell may run again on the objects that the last run has trained. Each is known by how that run left it.
_left_behind: "weakref.WeakKeyDictionary[Any, tuple[Described, Described]]" = weakref.WeakKeyDictionary()


def essential_arguments(arguments: Sequence[str]) -> list[str]:
    kept, skip = [], False
    for argument in arguments:
        name, has_value, _ = argument.partition("=")
        if _INCIDENTAL.fullmatch(name.lstrip("-")) and (name.startswith("--") or has_value):
            skip = not has_value
        elif skip and not argument.startswith("--"):
            skip = False
        else:
            kept.append(argument)
            skip = False
    return kept


def describe_run(options: Options, registry: Registry) -> dict[str, Described]:
    """A change of `given`, `params` or `starting` makes it another run. One of `source` or `platform` only warns."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    # A notebook kernel's arguments are its own, and differ each time.
    arguments = essential_arguments(sys.argv[1:]) if main and "ipykernel" not in sys.modules else []
    config = {
        f"config {key}": repr(value) for key, value in options.launch.config.items() if not _INCIDENTAL.fullmatch(key)
    }
    starting: Described = {}
    for key, owner in _owners(registry).items():
        settings = _settings_of(owner)
        when_left, at_start = _left_behind.get(owner, (None, settings))
        starting |= {f"{key}.{name}": text for name, text in (at_start if when_left == settings else settings).items()}
    devices = {each.device.type for module in registry.modules.values() for each in module.parameters()}
    return {
        "given": {"arguments": shlex.join(arguments) or "(none)", **config},
        "params": {f"params[{key!r}]": repr(displayable(value)) for key, value in options.params.items()},
        "starting": starting,
        "source": {"source": _digest(options.launch.source or main)},
        "platform": {
            "torch": str(torch.__version__),
            "the kind of device": ", ".join(sorted(devices)),
            "the number of CPU threads": str(torch.get_num_threads()) if "cpu" in devices else "",
            **_describe_gpus(registry),
        },
    }


def note_leaving(registry: Registry, description: Mapping[str, Described]) -> None:
    for key, owner in _owners(registry).items():
        prefix = f"{key}."
        at_start = {
            name.removeprefix(prefix): text for name, text in description["starting"].items() if name.startswith(prefix)
        }
        _left_behind[owner] = _settings_of(owner), at_start


def differences(old: Mapping[str, Described], new: Mapping[str, Described], *parts: str) -> list[str]:
    lines = []
    for part in parts:
        before, now = old[part], new[part]
        # Another release of torch may give an optimizer a setting more or less, and one of busrun may note more.
        keys = before.keys() & now.keys() if part in ("starting", "platform") else before.keys() | now.keys()
        lines += [
            f"{key}: was {before.get(key, '(not set)')}, is {now.get(key, '(not set)')}"
            for key in sorted(keys)
            # The first release noted a config's secrets too.
            if before.get(key) != now.get(key) and not (key.startswith("config env.") and is_secret(key))
        ]
    return lines


def _describe_gpus(registry: Registry) -> Described:
    devices = [torch.device(each) for each in registry.devices()]
    described = {"the model of GPU": ", ".join(sorted(set(map(model_name, devices))))} if devices else {}
    if any(each.type == "cuda" for each in devices):
        described["cuDNN"] = str(torch.backends.cudnn.version())
    return described


def _owners(registry: Registry) -> dict[str, Any]:
    return {**{key: piece.value for key, piece in registry.optimizers.items()}, **registry.schedulers}


def _settings_of(owner: Any) -> Described:
    if isinstance(owner, torch.optim.Optimizer):
        return {
            f"param_groups[{index}].{name}": repr(displayable(value))
            for index, group in enumerate(owner.param_groups)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
    settings = {name: value for name, value in owner.state_dict().items() if name not in SCHEDULER_COUNTERS}
    return {"type": type(owner).__name__, **{name: repr(displayable(value)) for name, value in settings.items()}}


def _digest(source: str | None) -> str:
    try:
        return hashlib.sha256(Path(source).read_bytes()).hexdigest() if source else ""
    except OSError:
        return ""
