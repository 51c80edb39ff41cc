"""A Transformers Trainer under `busrun verify`: its epochs are short, and it publishes nothing."""

import functools
from typing import Any

from busrun.data.feed import length_of


def cut_length(loader: Any, args: Any, epoch_steps: int | None) -> int | None:
    length = length_of(loader)
    return min(length, epoch_steps * args.gradient_accumulation_steps) if length and epoch_steps else length


@functools.cache
def prepare_trainers(epoch_steps: int | None) -> None:
    """A restart finds its epoch from the loader's length, which the Trainer reads before it calls any callback."""
    from transformers import Trainer

    plan: Any = Trainer.set_initial_training_values

    def plan_short_epochs(trainer: Any, args: Any, loader: Any, *others: Any, **keywords: Any) -> Any:
        args.push_to_hub = False
        length = cut_length(loader, args, epoch_steps)
        return plan(trainer, args, _Shorter(loader, length) if length else loader, *others, **keywords)

    Trainer.set_initial_training_values = plan_short_epochs  # type: ignore[method-assign,assignment]
    Trainer.init_hf_repo = lambda *_, **__: None  # type: ignore[method-assign]


class _Shorter:
    def __init__(self, loader: Any, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
