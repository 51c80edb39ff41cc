"""`Callback`, for a Lightning Trainer."""

import signal
from typing import Any

from busrun.adapters.extras import needs_extra
from busrun.adapters.hosted import TrainerAdapter

with needs_extra("lightning", "lightning", "pytorch_lightning"):
    import lightning.pytorch
    import pytorch_lightning

    from busrun.adapters.lightning_fit import Fit
    from busrun.adapters.lightning_spawn import number_spawned_fits

__all__ = ["Callback"]

number_spawned_fits()


class Callback(TrainerAdapter, lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Puts `Trainer.fit` on a bus: `Trainer(callbacks=[Callback()])`."""

    # Lightning passes over these, which saves a few percent of a small step.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]
    on_train_batch_start = None  # type: ignore[assignment]

    _fit: Fit | None = None

    def setup(self, trainer: Any, _module: Any, stage: str) -> None:
        # `configure_optimizers` may begin on the data, to count the steps.
        if stage == "fit":
            self._let_go_of_fit()
            self._fit = Fit(trainer, self)
            if type(self).on_train_batch_end is Callback.on_train_batch_end and not self.options().settings.recover:
                vars(self)["on_train_batch_end"] = None

    def on_fit_start(self, _trainer: Any, _module: Any) -> None:
        if self._fit:
            self._fit.describe()

    def on_train_batch_end(self, _trainer: Any, _module: Any, outputs: Any, _batch: Any, _index: int) -> None:
        if self.hosted and self._fit:
            self._fit.note_outputs(outputs)

    def on_validation_start(self, _trainer: Any, _module: Any) -> None:
        if self.hosted and self._fit:
            self._fit.log_news()

    def on_exception(self, trainer: Any, _module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and trainer.state.fn == "fit":
            _exit_as_interrupted(trainer)
        self._let_go_of_fit()

    def teardown(self, _trainer: Any, _module: Any, stage: str) -> None:
        if stage == "fit":
            self._let_go_of_fit()

    def _let_go_of_fit(self) -> None:
        if fit := self._fit:
            self._fit = None
            fit.unpatch()


def _exit_as_interrupted(trainer: Any) -> None:
    """Lightning's teardown is followed by an exit with 1, which would pass for a failure, and by no hook."""

    def tear_down_and_exit() -> None:
        del trainer._teardown
        trainer._teardown()
        # As Lightning does with the ranks that it has started as copies of the script.
        if type(launcher := trainer.strategy.launcher).__name__ == "_SubprocessScriptLauncher":
            launcher.kill(signal.SIGKILL)
        raise SystemExit(128 + signal.SIGINT)

    trainer._teardown = tear_down_and_exit
