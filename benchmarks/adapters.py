"""What each adapter adds to its framework's step, and what its checkpoints and exports take."""

import contextlib
import functools
import io
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun
from benchmarks.harness import Row, live_bus, timed
from benchmarks.turns import STEPS, Job, step_seconds
from busrun.checkpoint.exports import Export

Keywords = dict[str, Any] | None

_SAVES = 7
_SILENT: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
_PLAIN: dict[str, Any] = {"save_strategy": "no", "logging_steps": 10, "use_cpu": True, "disable_tqdm": True}


def adapter_steps() -> Iterator[Row]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    jobs = {"Ignite": _ignite, "MONAI": _monai, "Lightning": _lightning, "Transformers": _transformers}
    for name, train in jobs.items():
        with live_bus() as (directory, bus), _quietly():
            keywords = {"bus": directory, "resume": "never"}
            bare, ours = step_seconds(*(functools.partial(train, keywords=each) for each in (None, keywords)))
            assert {each.step for each in bus.status()} == {STEPS}
            assert bus.metrics("trainer")
        yield Row(
            f"Step of {name} with its adapter, on a bus", ours, f"Bare {name}", bare, "1.03x", ours <= 1.03 * bare
        )


def adapter_checkpoints() -> Iterator[Row]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    jobs = {"Ignite": _ignite_saves, "Lightning": _lightning_saves, "Transformers": _trainer_saves}
    cases = [(name, train, True) for name, train in jobs.items()]
    for name, train, has_moments in [*cases, ("Transformers, of weights alone", _trainer_saves, False)]:
        with tempfile.TemporaryDirectory() as directory, _quietly():
            train(saves := _Saves(Path(directory), has_moments))
        stall, save = statistics.median(saves.stalls[1:]), statistics.median(saves.own)
        work = f"Stall of a checkpoint of 400 MB under {name}"
        yield Row(work, stall, "Its own save", save, "0.3x", stall <= 0.3 * save)


def lora_export() -> Iterator[Row]:
    import peft
    from transformers.models.gpt2 import GPT2Config, GPT2LMHeadModel

    with live_bus() as (directory, bus), tempfile.TemporaryDirectory() as folder, _quietly():
        base = GPT2LMHeadModel(GPT2Config(n_layer=6))
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, fan_in_fan_out=True, task_type="CAUSAL_LM"))
        with busrun.attach(state={"model": model}, bus=directory) as run:
            list(run.batches(range(1)))
        Export(*bus._weights("trainer", None)).write(Path(folder, "ours"))
        model.save_pretrained(str(Path(folder, "own")))
        files = (Path(folder, each).glob("adapter_*") for each in ("ours", "own"))
        ours, own = (sum(file.stat().st_size for file in each) for each in files)
    yield Row(
        "Export of a LoRA adapter", ours, "PEFT's `save_pretrained`", own, "1.1x", ours <= 1.1 * own, unit="bytes"
    )


class _Saves:
    """A model and an optimizer of 400 MB that have a checkpoint after each step, and that the framework saves too."""

    def __init__(self, directory: Path, has_moments: bool) -> None:
        self.stalls, self.own = list[float](), list[float]()
        self.model = nn.ParameterList(torch.rand(1_000_000 // (3 if has_moments else 1)) for _ in range(100))
        self.optimizer = (torch.optim.AdamW if has_moments else torch.optim.SGD)(self.model.parameters(), lr=0.1)
        self.folder, self._checkpoints = directory / "own", directory / "ours"
        self.keywords = {"bus": False, "checkpoint_dir": self._checkpoints, "checkpoint_every": 1, "keep": 1}
        self._ended: float | None = None

    def loss(self) -> torch.Tensor:
        self.stalls += [time.perf_counter() - self._ended] if self._ended else []
        return torch.stack([each[0] for each in self.model]).sum()

    def end_step(self, save: Callable[[], object]) -> None:
        # A stall is measured with the writer idle, as it is between checkpoints that are minutes apart.
        while [each.name.endswith(f"-{len(self.own)}") for each in self._checkpoints.glob("*-step-*")] != [True]:
            time.sleep(0.01)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.own.append(timed(save))
        self._ended = time.perf_counter()


def _ignite_saves(saves: _Saves) -> None:
    from ignite.engine import Engine
    from ignite.handlers import DiskSaver

    def step(_engine: Any, _batch: Any) -> None:
        saves.loss().backward()
        saves.optimizer.step()
        saves.optimizer.zero_grad()
        saves.end_step(
            lambda: DiskSaver(saves.folder)({key: each.state_dict() for key, each in state.items()}, "all.pt")
        )

    state: dict[str, Any] = {"model": saves.model, "optimizer": saves.optimizer}
    engine = Engine(step)
    busrun.adapters.ignite.attach(engine, state=state, ignore="saves", **saves.keywords)
    engine.run(range(_SAVES))


def _lightning_saves(saves: _Saves) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, _batch: Any) -> torch.Tensor:
            return saves.loss()

        def on_train_batch_end(self, *_: Any) -> None:
            saves.end_step(lambda: trainer.save_checkpoint(saves.folder / "model.ckpt"))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return saves.optimizer

    module = Module()
    module.add_module("model", saves.model)
    callback = busrun.adapters.lightning.Callback(ignore="saves", **saves.keywords)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **_SILENT)
    trainer.fit(module, DataLoader[Any](torch.zeros(_SAVES)))  # type: ignore[arg-type]


def _trainer_saves(saves: _Saves) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(nn.Module):
        def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": saves.loss()}

    class Saving(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            saves.end_step(lambda: trainer._save_checkpoint(model, None))

    model = Model()
    model.add_module("model", saves.model)
    arguments = TrainingArguments(str(saves.folder), num_train_epochs=1, per_device_train_batch_size=1, **_PLAIN)
    callbacks = [busrun.adapters.transformers.Callback(ignore="saves", **saves.keywords), Saving()]
    data = [{"inputs": torch.zeros(1)}] * _SAVES
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks, optimizers=(saves.optimizer, None))
    trainer.train()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield
    logging.disable(logging.NOTSET)


def _attach(engine: Any, job: Job, keywords: Keywords) -> Any:
    if keywords:
        busrun.adapters.ignite.attach(engine, **keywords)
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
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **_SILENT)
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
        arguments = TrainingArguments(output, num_train_epochs=1, per_device_train_batch_size=1, **_PLAIN)
        Trainer(model, arguments, lambda batch: batch[0], data, callbacks=callbacks).train()
