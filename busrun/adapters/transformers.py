"""`Callback`, for a Transformers Trainer."""

import traceback
from typing import Any

from busrun.adapters.extras import needs_extra
from busrun.adapters.hosted import TrainerAdapter
from busrun.protocol.errors import UsageError

with needs_extra("transformers", "transformers", "accelerate"):
    from transformers import Trainer, TrainerCallback

    from busrun.adapters.transformers_train import Train, give_folder_of_its_own

__all__ = ["Callback"]


class Callback(TrainerAdapter, TrainerCallback):
    """Puts `Trainer.train` on a bus: `Trainer(..., callbacks=[Callback()])`."""

    checkpoint = None
    """A script may pass it as `resume_from_checkpoint`, though a run continues by itself."""

    _train: Train | None = None

    def __init__(self, **keywords: Any) -> None:
        """It takes the keywords of `busrun.attach`."""
        super().__init__(**keywords)
        if self.options().launch.probe:
            # `busrun verify` must publish nothing, and the Trainer makes its repository before it calls any callback.
            Trainer.init_hf_repo = lambda *_, **__: None  # type: ignore[method-assign]

    def on_init_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        # Before the script looks there for a checkpoint to resume from.
        give_folder_of_its_own(args, self.options())

    def on_train_begin(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if self._train:
            self._train.unpatch()
        self._train = Train(_calling_trainer(state), self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if not self.hosted:
            raise UsageError(
                "this Trainer has a training loop of its own in place of Transformers' (_inner_training_loop), in "
                "which busrun cannot stop or go back. Use the Trainer's, or leave busrun out."
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_parts: Any) -> None:
        if self._train:
            self._train.log(logs or {})

    def on_train_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        self._train = None


def _calling_trainer(state: object) -> Trainer:
    """A callback is given all of its parts, but not the Trainer."""
    owners = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if "self" in frame.f_code.co_varnames
    )
    for owner in owners:
        if isinstance(owner, Trainer) and owner.state is state:
            return owner
    raise UsageError("this callback is for transformers.Trainer and its subclasses.")
