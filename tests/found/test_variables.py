"""Whatever a loop carries comes back, with no `state=`."""

import time
from pathlib import Path

import pytest

import busrun
from tests.found.harness import assert_goes_back, assert_resumes, run_script

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")

SCRIPTS = {
    "large arrays that are all zeros of either sign until they change": """
        signs, plain = torch.zeros(4096), __import__("numpy").zeros(4096)
        signs[1::2], plain[7], seen = -0.0, -0.0, []
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                for x, y in run.batches(loader):
                    step(x, y, 1.0)
                    seen.append((int(signs.signbit().sum()), math.copysign(1, plain[7])))
                    if epoch:
                        signs += 1
                        plain += 1
        result = seen
    """,
    "globals and closing code": """
        best, rate, history, seen = math.inf, 1.0, [], 0
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                total = 0.0
                for x, y in run.batches(loader):
                    loss = step(x, y, rate)
                    total, seen = total + loss, seen + 1
                history.append((epoch, total / len(loader), loss))
                best, rate = (total, rate) if total < best - 1 else (best, rate / 2)
        history.append("done")
        result = best, rate, history, seen, loss
    """,
    "tables by id, and parameters that share their memory": """
        means = {id(each): each.detach().clone() for each in model.parameters()}
        counts, twin = collections.Counter(), copy.deepcopy(model[0])
        with busrun.attach(state={"model": model, "optimizer": optimizer}) as run:
            for epoch in run.epochs(3):
                for x, y in run.batches(loader):
                    step(x, y, 1 + counts[id(model[0])] / 9)
                    counts[id(model[0])] += 1
                    for each in model.parameters():
                        means[id(each)] = (means[id(each)] + each.detach()) / 2
                model[0].weight.data = twin.weight.data
        result = [means[id(each)] for each in model.parameters()], len(means), twin.weight.data
    """,
    "buffers that come to share the model's memory": """
        model.append(nn.BatchNorm1d(1))
        average = copy.deepcopy(model)
        with busrun.attach() as run:
            for i in run.batches(range(6)):
                step()
                for own, other in zip(average.buffers(), model.buffers()) if i == 2 else ():
                    own.data = other.data
        result = average
    """,
    "functions, closures and classes": """
        class Meter:
            __slots__ = ("sum", "count")
            made = 0
            def __init__(self):
                self.sum, self.count = 0.0, 0
                Meter.made += 1
        calls = 0
        def counter(cache={}):
            global calls
            calls += 1
            cache[calls % 3] = cache.get(calls % 3, 0) + calls
            return cache[calls % 3]
        def train(run, note, name):
            meter = Meter()
            for i, (x, y) in enumerate(run.batches(loader), 1):
                meter.sum += step(x, y, i / counter())
                meter.count += 1
                note(meter.sum)
            return meter.sum / meter.count
        def main():
            last, means = 0.0, collections.deque(maxlen=2)
            def note(value):
                nonlocal last
                last = 0.5 * last + value
            with busrun.attach() as run:
                for number, epoch in enumerate(run.epochs(3), 10):
                    means.append(train(run, note, "train") + last + number)
            return means, last
        result = main(), calls, Meter.made
    """,
    "arrays, views and aliases": """
        center, table = torch.zeros(3), np.zeros((4, 3), order="F")
        bank, raw = torch.randn(300_000), bytearray(3)
        row, both = table[0], [center, center]
        x = X[:4]
        with busrun.attach() as run:
            for n in run.batches(range(3), until_step=7):
                step(x - center + bank[:3], Y[:4], 1 + row.sum())
                center = center * 0.9 + x.mean(0) * 0.1
                both = [center, center]
                both[0] += 1
                bank.numpy()[n] += 0.5
                row = table[run.step % 4]
                row += n
                raw[n] += 1
                x = X[n * 4 : n * 4 + 4]
                if run.step == 1:
                    alias, copied = model.state_dict(), copy.deepcopy(model.state_dict())
        result = center, both, table, X, bank[:4], raw, alias, copied
    """,
    "generators of random numbers": """
        class Phase(enum.Enum):
            WARM, COLD = 1, 2
        @dataclasses.dataclass
        class World:
            rng: object
            phase: Phase = Phase.WARM
        Pair = collections.namedtuple("Pair", "a b")
        world, mine = World(np.random.default_rng(1)), random.Random(2)
        visits, pairs = collections.defaultdict(lambda: [0]), set()
        with busrun.attach() as run:
            for epoch in run.epochs(2):
                for x, y in run.batches(loader):
                    if run.step == 2:
                        late, world = torch.Generator().manual_seed(3), World(np.random.RandomState(4), Phase.COLD)
                    noise = torch.rand((), generator=late).item() if world.phase is Phase.COLD else 0
                    step(x, y, world.rng.random() + mine.random() + noise)
                    visits[epoch, world.phase][0] += 2**70
                    pairs.add(Pair(epoch, np.float32(run.step)))
        result = dict(visits), sorted(pairs)
    """,
    "a second model and what state dicts leave out": """
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.ones(3), persistent=False)
                self.calls = 0
            def forward(self, x):
                self.calls += 1
                self.mean = self.mean.lerp(x.mean(0), 1 / self.calls)
                return x - self.mean
        model.insert(0, Scale())
        average = torch.optim.swa_utils.AveragedModel(model)
        critic, alpha = nn.LazyLinear(1), torch.zeros(1, requires_grad=True)
        critic(X)
        other = torch.optim.Adam([*critic.parameters(), alpha], lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(other, 0.1, total_steps=20)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        with busrun.attach(state={"model": model, "optimizer": optimizer}) as run:
            for epoch in run.epochs(2):
                for i, (x, y) in enumerate(run.batches(loader)):
                    step(x, y)
                    average.update_parameters(model)
                    scaler.scale((critic(x) * alpha.exp()).square().mean()).backward()
                    if i % 2:
                        scaler.step(other), scaler.update(), other.zero_grad(), scheduler.step()
        result = average, critic, alpha, scaler.get_scale()
    """,
    "layers, groups and optimizers that change": """
        from torch.nn.utils import prune
        head = model[2]
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        with busrun.attach() as run:
            for epoch in run.epochs(4):
                if epoch == 1:
                    model.insert(2, nn.Linear(4, 4))
                    optimizer = torch.optim.Adam([{"params": each.parameters()} for each in model[::2]], lr=0.1)
                    optimizer.add_param_group({"params": head.parameters()})
                    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + epoch))
                if epoch == 2:
                    prune.l1_unstructured(model[0], "weight", 0.5)
                for x, y in run.batches(loader):
                    step(x, y)
                    scheduler.step()
                if epoch == 2:
                    del model[2], optimizer.param_groups[1]
                    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        result = head
    """,
    "what only looks like the process's": """
        import io
        def timed():
            t = start = time.perf_counter()
            return t - start
        is_reset, norms, buffer = False, [], io.BytesIO()
        t = UPTIME
        class Options(dict):
            def __init__(self):
                self.__dict__ = self
        with busrun.attach() as run:
            for epoch in run.epochs(2):
                total, began = UPTIME, time.perf_counter()
                for x, y in run.batches(loader):
                    if not is_reset:
                        nn.init.zeros_(model[0].bias)
                        options = Options()
                        is_reset = True
                    t, total, options.n = t + 1, total + 1, timed() + run.step
                    step(x, y)
                    model[0].bias.mean_so_far = getattr(model[0].bias, "mean_so_far", 0) + model[0].bias.detach()
                    buffer.write(b"x")
                norms.append((model[0].weight.grad.norm(), total - UPTIME, began > 0))
        result = t - UPTIME, norms, options["n"], options.n, model[0].bias.mean_so_far, buffer.getvalue()
    """.replace("UPTIME", f"{time.monotonic() // 1 + 30.5}"),
    "several loops": """
        steps, scores = 0, []
        with busrun.attach() as run:
            start = model[0].weight.sum().item()
            while steps < 6:
                for x, y in run.batches(loader, until_step=steps + 2):
                    loss, steps = step(x, y, start), steps + 1
                scores.append(loss)
        result = scores
    """,
    "hooks on tensors, thread-locals and spawned generators": """
        import threading
        local, rng, handles = threading.local(), np.random.default_rng(0), []
        local.steps = 0
        with busrun.attach() as run:
            for epoch in run.epochs(2):
                for x, y in run.batches(loader):
                    local.steps += 1
                    step(x, y, local.steps + rng.spawn(1)[0].random())
                    if local.steps in (1, 3):
                        mask = torch.rand(4, 3) < 0.5
                        handles.append(model[0].weight.register_hook(lambda grad, mask=mask: grad * mask))
                    if local.steps == 4:
                        handles.pop(0).remove()
    """,
    "a ChainMap, a mapped file, a bar's count and dataclasses with slots": """
        import tempfile, tqdm
        @dataclasses.dataclass(order=True, frozen=True, slots=True)
        class Item:
            loss: float
        settings, items, bar = collections.ChainMap({}, {"scale": 1.0}), [], tqdm.tqdm(total=9)
        memory = np.memmap(tempfile.TemporaryFile(), "float32", "w+", shape=(9,))
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                for x, y in run.batches(loader):
                    memory[bar.n] = step(x, y, settings["scale"] + float(memory.sum()) / 9)
                    items = sorted([*items, Item(float(memory[bar.n]))])
                    bar.update()
                settings["scale"] /= 2
        result = [each.loss for each in items], bar.n
    """,
    "texts in memory, a logger's own attributes and torch's settings": """
        import io, logging
        class Meter(logging.Logger):
            def __init__(self):
                super().__init__("meter")
                self.total = 0.0
        meter, text, pieces = Meter(), io.StringIO(newline="\\r\\n"), None
        torch.set_default_dtype(torch.float32), torch.set_float32_matmul_precision("highest")
        try:
            with busrun.attach() as run:
                for epoch in run.epochs(3):
                    for x, y in run.batches(loader):
                        meter.total += step(x, y, 1 + torch.rand(()).item())
                        print(meter.total, torch.get_float32_matmul_precision(), file=text)
                        meter.last = run.step
                        if run.step == 3:
                            torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("high")
                            pieces = io.StringIO("a b c d e f g h")
                        text.write(pieces.read(2) if pieces else "")
            result = text.getvalue(), meter.total, meter.last
        finally:
            torch.set_default_dtype(torch.float32), torch.set_float32_matmul_precision("highest")
    """,
    "mapped files that are written to, and shards that follow each other": """
        for number in range(5):
            np.save(f"shard{number}.npy", np.arange(6.0) + number)
        bank, copied, shard = (np.load(f"shard{n}.npy", mmap_mode=mode) for n, mode in ((4, "r+"), (3, "c"), (0, "r")))
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                scores = np.memmap(f"scores{epoch}", "float64", "w+", shape=(3,))
                for i, (x, y) in run.batches(enumerate(loader)):
                    scores[i] = step(x, y, float(shard[i] + bank.mean() + copied.mean()) / 9)
                    bank[i] += scores[i]
                    copied[i] -= scores[i]
                    if i == 0:
                        shard = np.load(f"shard{epoch}.npy", mmap_mode="r")[::-2]
                scores.flush()
        result = np.load("shard4.npy"), np.load("shard3.npy"), copied, np.fromfile("scores2")
    """,
    "opening code that has a function of its own named eval": """
        class Judge:
            def eval(self):
                return model.eval()(X).sum().item()
        earlier = []
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                if earlier and Judge.eval(None) != earlier[-1]:
                    break
                for x, y in run.batches(loader):
                    step(x, y)
                earlier.append(Judge.eval(None))
        result = earlier
    """,
    "a comprehension over the batches, and generators that go through an array or a text": """
        import logging
        class Keeper(logging.Handler):
            def emit(self, record):
                self.kept.append(record)
        def endless(make):
            while True:
                for each in make():
                    yield each
        scales, letters = endless(lambda: np.random.permutation(4)), endless(lambda: str(random.random()))
        keeper, logger = Keeper(), logging.Logger("own")
        keeper.kept = []
        logger.addHandler(keeper)
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                losses = [step(x, y, next(scales) + ord(next(letters)) / 50) for x, y in run.batches(loader)]
                logger.warning("losses %s", losses)
        result = [each.getMessage() for each in keeper.kept]
    """,
    "parametrizations that come and go": """
        from torch.nn.utils import parametrizations, parametrize
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                for x, y in run.batches(loader):
                    step(x, y)
                if epoch == 0:
                    parametrizations.spectral_norm(model[0])
                elif epoch == 1:
                    parametrize.remove_parametrizations(model[0], "weight")
    """,
    "opening code that scores the model, and may stop": """
        earlier = []
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                score = model.eval()(X).sum().item()
                if earlier and score != earlier[-1]:
                    break
                for x, y in run.batches(loader):
                    step(x, y)
                earlier.append(model.eval()(X).sum().item())
        result = earlier
    """,
    "many items": """
        samples = [(torch.tensor([float(i)]), i) for i in range(400)]
        rows = [{"x": torch.zeros(1), "id": torch.ones(1)} for _ in range(700)]
        order, memory, counts = list(range(1000)), collections.deque(maxlen=300), [[0, 0] for _ in range(3000)]
        with busrun.attach() as run:
            for epoch in run.epochs(2):
                random.shuffle(order), random.shuffle(samples)
                for place in run.batches(order[:3]):
                    memory.extend((np.float32(place), np.ones(2) * i) for i in range(60))
                    counts[place][0] += 1
                    rows[place % 300]["x"] += 1
                    step(scale=samples[place % 400][0] / 400 + random.choice(memory)[1].sum() / 100)
                samples.append((torch.ones(1), -1))
        result = rows, order, [label for _, label in samples], [place for place, each in enumerate(counts) if each[0]]
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_restart_from_any_checkpoint_is_exact(name):
    assert_resumes(SCRIPTS[name], every=4 if name.startswith(("many", "layers")) else 2, again=name != "many items")


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in ("several loops", "many items")])
def test_an_abort_leaves_no_trace(live, name):
    assert_goes_back(live, SCRIPTS[name], [(2, 0), (5, 4), (1, 1), (4, 3)])


def test_an_abort_undoes_changes_of_structure(live):
    assert_goes_back(live, SCRIPTS["layers, groups and optimizers that change"], [(11, 8), (3, 5), (6, 1)])


def test_gradients_that_are_never_cleared_come_back():
    source = """
        import busrun, torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in busrun.steps(3):
            model(torch.ones(1)).backward()
            optimizer.step()
    """
    assert_resumes(source, prelude="", again=False)


@pytest.mark.parametrize("failing_step", [5, 7], ids=["in the checkpoint's epoch", "in the next"])
def test_files_that_the_opening_code_writes_end_as_in_an_unbroken_run(failing_step):
    source = f"""
        for epoch in busrun.epochs(3):
            np.save("scale.npy", 1.0 + epoch)
            if epoch == 1:
                torch.save(model.state_dict(), "kept.pt")
                # Files of one tick of the clock cannot be told apart.
                while busrun.files.file_time() <= os.stat("kept.pt").st_mtime:
                    pass
            for x, y in busrun.batches(loader):
                assert not (os.path.exists("fail") and busrun.current().step == {failing_step})
                step(x, y, np.load("scale.npy").item())
        result = torch.load("kept.pt")
    """
    expected = run_script(source)
    Path("fail").touch()
    with pytest.raises(AssertionError):
        run_script(source, checkpoint_dir="saved", checkpoint_every=4)
    Path("fail").unlink()
    assert run_script(source, checkpoint_dir="saved", checkpoint_every=4) == expected


def test_a_way_out_that_only_a_restart_takes_is_an_error_and_no_other_result():
    source = """
        for epoch in busrun.epochs(3):
            if busrun.current().step % 3:
                break
            for x, y in busrun.batches(loader):
                step(x, y)
    """
    with pytest.raises(busrun.BusrunError, match="left its loop over epochs on the way back to step"):
        assert_resumes(source)


def test_the_generators_in_scipys_objects_come_back():
    assert_resumes("""
        from scipy import stats
        noise, points = stats.norm(0, 1), stats.qmc.Halton(1, seed=0)
        noise.random_state = np.random.default_rng(0)
        with busrun.attach() as run:
            for epoch in run.epochs(3):
                for x, y in run.batches(loader):
                    step(x + noise.rvs(), y, points.random(1).item())
    """)
