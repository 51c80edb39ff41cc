"""With ddp_spawn, each `fit` has new processes. Only their parent knows how many have come before."""

import functools
import sys
from typing import Any

from busrun.adapters.hosted import Adapter
from busrun.adapters.stages import count_stage


def number_spawned_fits() -> None:
    """No hook of a callback's runs in the parent."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        launcher = sys.modules[f"{package}.strategies.launchers.multiprocessing"]._MultiProcessingLauncher
        launcher.launch = _counting(launcher.launch)


def _counting(launch: Any) -> Any:
    @functools.wraps(launch)
    def counted(*arguments: Any, trainer: Any = None, **keywords: Any) -> Any:
        for callback in trainer.callbacks if trainer and trainer.state.fn == "fit" else ():
            if isinstance(callback, Adapter):
                callback.stage_numbers = count_stage(callback.options())
        return launch(*arguments, trainer=trainer, **keywords)

    return counted
