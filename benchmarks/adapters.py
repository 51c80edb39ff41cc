"""What each adapter adds to its framework's step."""

import contextlib
import io
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun
from benchmarks.harness import Row, against_first, live_bus
from benchmarks.loop import one_thread, small_mlp

STEPS, WARM_UP, ROUNDS = 300, 20, 31

Keywords = dict[str, Any] | None


class Stopwatch:
    """Inside the model, so that neither a run's start nor its end counts."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.model = small_mlp()
        self.model.register_forward_pre_hook(lambda *_: self.times.append(time.perf_counter()))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(10)] * (STEPS // 10)

    def step_seconds(self) -> float:
        return (self.times[-1] - self.times[WARM_UP]) / (len(self.times) - 1 - WARM_UP)


def adapter_steps() -> Iterator[Row]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    jobs = {"Ignite": _ignite, "MONAI": _monai, "Lightning": _lightning, "Transformers": _transformers}
    for name, job in jobs.items():
        with live_bus() as (directory, bus), one_thread(), _quietly():
            keywords = {"bus": directory, "resume": "never"}
            bare, ours = against_first([_measure(job, None), _measure(job, keywords)], ROUNDS)
            assert bus.status("trainer")[0].step == STEPS
            assert bus.metrics("trainer")
        yield Row(
            f"Step of {name} with its adapter, on a bus", ours, f"Bare {name}", bare, "1.03x", ours <= 1.03 * bare
        )


def _measure(job: Callable[[Stopwatch, Keywords], None], keywords: Keywords) -> Callable[[], float]:
    def measure() -> float:
        watch = Stopwatch()
        job(watch, keywords)
        return watch.step_seconds()

    return measure


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield
    logging.disable(logging.NOTSET)


def _attach(engine: Any, watch: Stopwatch, keywords: Keywords) -> Any:
    if keywords:
        busrun.adapters.ignite.attach(engine, state={"model": watch.model, "optimizer": watch.optimizer}, **keywords)
    return engine


def _ignite(watch: Stopwatch, keywords: Keywords) -> None:
    from ignite.engine import create_supervised_trainer

    _attach(create_supervised_trainer(watch.model, watch.optimizer, cross_entropy), watch, keywords).run(watch.batches)


def _monai(watch: Stopwatch, keywords: Keywords) -> None:
    from monai.engines.trainer import SupervisedTrainer

    engine = SupervisedTrainer("cpu", 1, watch.batches, watch.model, watch.optimizer, cross_entropy, decollate=False)
    _attach(engine, watch, keywords).run()


def _lightning(watch: Stopwatch, keywords: Keywords) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            loss = cross_entropy(watch.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return watch.optimizer

    module = Module()
    module.add_module("model", watch.model)
    callbacks = [busrun.adapters.lightning.Callback(**keywords)] if keywords else []
    silent: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **silent)
    trainer.fit(module, DataLoader[Any](watch.batches, batch_size=None))  # type: ignore[arg-type]


def _transformers(watch: Stopwatch, keywords: Keywords) -> None:
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": cross_entropy(watch.model(inputs), labels)}

    model = Model()
    model.add_module("model", watch.model)
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in watch.batches]
    callbacks = [busrun.adapters.transformers.Callback(**keywords)] if keywords else []
    with tempfile.TemporaryDirectory() as output:
        options: dict[str, Any] = {"save_strategy": "no", "logging_steps": 10, "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(output, num_train_epochs=1, per_device_train_batch_size=1, **options)
        Trainer(model, arguments, lambda batch: batch[0], data, callbacks=callbacks).train()
