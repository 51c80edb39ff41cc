"""The `sitecustomize` of a run under `busrun verify`, which chooses what the script leaves to chance.

Seeds and clocks are varied one at a time, so a value that differs for lack of a seed can be told from a duration.
"""

import contextlib
import importlib
import importlib.util
import itertools
import os
import random
import sys
import time
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

SEED_VARIABLE = "BUSRUN_FIRST_SEED"
HURRY_VARIABLE = "BUSRUN_HURRY"

# It shows in a duration of whole seconds, minutes or hours.
_LEAP_SECONDS = 3661


class _AfterImport:
    """Importing them here would come before a script that sets their environment."""

    def __init__(self, waiting: dict[str, Callable[[Any], object]]) -> None:
        self._waiting = waiting

    def find_spec(self, name: str, *_where: object) -> ModuleSpec | None:
        if (seed := self._waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            # This may be only a look at whether it is installed.
            self._waiting[name] = seed
        if spec and (loader := spec.loader):
            run = loader.exec_module

            def run_and_seed(module: Any) -> None:
                run(module)
                if module.__name__ == name:
                    seed(module)

            vars(loader)["exec_module"] = run_and_seed
        return spec


def _install(seed: int) -> None:
    def seed_torch(module: Any) -> None:
        module.default_generator.manual_seed(seed)

    def seed_numpy(module: Any) -> None:
        module.seed(seed)
        # Where default_rng() takes its entropy from.
        module.bit_generator.randbits = random.Random(seed).getrandbits

    random.seed(seed)
    sys.meta_path.insert(0, _AfterImport({"torch": seed_torch, "numpy.random": seed_numpy}))


def _hurry(clock: Callable[[], float]) -> Callable[[], float]:
    """Each reading by the script is much later than the last. Libraries have time-outs, and get the true time."""
    readings, libraries = itertools.count(), (os.__file__.removesuffix("os.py"), "<")

    def read() -> float:
        caller = sys._getframe(1)
        file, package = caller.f_code.co_filename, str(caller.f_globals.get("__package__"))
        is_library = file.startswith(libraries) or "-packages" in file or package.partition(".")[0] == "busrun"
        return clock() + (0 if is_library else next(readings) * _LEAP_SECONDS)

    # Unlike a function, and like the clock itself, it does not become a method as a class's attribute.
    return staticmethod(read)


def _give_way() -> None:
    """To the `sitecustomize` that this one hides, if there is one."""
    sys.path.remove(str(Path(__file__).parent))
    own = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _install(int(os.environ.get(SEED_VARIABLE, "0")) + int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0))
    for name in ("time", "perf_counter", "monotonic") if os.environ.get(HURRY_VARIABLE) else ():
        setattr(time, name, _hurry(getattr(time, name)))
    _give_way()
