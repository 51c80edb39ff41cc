"""One small job in each framework: 3 epochs of 7 batches, which make 4 steps, with shuffling, dropout and validation.

This module is loaded by the fork server alone. The tests name its jobs through `run`, and so import no framework.
"""

import argparse
import dataclasses
import enum
import functools
import os
import runpy
import signal
import sys
import types
import warnings
from pathlib import Path

import ignite.engine
import ignite.handlers
import ignite.metrics
import lightning
import monai
import numpy as np
import torch
import torch.distributed as dist
import transformers
from ignite.engine import Events
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from transformers import GPT2LMHeadModel, Trainer

import busrun.adapters.ignite
import busrun.adapters.lightning
import busrun.adapters.transformers


class Points(Dataset):
    """Its noise comes from the global generator."""

    def __init__(self, count, as_dict=False, noise=0.1):
        self.points = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
        self.as_dict, self.noise = as_dict, noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point, label = self.points[index] + self.noise * torch.randn(3), (self.points[index].sum() > 0).long()
        return {"image": point, "label": label} if self.as_dict else (point, label)


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 2))


def shared_loader(data, **keywords):
    sampler = DistributedSampler(data) if dist.is_initialized() else None
    return DataLoader(data, 2, shuffle=sampler is None, sampler=sampler, **keywords)


def distributed(model):
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def happen(events, step):
    """`events` say what happens while a step is made."""
    event = (events or {}).get(step)
    if event == "fail":
        raise ValueError("the job's own fault")
    if event and (not dist.is_initialized() or dist.get_rank() == 1):
        os.kill(os.getpid(), signal.Signals[event])


def note_events(engine):
    seen = []
    for event in Events:
        if event != Events.EXCEPTION_RAISED:
            engine.add_event_handler(event, lambda *_, name=event.name, **__: seen.append(name))
    return seen


def ignite_job(
    attach, events=None, epochs=3, data="loader", swallows=False, cuts_epoch_at=None, kind="Engine", device="cpu"
):
    model = network().to(device)
    wrapped, optimizer = distributed(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler, made = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), {"steps": 0, "batches": 0}

    def update(engine, batch):
        happen(events, made["steps"] + 1)
        loss = cross_entropy(wrapped.train()(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        made["batches"] += 1
        if made["batches"] in (2, 4, 6, 7):
            optimizer.step()
            optimizer.zero_grad()
            made["steps"] += 1
        if engine.state.iteration == cuts_epoch_at:
            engine.terminate_epoch()
        return loss.item()

    points = Points(13 * world())
    loader = {
        "loader": lambda: shared_loader(points),
        "workers": lambda: shared_loader(points, num_workers=1, generator=torch.Generator().manual_seed(1)),
        "resumable": lambda: busrun.adapters.resumable(shared_loader(points)),
    }[data]()
    engine = getattr(ignite.engine, kind)(update)
    validator = ignite.engine.create_supervised_evaluator(model, {"accuracy": ignite.metrics.Accuracy()}, device)
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: made.update(batches=0, draw=torch.rand(1).item()))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: validator.run(DataLoader(Points(4), 2)))
    if dist.is_initialized():
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(engine.state.epoch))
    if swallows:
        engine.add_event_handler(Events.EXCEPTION_RAISED, lambda *_: None)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "made": made}
    worker = attach is not None and busrun.adapters.ignite.attach(engine, state=state, **attach)
    seen = note_events(engine)
    engine.run(loader, max_epochs=epochs)
    assert bool(engine.state.iteration) == bool(made["steps"])
    return model, seen, made["steps"], worker, (engine.state.batch, engine.state.output)


def monai_job(attach, events=None, epochs=3, is_threaded=False, device="cpu"):
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    noise = monai.transforms.Compose([monai.transforms.RandGaussianNoised("image", prob=0.8)]).set_random_state(0)
    data = monai.data.Dataset(Points(13 * world(), as_dict=True), noise)
    loader = shared_loader(data)
    if is_threaded:
        # Its thread must not share the global generator with dropout.
        data = monai.data.Dataset([data.data[index] for index in range(len(data))], noise)
        loader = monai.data.ThreadDataLoader(data, batch_size=2)
    engine = monai.engines.SupervisedTrainer(
        device, epochs, loader, distributed(model), optimizer, cross_entropy, accumulation_steps=2
    )

    def steps():
        return int(next(iter(optimizer.state.values()), {"step": 0})["step"])

    engine.add_event_handler(Events.ITERATION_STARTED, lambda: happen(events, steps() + 1))
    state = {"model": model, "optimizer": optimizer}
    worker = attach is not None and busrun.adapters.ignite.attach(engine, state=state, **attach)
    seen = note_events(engine)
    engine.run()
    return model, seen, steps(), worker, (engine.state.batch, engine.state.output)


class Module(lightning.LightningModule):
    def __init__(self, events=None):
        super().__init__()
        self.network, self.events = network(), events

    def training_step(self, batch, _index):
        happen(self.events, self.global_step + 1)
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _index):
        self.log("val_loss", cross_entropy(self.network(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        # It finds no epoch good enough, so each one that it is not told of shows.
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class Staged(Module):
    """Its hooks set something up for each epoch, change what is saved, and unfreeze a layer in the second epoch."""

    def __init__(self, events=None):
        super().__init__(events)
        self.network[0].requires_grad_(False)

    def on_train_epoch_start(self):
        [optimizer], self.scale = self.trainer.optimizers, torch.rand(())
        optimizer.param_groups[0]["lr"] *= 0.5
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": self.network[0].requires_grad_().parameters()})

    def training_step(self, batch, index):
        return super().training_step(batch, index) * self.scale

    def on_train_end(self):
        if self.current_epoch == 3:
            self.network[2].bias.data.mul_(0.5)

    def configure_optimizers(self):
        return torch.optim.SGD(self.network[2].parameters(), lr=0.1, momentum=0.9)


class Size(enum.Enum):
    SMALL = 1


@dataclasses.dataclass
class Settings:
    size: Size = Size.SMALL


class Toucher:
    """Unpickling it would create a file."""

    def __reduce__(self):
        return os.system, ("touch ran",)


class Configured(Module):
    def __init__(self, events, settings, toucher_from):
        super().__init__(events)
        self.save_hyperparameters("settings")
        self.toucher_from = toucher_from

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = Toucher() if self.global_step >= self.toucher_from else Settings()


def configured(events, toucher_from):
    settings = [argparse.Namespace(out=Path("out")), Settings(), np.float32(0.1), np.arange(2), nn.MSELoss()]
    settings += [functools.partial(torch.optim.SGD, lr=0.1), transformers.GPT2Config()]
    return Configured(events, settings, toucher_from)


class OwnIO(lightning.pytorch.plugins.TorchCheckpointIO):
    def load_checkpoint(self, path, **keywords):
        print("the plugin loads")
        return super().load_checkpoint(path, **keywords)


def note_hooks(base):
    seen = []
    # A checkpoint is one of the framework's own, and shows in its hooks.
    names = [name for name in vars(base) if name.startswith("on_") and "save" not in name]
    return type("Notes", (base,), {name: lambda *_, name=name, **__: seen.append(name) for name in names})(), seen


def tell_of_ranks():
    if dist.is_initialized():
        rank = str(dist.get_rank())
        os.environ |= {"LOCAL_RANK": rank, "RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def lightning_job(
    attach,
    events=None,
    epochs=3,
    wraps=True,
    ckpt_path=None,
    is_staged=False,
    device="cpu",
    toucher_from=None,
    own_io=False,
    **options,
):
    tell_of_ranks()
    warnings.filterwarnings("ignore", module="lightning")
    module, (notes, seen) = (Staged if is_staged else Module)(events), note_hooks(lightning.Callback)
    if toucher_from is not None:
        module = configured(events, toucher_from)
    if own_io:
        options["plugins"] = [OwnIO()]
    worker = attach is not None and busrun.adapters.lightning.Callback(**attach)
    trainer = lightning.Trainer(
        accelerator=device,
        devices=world(),
        max_epochs=epochs,
        min_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=[*filter(None, [worker]), notes, lightning.pytorch.callbacks.EarlyStopping("val_loss", patience=9)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = DataLoader(Points(13 * world()), 2, shuffle=True)
    loader = busrun.adapters.resumable(loader) if wraps else loader
    trainer.fit(module, loader, DataLoader(Points(4), 2), ckpt_path=ckpt_path)
    return module, seen, trainer.global_step, worker, (None, None)


def tiny_gpt():
    torch.manual_seed(0)
    return GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2))


def transformers_job(
    attach, events=None, epochs=3, continues=True, masks=False, streams=False, device="cpu", **options
):
    tell_of_ranks()
    transformers.logging.disable_progress_bar()
    tokens = torch.randint(16, (13 * world(), 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": each, "labels": each} for each in tokens]

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(data)

    def collate(samples):
        batch = transformers.default_data_collator(samples)
        return {**batch, "input_ids": batch["input_ids"] * (torch.rand(8) > 0.2)} if masks else batch

    class Happenings(transformers.TrainerCallback):
        def on_step_begin(self, _args, state, _control, **_):
            happen(events, state.global_step + 1)

    options = {"eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 1, **options}
    arguments = transformers.TrainingArguments(
        f"output-{(attach or {}).get('name')}",
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        use_cpu=device == "cpu",
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    model, (notes, seen) = tiny_gpt(), note_hooks(transformers.TrainerCallback)
    worker = attach is not None and busrun.adapters.transformers.Callback(**attach)
    callbacks = [*filter(None, [worker]), notes, Happenings()]
    texts = Stream() if streams else data
    trainer = Trainer(model, arguments, collate, train_dataset=texts, eval_dataset=data[:2], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=worker.checkpoint if worker and continues else None)
    return model, seen, trainer.state.global_step, worker, (None, None)


def train(framework, attach=None, **keywords):
    model, seen, steps, worker, kept = globals()[f"{framework}_job"](attach, **keywords)
    weights = {key: each.to("cpu", copy=True) for key, each in model.state_dict().items()}
    has_let_go = all(each is None for each in kept)
    return {
        "weights": weights,
        "events": seen,
        "steps": steps,
        "outcome": worker and worker.outcome,
        "let_go": has_let_go,
    }


def train_probed(framework, probe):
    os.environ["BUSRUN_LAUNCH"] = probe
    return train(framework, attach={"keep": 100}, epochs=9)


def train_twice(**keywords):
    return [train(**keywords) for _ in range(2)]


def run_example(script, bus):
    """With the module `job`, which stands for the reader's own model and data."""
    os.environ["BUSRUN_BUS"], model = str(bus), network()
    tokens = torch.randint(16, (16, 8))
    sys.modules["job"] = types.SimpleNamespace(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        loss=cross_entropy,
        loader=DataLoader(Points(8), 4, shuffle=True),
        Classifier=type(
            "Classifier", (Module,), {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters())}
        ),
        gpt=tiny_gpt(),
        texts=[{"input_ids": each, "labels": each} for each in tokens],
    )
    runpy.run_path(script)


def follow(framework, bus):
    model = {"lightning": Module, "transformers": tiny_gpt}.get(framework, network)()
    with busrun.attach(role="evaluator", follows="trainer", score="all", state={"model": model}, bus=bus) as run:
        return list(run.evaluations()), model.state_dict()


def evaluate(framework, attach):
    model, loader = network(), DataLoader(Points(8, as_dict=framework == "monai", noise=0), 2)
    accuracy = ignite.metrics.Accuracy(monai.handlers.from_engine(["pred", "label"]))
    if framework == "monai":
        engine = monai.engines.SupervisedEvaluator(
            "cpu", loader, model, key_val_metric={"accuracy": accuracy}, decollate=False
        )
        worker = busrun.adapters.ignite.attach(engine, state={"model": model}, **attach)
    else:
        engine = ignite.engine.create_supervised_evaluator(model, {"accuracy": ignite.metrics.Accuracy()})
        worker = busrun.adapters.ignite.attach(engine, state={"model": model}, role="evaluator", **attach)
    seen = note_events(engine)
    engine.run(*[loader] * (framework == "ignite"))
    return {"events": seen, "outcome": worker.outcome, "let_go": engine.state.batch is engine.state.output is None}


class Cursor:
    """A loader that keeps its own position."""

    position = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.full((2, 4), float(self.position))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


class Drawing(lightning.LightningModule):
    def __init__(self, events):
        super().__init__()
        self.layer, self.events = torch.nn.Linear(4, 4), events

    def on_train_start(self):
        torch.rand(3)

    def training_step(self, batch):
        happen(self.events, self.global_step + 1)
        return torch.nn.functional.dropout(self.layer(batch)).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train_drawing(checkpoint_dir, events=None):
    torch.manual_seed(0)
    model, callback = Drawing(events), busrun.adapters.lightning.Callback(checkpoint_dir=checkpoint_dir)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_steps=12, callbacks=[callback], **options).fit(model, Cursor())
    return model.state_dict()
