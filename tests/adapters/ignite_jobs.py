import ignite.engine
import ignite.handlers
import ignite.metrics
import monai
import torch
import torch.distributed as dist
from ignite.engine import Events
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun.adapters.ignite
import busrun.adapters.lightning
import busrun.adapters.transformers
from tests.adapters.parts import Points, Stream, distributed, happen, network, new_scaler, sharded, shared_loader, world


def note_events(engine):
    seen = []
    for event in Events:
        if event != Events.EXCEPTION_RAISED:
            engine.add_event_handler(event, lambda *_, name=event.name, **__: seen.append(name))
    return seen


def ignite_job(
    attach,
    events=None,
    epochs=3,
    data="loader",
    swallows=False,
    cuts_epoch_at=None,
    kind="Engine",
    device="cpu",
    names_state=False,
    log=None,
    scales=False,
    shards=False,
    **options,
):
    model = network().to(device)
    wrapped, scaler = sharded(model) if shards else distributed(model), new_scaler(scales)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.99)
    made = {"steps": 0, "batches": 0}

    def update(engine, batch):
        factor = happen(events, made["steps"] + 1)
        loss = cross_entropy(wrapped.train()(batch[0].to(device)), batch[1].to(device)) * made["draw"] * factor
        scaler.scale(loss).backward()
        made["batches"] += 1
        if made["batches"] in (2, 4, 6, 7):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            made["steps"] += 1
        if engine.state.iteration == cuts_epoch_at:
            engine.terminate_epoch()
        if data == "changing" and engine.state.iteration == 9:
            engine.set_data(shared_loader(Points(20)))
        return loss.item()

    points = Points(13 * world(), log=log)
    loader = {
        "loader": lambda: shared_loader(points),
        "changing": lambda: shared_loader(points),
        "workers": lambda: shared_loader(points, num_workers=1, generator=torch.Generator().manual_seed(1)),
        "persistent": lambda: shared_loader(points, num_workers=2, persistent_workers=True),
        "resumable": lambda: busrun.adapters.resumable(shared_loader(points)),
        "stream": lambda: DataLoader(Stream(points), 2),
        "longer": lambda: shared_loader(Points(20)),
        "endless": lambda: (each for _ in range(9) for each in shared_loader(points)),
    }[data]()
    engine = getattr(ignite.engine, kind)(update)
    validator = ignite.engine.create_supervised_evaluator(model, {"accuracy": ignite.metrics.Accuracy()}, device)
    ignite.metrics.RunningAverage(output_transform=lambda loss: loss).attach(engine, "mean")
    saver = ignite.handlers.ModelCheckpoint("saved", n_saved=1)
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: made.update(batches=0, draw=torch.rand(1).item()))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step(engine.state.metrics["mean"]))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: validator.run(DataLoader(Points(4), 2)))
    if options.pop("saves", False):
        engine.add_event_handler(Events.ITERATION_COMPLETED, saver, {"model": model})
    best = None
    if options.pop("keeps_best", False):
        # That of the first epoch.
        best = ignite.handlers.ModelCheckpoint("output", score_function=lambda _: -made["steps"], require_empty=False)
        validator.add_event_handler(Events.COMPLETED, best, {"model": model})
    if dist.is_initialized():
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(engine.state.epoch))
    if swallows:
        engine.add_event_handler(Events.EXCEPTION_RAISED, lambda *_: None)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler} if names_state else None
    worker = attach is not None and busrun.adapters.ignite.attach(engine, state=state, **attach)
    seen = note_events(engine)
    engine.run(loader, max_epochs=epochs, **options)
    assert bool(engine.state.iteration) == bool(made["steps"])
    kept = engine.state.batch, engine.state.output
    if best:
        model.load_state_dict(torch.load(best.last_checkpoint))
    extra = [engine.state.metrics.get("mean"), engine.state.iteration, *[scaler.state_dict()] * scales]
    return model, seen, made["steps"], worker, kept, extra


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

    def loss(output, label):
        return cross_entropy(output, label) * happen(events, steps() + 1)

    engine = monai.engines.SupervisedTrainer(
        device, epochs, loader, distributed(model), optimizer, loss, accumulation_steps=2
    )

    def steps():
        return int(next(iter(optimizer.state.values()), {"step": 0})["step"])

    worker = attach is not None and busrun.adapters.ignite.attach(engine, **attach)
    seen = note_events(engine)
    engine.run()
    return model, seen, steps(), worker, (engine.state.batch, engine.state.output), engine.state.iteration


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
        worker = busrun.adapters.ignite.attach(engine, role="evaluator", **attach)
    seen = note_events(engine)
    engine.run(*[loader] * (framework == "ignite"))
    return {"events": seen, "outcome": worker.outcome, "let_go": engine.state.batch is engine.state.output is None}
