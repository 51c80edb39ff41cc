"""busrun: the remote control for PyTorch training. The names in `__all__` are public."""

import os

# At once, because a script may start its loader's workers before it attaches.
from busrun import loader_shield  # noqa: F401

# That is FORK_VARIABLE, whose module takes long to import.
if "BUSRUN_FORK" in os.environ:
    from busrun.worker.fork_files import watch_files

    watch_files()

# Importing `typing` would take longer than all the rest.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from busrun.bus import Bus, connect
    from busrun.loops import batches, configure, current, epochs, log, steps
    from busrun.protocol.errors import BusrunError
    from busrun.protocol.records import Record
    from busrun.protocol.snapshot import Snapshot
    from busrun.trainer.evaluator import Evaluator
    from busrun.trainer.hooks import expose
    from busrun.trainer.trainer import Trainer
    from busrun.worker.attach import attach
    from busrun.worker.run import Run

__all__ = [
    "Bus",
    "BusrunError",
    "Evaluator",
    "Record",
    "Run",
    "Snapshot",
    "Trainer",
    "attach",
    "batches",
    "configure",
    "connect",
    "current",
    "epochs",
    "expose",
    "log",
    "steps",
]

# Loaded on first use, so that a control script never pays for importing torch.
_HOMES = {
    "Bus": "busrun.bus",
    "BusrunError": "busrun.protocol.errors",
    "Evaluator": "busrun.trainer.evaluator",
    "Record": "busrun.protocol.records",
    "Run": "busrun.worker.run",
    "Snapshot": "busrun.protocol.snapshot",
    "Trainer": "busrun.trainer.trainer",
    "attach": "busrun.worker.attach",
    "connect": "busrun.bus",
    "expose": "busrun.trainer.hooks",
    **dict.fromkeys(("batches", "configure", "current", "epochs", "log", "steps"), "busrun.loops"),
}


def __getattr__(name: str) -> "Any":
    import importlib

    from busrun.garbage import making_lasting_objects

    if name in ("adapters", "federation"):
        return importlib.import_module(f"busrun.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'busrun' has no attribute {name!r}; it has {', '.join(__all__)}")
    with making_lasting_objects():
        home = importlib.import_module(_HOMES[name])
    # Kept, since `busrun.log` is looked up at every step.
    globals()[name] = value = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
