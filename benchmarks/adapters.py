"""What each adapter adds to its framework's step."""

import contextlib
import functools
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun
from benchmarks.harness import Row, live_bus
from benchmarks.turns import STEPS, Job, step_seconds

Keywords = dict[str, Any] | None


def adapter_steps() -> Iterator[Row]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    jobs = {"Ignite": _ignite, "MONAI": _monai, "Lightning": _lightning, "Transformers": _transformers}
    for name, train in jobs.items():
        with live_bus() as (directory, bus), _quietly():
            keywords = {"bus": directory, "resume": "never"}
            bare, ours = step_seconds(*(functools.partial(train, keywords=each) for each in (None, keywords)))
            assert bus.status("trainer")[0].step == STEPS
            assert bus.metrics("trainer")
        yield Row(
            f"Step of {name} with its adapter, on a bus", ours, f"Bare {name}", bare, "1.03x", ours <= 1.03 * bare
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield
    logging.disable(logging.NOTSET)


def _attach(engine: Any, job: Job, keywords: Keywords) -> Any:
    if keywords:
        busrun.adapters.ignite.attach(engine, state={"model": job.model, "optimizer": job.optimizer}, **keywords)
    return engine


def _ignite(job: Job, keywords: Keywords) -> None:
    from ignite.engine import create_supervised_trainer

    _attach(create_supervised_trainer(job.model, job.optimizer, cross_entropy), job, keywords).run(job.batches)


def _monai(job: Job, keywords: Keywords) -> None:
    from monai.engines.trainer import SupervisedTrainer

    engine = SupervisedTrainer("cpu", 1, job.batches, job.model, job.optimizer, cross_entropy, decollate=False)
    _attach(engine, job, keywords).run()


def _lightning(job: Job, keywords: Keywords) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            loss = cross_entropy(job.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return job.optimizer

    module = Module()
    module.add_module("model", job.model)
    callbacks = [busrun.adapters.lightning.Callback(**keywords)] if keywords else []
    silent: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **silent)
    trainer.fit(module, DataLoader[Any](job.batches, batch_size=None))  # type: ignore[arg-type]


def _transformers(job: Job, keywords: Keywords) -> None:
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": cross_entropy(job.model(inputs), labels)}

    model = Model()
    model.add_module("model", job.model)
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in job.batches]
    callbacks = [busrun.adapters.transformers.Callback(**keywords)] if keywords else []
    with tempfile.TemporaryDirectory() as output:
        options: dict[str, Any] = {"save_strategy": "no", "logging_steps": 10, "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(output, num_train_epochs=1, per_device_train_batch_size=1, **options)
        Trainer(model, arguments, lambda batch: batch[0], data, callbacks=callbacks).train()
