import argparse
import dataclasses
import enum
import functools
import os
import random
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
import torchmetrics
import transformers
from lightning.pytorch import callbacks
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun.adapters.ignite
import busrun.adapters.lightning
import busrun.adapters.transformers
from tests.adapters.parts import (
    Points,
    Stream,
    happen,
    network,
    new_scaler,
    note_hooks,
    sharded,
    tell_of_ranks,
    world,
)


class Module(lightning.LightningModule):
    def __init__(self, events=None):
        super().__init__()
        self.network, self.events = network(), events

    def training_step(self, batch, _index):
        loss = cross_entropy(self.network(batch[0]), batch[1]) * happen(self.events, self.global_step + 1)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _index):
        self.log("val_loss", cross_entropy(self.network(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        # It finds no epoch good enough, so each one that it is not told of shows.
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class Carrying(Module):
    """It has attributes that steps and epochs change, and a rate that goes by the epoch's mean of a training metric."""

    def __init__(self, events=None):
        super().__init__(events)
        self.accuracy, self.losses, self.smooth = torchmetrics.Accuracy("multiclass", num_classes=2), [], 1.0

    def training_step(self, batches, _index):
        batches = batches.values() if isinstance(batches, dict) else [batches]
        happen(self.events, self.global_step + 1)
        outputs = torch.cat([self.network(each[0]) for each in batches])
        labels = torch.cat([each[1] for each in batches])
        loss = cross_entropy(outputs, labels) * self.smooth
        self.losses.append(loss.detach())
        self.accuracy(outputs, labels)
        self.log("mean", loss, on_step=False, on_epoch=True, batch_size=len(labels), sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.smooth = (torch.stack(self.losses).mean() + metrics["mean"] + metrics["accuracy_epoch"]).item() / 2
        self.losses.clear()

    def configure_optimizers(self):
        # Asking for that begins the first pass over the data.
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1 + 1e-4 * self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.99)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "mean"}}


class Reloading(Module):
    def train_dataloader(self):
        return DataLoader(Points(13 + self.current_epoch, noise=random.random()), 2, shuffle=True)


class Growing(Module):
    """Each loader has more samples than the last, and workers that persist."""

    def __init__(self, events=None):
        super().__init__(events)
        self.size, self.noises, self.teacher = 11, random.Random(0), None

    def on_train_epoch_start(self):
        # It was None when the loader was made.
        self.teacher = self.teacher + 1 if self.current_epoch % 2 else torch.zeros(())

    def on_train_epoch_end(self):
        self.teacher = None if self.current_epoch % 2 else self.teacher

    def train_dataloader(self):
        self.size += 2
        points = Points(self.size, noise=self.noises.random())
        return DataLoader(points, 2, shuffle=True, num_workers=1, persistent_workers=True)


class Sharded(Module):
    def configure_model(self):
        sharded(self.network)


class Adversarial(Module):
    """Two optimizers, which it steps by itself."""

    def __init__(self, events=None):
        super().__init__(events)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        happen(self.events, self.global_step // 2 + 1)
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(cross_entropy(self.network(batch[0]), batch[1]))
                if index % 2 or index == 6:
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.network[each].parameters(), lr=0.1) for each in (0, 2)]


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

    def on_load_checkpoint(self, checkpoint):
        print("the hook gets", checkpoint["extra"])


def configured(events, toucher_from):
    settings = [argparse.Namespace(out=Path("out")), Settings(), np.float32(0.1), np.arange(2), nn.MSELoss()]
    settings += [functools.partial(torch.optim.SGD, lr=0.1), transformers.GPT2Config()]
    return Configured(events, settings, toucher_from)


def lightning_job(
    attach,
    events=None,
    epochs=3,
    kind="Module",
    data="loader",
    averages=None,
    ckpt_path=None,
    device="cpu",
    toucher_from=None,
    saves=False,
    worsens=False,
    log=None,
    patience=9,
    filename=None,
    scales=False,
    **options,
):
    tell_of_ranks()
    warnings.filterwarnings("ignore", module="lightning")
    module, (notes, seen) = globals()[kind](events), note_hooks(lightning.Callback)
    if toucher_from is not None:
        module = configured(events, toucher_from)
    worker = attach is not None and busrun.adapters.lightning.Callback(**attach)
    averaging = {
        None: lambda: None,
        "ema": lambda: callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.8)),
        "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.1),
        "swa": lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2),
    }[averages]()
    watching = {"monitor": "epoch" if worsens else "val_loss", "save_last": True, "filename": filename}
    best = saves and callbacks.ModelCheckpoint(None if saves is True else saves, **watching)
    options = {"min_epochs": epochs, "accumulate_grad_batches": 1 if kind == "Adversarial" else 2, **options}
    if scales:
        options["plugins"] = [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", new_scaler())]
    if kind == "Sharded":
        options["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy()
    trainer = lightning.Trainer(
        accelerator=device,
        devices=world(),
        max_epochs=epochs,
        callbacks=[*filter(None, [worker, averaging, best]), notes, callbacks.EarlyStopping("val_loss", 9, patience)],
        logger=bool(saves) and lightning.pytorch.loggers.CSVLogger("logs"),
        enable_checkpointing=bool(saves),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    points, persistent = Points(13 * world(), log=log), {"num_workers": 2, "persistent_workers": True}
    loader = {
        "loader": lambda: DataLoader(points, 2, shuffle=True),
        "resumable": lambda: busrun.adapters.resumable(DataLoader(points, 2, shuffle=True)),
        "workers": lambda: DataLoader(points, 2, shuffle=True, num_workers=2),
        "persistent": lambda: DataLoader(points, 2, shuffle=True, **persistent),
        "several": lambda: {
            "a": DataLoader(points, 2, shuffle=True),
            "b": DataLoader(Points(5), 2, True, num_workers=1),
        },
        "stream": lambda: DataLoader(Stream(points), 2),
        "rival": lambda: DataLoader(Stream(Points(40), is_rival=True), 2),
        "own": lambda: None,
    }[data]()
    validation = DataLoader(Points(4), 2, **persistent if data == "persistent" else {})
    trainer.fit(module, loader, validation, ckpt_path=ckpt_path)
    score = best and (float(best.best_model_score), Path(best.best_model_path).exists())
    score = trainer.precision_plugin.state_dict() if scales else score
    return module.network if kind == "Carrying" else module, seen, trainer.global_step, worker, (None, None), score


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
