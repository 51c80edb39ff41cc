"""The run of jobs.py in each framework. It is as exact, and as little to be changed."""

import warnings

import ignite.engine
import lightning
import monai
import torch
import transformers
from ignite.engine import Events
from torch.utils.data import DataLoader

import busrun.adapters.ignite
import busrun.adapters.lightning
import busrun.adapters.transformers
from tests.formats.jobs import BATCH, EPOCH_STEPS, EPOCHS, PARAMS, Model, Points, loss_of, optimizer_for, result_of

# busrun stores the absolute path of the Trainer's checkpoint. This one holds wherever the files are copied to.
OUTPUT = "/proc/self/cwd/output"


def _attach(engine, model, optimizer, scheduler, attach):
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: worker.log(probe=model.probe))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    worker = busrun.adapters.ignite.attach(engine, state=state, params=PARAMS, **attach)
    model.params = lambda: worker.params
    return worker


def ignite_job(**attach):
    model = Model()
    optimizer, scheduler = optimizer_for(model)

    def update(_engine, points):
        optimizer.zero_grad()
        loss_of(model(points)).backward()
        optimizer.step()

    engine = ignite.engine.Engine(update)
    worker = _attach(engine, model, optimizer, scheduler, attach)
    engine.run(DataLoader(Points(), BATCH, shuffle=True), max_epochs=EPOCHS)
    return result_of(model, worker)


def monai_job(**attach):
    model = Model()
    optimizer, scheduler = optimizer_for(model)
    points = Points(is_noisy=False)
    samples = [{"image": points[index][None], "label": 0} for index in range(len(points))]
    # It has a generator of its own.
    flip = monai.transforms.Compose([monai.transforms.RandFlipd("image", prob=0.5)])
    loader = DataLoader(monai.data.Dataset(samples, flip.set_random_state(torch.initial_seed())), BATCH, shuffle=True)
    engine = monai.engines.SupervisedTrainer("cpu", EPOCHS, loader, model, optimizer, loss_of, decollate=False)
    worker = _attach(engine, model, optimizer, scheduler, attach)
    engine.run()
    return result_of(model, worker)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, points, _index):
        loss = loss_of(self.model(points))
        self.log("probe", self.model.probe)
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_for(self)
        return [optimizer], [scheduler]


def lightning_job(**attach):
    warnings.filterwarnings("ignore", module="lightning")
    module, worker = Module(), busrun.adapters.lightning.Callback(params=PARAMS, **attach)
    module.model.params = lambda: worker.params
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=[worker], **quiet)
    trainer.fit(module, busrun.adapters.resumable(DataLoader(Points(), BATCH, shuffle=True)))
    return result_of(module.model, worker)


class WithLoss(Model):
    def forward(self, points):
        return {"loss": loss_of(super().forward(points))}


def transformers_job(**attach):
    model, worker = WithLoss(), busrun.adapters.transformers.Callback(params=PARAMS, **attach)
    model.params = lambda: worker.params
    points = Points(is_noisy=False)
    arguments = transformers.TrainingArguments(
        OUTPUT,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        # Clipping goes by a norm, which processors round differently.
        max_grad_norm=0,
        save_strategy="no",
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"points": points[index]} for index in range(len(points))],
        optimizers=optimizer_for(model, period=EPOCH_STEPS),
        callbacks=[worker],
    )
    trainer.train(resume_from_checkpoint=worker.checkpoint)
    return result_of(model, worker)
