"""Data that keeps state, and what stands around the batches."""

import pytest

from tests.found.harness import assert_goes_back, assert_resumes, run_script
from tests.support import every_other

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")

LOOP = """
with busrun.attach({keywords}) as run:
    for epoch in run.epochs(2):
        {opening}
        for {line}:
            {body}
"""


def script(setup="", line="x, y in run.batches(loader)", body="step(x, y)", opening="pass", keywords=""):
    lines = "\n".join(each.removeprefix(" " * 8) for each in setup.splitlines())
    return lines + LOOP.format(line=line, body=body, opening=opening, keywords=keywords)


def second(setup):
    return script(setup, body="step(x, y), step(*next(other))")


STREAM = """
        class Stream(IterableDataset):
            passes = place = 0
            def __iter__(self):
                self.passes += 1
                buffer = []
                for self.place in range(self.place, 12):
                    buffer.append(self.place)
                    if len(buffer) > 2:
                        yield X[buffer.pop(random.Random(self.passes + self.place).randrange(3))], Y[0]
                self.place = 0
            def state_dict(self):
                return {"place": self.place}
            def load_state_dict(self, saved):
                self.place = saved["place"]
        stream = Stream()
"""
PREFETCHER = """
        loader = DataLoader(Noisy(), 5, shuffle=True, num_workers=2, persistent_workers=True)
        class Prefetcher:
            def __init__(self, loader):
                self.batches = iter(loader)
                self.ready = next(self.batches)
            def __iter__(self):
                while self.ready is not None:
                    batch, self.ready = self.ready, next(self.batches, None)
                    yield batch
"""
OUTDATED = """
        class Scaled(Noisy):
            epoch, transform = 0, abs
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return self.transform(x) * self.scales["x"][0] + self.epoch + self.shift, y
        data = Scaled()
        data.scales, data.shift = {{"x": [1.0]}}, torch.zeros(1)
        loader = DataLoader(data, 5, shuffle=True, num_workers=1, persistent_workers={})
        def change():
            data.epoch, data.transform, data.scales["x"][0] = data.epoch + 1, torch.tanh, data.epoch / 2
            data.shift += 1
"""
SCRIPTS = {
    **{
        f"{name}, in the {order} order": script(OUTDATED.format(stays), keywords=f"order={order!r}", **parts)
        for order in ("loader", "seeded")
        for name, stays, parts in (
            ("workers that stay", True, {"opening": "epoch and change()"}),
            ("workers with the copy of the epoch's start", False, {"body": "step(x, y), change()"}),
        )
    },
    "workers that stay, and that the opening code starts": script(
        OUTDATED.format(True),
        "i, (x, y) in run.batches(enumerate(loader))",
        opening="change()",
        keywords="order='loader'",
    ),
    "enumerate": script(line="i, (x, y) in enumerate(run.batches(loader))", body="step(x, y, i + 1)"),
    "enumerate from run.batch": script(
        line="i, (x, y) in enumerate(run.batches(loader), run.batch)", body="step(x, y, i + 1)"
    ),
    "enumerate inside": script(line="i, (x, y) in run.batches(enumerate(loader))", body="step(x, y, i + 1)"),
    "enumerate around a bar": script(
        "from tqdm import tqdm",
        "i, (x, y) in enumerate(tqdm(run.batches(loader), disable=True))",
        "step(x, y, i + 1)",
    ),
    "zip with counts": script(
        line="i, (x, y), j in zip(itertools.count(run.batch), run.batches(loader), itertools.count(0.5, 2))",
        body="step(x, y, i + j)",
    ),
    "zip with another loader first": script(
        "other = DataLoader(Noisy(), 3, shuffle=True)",
        "i, (pair, (x, y)) in enumerate(zip(other, run.batches(loader)))",
        "step(x, y, i + 1), step(*pair)",
    ),
    "islice": script(line="x, y in itertools.islice(run.batches(loader), 2)"),
    "a cycling generator": second("""
        def cycle(loader):
            while True:
                for batch in loader:
                    yield batch
        other = cycle(DataLoader(Noisy(), 4, shuffle=True))
    """),
    "a cycling generator with workers": second("""
        def cycle(loader):
            while True:
                yield from loader
        other = cycle(DataLoader(Noisy(), 4, shuffle=True, num_workers=2))
    """),
    "itertools.cycle": second("other = itertools.cycle(DataLoader(Noisy(), 4, shuffle=True))"),
    "a generator over tensors": second("""
        def batches(size):
            while True:
                for n, rows in enumerate(torch.randperm(12).split(size)):
                    yield X[rows] + n, Y[rows]
        other = batches(3)
    """),
    "a second stream": second(STREAM + "        other = iter(DataLoader(stream, 1))"),
    "a second stream in a worker": second(STREAM + "        other = iter(DataLoader(stream, 1, num_workers=1))"),
    "an iterator that is begun again": script(
        "others = DataLoader(Noisy(), 7, shuffle=True)\nother = iter(others)",
        body="pair = next(other, None) or next(other := iter(others)); step(x, y), step(*pair)",
    ),
    "one iterator for all epochs": script(
        "batches = iter(DataLoader(Noisy(), 2, shuffle=True, num_workers=1))",
        "x, y in run.batches(itertools.islice(batches, 3))",
    ),
    "a prefetcher over persistent workers": script(PREFETCHER, "x, y in run.batches(Prefetcher(loader))"),
    "a stream": script(STREAM, "x, y in run.batches(DataLoader(stream, 2))"),
    "a registered stream whose state lacks its buffer": script(
        STREAM, "x, y in run.batches(DataLoader(stream, 2))", keywords="state={'stream': stream}"
    ),
    "a sampler that adapts": script(
        """
        class Hardest(Sampler):
            def __init__(self):
                self.losses, self.passes = [1.0] * 12, 0
            def __iter__(self):
                yield from sorted(range(12), key=self.losses.__getitem__)
                self.passes += 1
        sampler = Hardest()
        loader = DataLoader(TensorDataset(X, Y), 4, sampler=sampler)
        """,
        body="sampler.losses[run.step] = step(x, y, 1 + sampler.passes)",
    ),
    "a data set that grows": script(
        "rows = list(range(8))\nloader = DataLoader(torch.utils.data.Subset(Noisy(), rows), 4, shuffle=True)",
        opening="rows += [random.randrange(14) for _ in range(4 * epoch)]",
    ),
    "batches that depend on the weights": script(
        line="x in run.batches(model[0](X).detach()[:, :3].split(4))", body="step(x, Y[:4])"
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_restart_from_any_checkpoint_is_exact(name):
    assert_resumes(SCRIPTS[name], every=3 if "worker" in SCRIPTS[name] else 2, again="cycle" in name)


@pytest.mark.parametrize(
    "name", every_other([name for name in SCRIPTS if "worker" not in name or "prefetcher" in name])
)
def test_an_abort_leaves_no_trace(live, name):
    assert_goes_back(live, SCRIPTS[name], [(1, 0), (3, 1), (2, 3)])


def test_a_registered_stream_that_knows_its_place_is_not_read_from_its_start():
    setup = """
        class Records(IterableDataset):
            place = 0
            def __iter__(self):
                while self.place < 12:
                    self.place += 1
                    read.append(self.place)
                    yield X[self.place - 1], Y[0]
            def state_dict(self):
                return {"place": self.place}
            def load_state_dict(self, saved):
                self.place = saved["place"]
        stream, read = Records(), []
    """
    end = "assert read[0] > 1 or started < 3, (started, read)"
    keywords = "state={'stream': stream}, ignore=['read', 'started']"
    source = script(setup, "x, y in run.batches(DataLoader(stream))", keywords=keywords)
    source = source.replace("    for epoch", "    started = run.step\n    for epoch").replace("epochs(2)", "epochs(1)")
    assert_resumes(
        source + end.replace("read[0] > 1 or started < 3", "not read or read[0] > 1 or started < 5"), every=3
    )


def test_the_order_does_not_depend_on_a_librarys_unseeded_generator(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "streaming.py").write_text(
        "import random\nnames = random.Random()\n"
        "class Shuffled:\n"
        "    def __init__(self, items): self.items, self.rng = items, random.Random(0)\n"
        "    def __iter__(self): return iter(self.rng.sample(self.items, len(self.items)))\n"
        "    def name(self): return names.random()\n"
    )
    monkeypatch.syspath_prepend(folder)
    setup = "import streaming\nstreaming.names.seed()\nloader = streaming.Shuffled(list(zip(X, Y)))"
    source = script(setup, "x, y in run.batches(loader)")
    assert run_script(source) == run_script(source)


def test_the_workers_copies_keep_no_earlier_workers_alive():
    setup = """
        import multiprocessing, types
        data, result, before = Noisy(), [], {each.pid for each in multiprocessing.active_children()}
        data.owner = types.SimpleNamespace()
        def restart():
            data.owner.other = types.SimpleNamespace(batches=iter(DataLoader(data, num_workers=1)))
            result.append(sum(each.pid not in before for each in multiprocessing.active_children()))
    """
    source = script(setup, body="step(x, y), restart()", keywords="order='loader', ignore=['data']")
    assert max(map(int, run_script(f"{source}del data.owner", checkpoint_dir="saved")[1])) <= 2


YIELDING = """
def train():
    for x, y in busrun.batches(loader):
        yield step(x, y)
result = []
for epoch in busrun.epochs(2):
    {}
"""


@pytest.mark.parametrize(
    "line", ["result.append(sum([each for each in train()]))", "for each in train(): result += [each]"]
)
def test_what_a_generator_has_yielded_to_the_script_is_saved(line):
    assert_resumes(YIELDING.format(line), every=2, again=False)


@pytest.mark.parametrize(
    "gathered",
    ["list(train())", "sum(2 * x for x in train())", "[*train()]", "sum(step(*x) for x in busrun.batches(loader))"],
)
def test_what_a_generator_has_yielded_to_a_built_in_is_named(gathered):
    with pytest.warns(UserWarning, match="cannot save what (train|<genexpr>) has yielded"):
        run_script(YIELDING.format(f"result.append({gathered})"), checkpoint_dir="saved", checkpoint_every=2)
