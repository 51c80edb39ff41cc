"""With no block, a script ends with the bits that it has without busrun, from whichever checkpoint it is started."""

import re
import textwrap
import warnings
from pathlib import Path

import pytest

import busrun
from busrun.found.snapshot import Rules, Snapshot
from busrun.state.registry import Registry
from busrun.worker.options import resolve_options
from busrun.worker.origin import describe_start
from tests.found.harness import assert_goes_back, assert_resumes, run_script
from tests.support import eventually, every_other

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")

WORKERS = "DataLoader(Noisy(), 2, shuffle=True, num_workers=2{})"
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        held = []
        for i in torch.randperm(10).tolist():
            held.append(i)
            if len(held) > 2:
                yield Noisy()[held.pop(int(torch.randint(3, ())))]
"""


def loop(line, setup="", body="step(x, y, 1 + i)", outer="range(1, 3)"):
    return f"""{setup}
i = 0
for epoch in busrun.epochs({outer}):
    for {line}:
        busrun.log(loss={body})
    step(scale=torch.rand(()))
result = epoch, i, torch.rand(()), random.random(), np.random.rand()
"""


SCRIPTS = {
    "enumerate inside": loop("i, (x, y) in busrun.batches(enumerate(data, 1))", "data = DataLoader(Noisy(), 4, True)"),
    "workers": loop("i, (x, y) in busrun.batches(enumerate(data))", "data = " + WORKERS.format("")),
    "persistent workers, and others that validate": loop(
        "i, (x, y) in enumerate(busrun.batches(data))",
        f"data, other = [{WORKERS.format(', persistent_workers=True, prefetch_factor=1')} for _ in range(2)]",
    ).replace("step(scale=torch.rand(()))", "step(scale=sum(x.sum() for x, _ in other) / 99)"),
    "zip around": loop("(x, _), (_, y) in zip(busrun.batches(loader), DataLoader(Noisy(), 4, True))"),
    "bars": loop(
        "i, (x, y) in busrun.batches(enumerate(tqdm(loader)))", "from tqdm import tqdm", outer="tqdm(range(2))"
    ),
    "bars around": "from tqdm import tqdm\n"
    + loop("i, (x, y) in tqdm(busrun.batches(enumerate(loader)))").replace(
        "busrun.epochs(range(1, 3))", "tqdm(busrun.epochs(range(2)))"
    ),
    "a stream that shuffles with the steps' generator": loop("x, y in busrun.batches(DataLoader(Stream(), 2))", STREAM),
    "a stream in workers": loop("x, y in busrun.batches(DataLoader(Stream(), 4, num_workers=2))", STREAM),
    "a library's iterator": loop(
        "(x, y), _ in busrun.batches(itertools.pairwise(DataLoader(Noisy(), 3, True)))",
        outer="itertools.product([1], [1, 2])",
    ),
    "epochs from a generator": loop(
        "x, y in busrun.batches(loader)",
        "def rates():\n    rate = 1\n    for _ in range(3):\n        rate *= torch.rand(()).item()\n        yield rate",
        "step(x, y, epoch)",
        "rates()",
    ),
    "functions, one of which also validates": """
        def go(data, trains):
            total = 0
            with torch.set_grad_enabled(trains):
                for x, y in busrun.batches(data):
                    total += step(x, y) if trains else model(x).sum().item()
            return total
        class Fit:
            def run(self):
                self.scores = []
                for epoch in busrun.epochs(range(2)):
                    before = go(loader, False)
                    self.scores += [go(loader, True), before, go(loader, False)]
                return self.scores, go(loader, False)
        result = Fit().run()
    """,
    "while True": """
        count, data = 0, iter(loader)
        for _, _ in enumerate(busrun.steps()):
            if (batch := next(data, None)) is None:
                batch = next(data := iter(loader))
            last, count = step(*batch), count + 1
            if count > 5:
                break
        result = last, torch.rand(())
    """,
    "an iterator that is held after its break": """
        held = enumerate(busrun.batches(loader))
        for i, (x, y) in held:
            step(x, y)
            if i:
                break
        for x, y in busrun.steps(loader):
            step(x, y)
    """,
    "folds": """
        def fit(fold):
            net = nn.Linear(3, 1)
            own = torch.optim.Adam(net.parameters())
            for epoch in busrun.epochs(range(2)):
                for x, y in busrun.batches(DataLoader(TensorDataset(X, Y), 6, True)):
                    own.zero_grad(), (net(x) - y).square().mean().backward(), own.step()
            with open(f"fold-{fold}", "w") as file:
                print(net(X).sum().item(), file=file)
        for fold in range(2):
            fit(fold)
        for i in busrun.steps(range(2, 4)):
            step(scale=i)
        result = [open(f"fold-{fold}").read() for fold in range(2)]
    """,
    "Accelerate, which accumulates by itself": """
        from accelerate import Accelerator, state
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer, data = accelerator.prepare(model, optimizer, DataLoader(Noisy(), 3, True))
        for epoch in busrun.epochs(range(2)):
            for x, y in busrun.batches(data):
                with accelerator.accumulate(model):
                    accelerator.backward((model(x) - y).square().mean())
                    optimizer.step(), optimizer.zero_grad()
        state.GradientState._reset_state()
    """,
    "accumulation over a stream": STREAM
    + textwrap.dedent("""
        for i, (x, y) in enumerate(busrun.steps(DataLoader(Stream()), accumulate=3)):
            (model(x) - y).square().mean().backward()
            if i % 3 == 2:
                optimizer.step(), optimizer.zero_grad()
    """),
}


def without_busrun(source):
    source = source.replace("busrun.steps()", "itertools.count()").replace(", accumulate=3", "")
    return re.sub(r"busrun\.(epochs|batches|steps)", "", source).replace("busrun.log", "dict")


@pytest.mark.parametrize("name", every_other(SCRIPTS))
def test_a_restart_ends_as_the_script_without_busrun(name):
    every = 3 if "workers" in name else 2
    assert assert_resumes(SCRIPTS[name], every, again=name == "workers") == run_script(without_busrun(SCRIPTS[name]))


@pytest.mark.parametrize("name", ["workers", "bars", "a library's iterator", "epochs from a generator", "while True"])
def test_an_abort_leaves_no_trace(live, name):
    assert_goes_back(live, SCRIPTS[name], [(2, 1), (4, 2), (1, 3)])


@pytest.mark.parametrize("line", ["enumerate(busrun.batches(data))", "busrun.batches(enumerate(tqdm(data)))"])
def test_consumed_samples_are_not_loaded_again(line, monkeypatch):
    source = f"""
        from tqdm import tqdm
        class Noting(Noisy):
            def __getitem__(self, i):
                if not hasattr(self, "rng"):
                    self.rng = np.random.default_rng(torch.initial_seed() % 99)
                with open("loaded", "a") as file:
                    print(i, file=file)
                return X[i % 12] * np.float32(self.rng.random()), Y[i % 12]
        data = DataLoader(Noting(), sampler=range(1, 14), num_workers=2)
        for epoch in busrun.epochs(range(1)):
            for i, (x, y) in {line}:
                step(x, y)
                if i == 6 and "STOP" in os.environ:
                    os.kill(os.getpid(), 10)
    """
    expected = run_script(without_busrun(source))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("STOP", "1")
        run_script(source, checkpoint_dir="checkpoints")
    Path("loaded").unlink()
    assert run_script(source, checkpoint_dir="checkpoints") == expected
    # Sample 0 is loaded for the data set to make its generator.
    assert sorted(map(int, Path("loaded").read_text().split())) == [0, 0, *range(8, 14)]


def test_a_terminate_ends_the_loops_as_break_would(live, monkeypatch):
    monkeypatch.setenv("BUSRUN_BUS", str(live.path))
    source = """
        busrun.log(before=1)
        result = []
        for epoch in busrun.epochs(3):
            for x, y in busrun.batches(loader):
                busrun.log(loss=step(x, y))
                if busrun.current().step == 3:
                    busrun.current().terminate("enough")
            result.append(epoch)
            busrun.log(closing=epoch)
        busrun.log(after=2)
        result += [*busrun.batches([7]), *busrun.steps(5), busrun.current().outcome]
    """
    assert run_script(source)[1] == ["0", "1", "7", "'terminated'"]
    [worker] = live.client.status()
    assert (worker.state, worker.step, worker.reason) == ("terminated", 4, "enough")

    def logged():
        return {(each.step, key) for each in live.client.metrics("trainer") for key in each.values if key != "loss"}

    eventually(lambda: logged() == {(0, "before"), (3, "closing"), (4, "after")})


def test_an_exception_writes_no_checkpoint_and_a_break_writes_the_last():
    source = """
        for i in busrun.steps(9):
            step()
            if i == 2:
                END
        result = sorted(each for each in os.listdir("END") if "step" in each)
    """
    assert run_script(source.replace("END", "break"), checkpoint_dir="break")[1][-1].endswith("step-3'")
    with pytest.raises(ZeroDivisionError):
        run_script(source.replace("END", "1 / 0"), checkpoint_dir="raised")
    assert [each.name[-6:] for each in Path("raised").glob("*step*")] == ["step-0"]


def test_a_signal_in_the_last_pass_ends_the_script_after_its_checkpoint():
    source = """
        for i in busrun.steps():
            step()
            os.kill(os.getpid(), 10)
            break
        open("went-on", "w")
    """
    with pytest.raises(SystemExit, match="138"):
        run_script(source, checkpoint_dir="checkpoints")
    assert not Path("went-on").exists() and any(Path("checkpoints").glob("*step-1"))


def test_a_completed_loop_can_be_made_longer():
    source = "for i in busrun.steps({}):\n    step(scale=i)"
    run_script(source.format(2), checkpoint_dir="checkpoints")
    assert run_script(source.format(5), checkpoint_dir="checkpoints") == run_script(source.format(5))


def test_the_wrappers_behave_as_what_they_wrap():
    source = """
        busrun.configure(params={"scale": 2}, bus=False)
        wrapped, params = busrun.batches(loader), busrun.current().params
        windows = [(i, busrun.current().ends_step) for i in busrun.steps(2, accumulate=2)]
        ends = [busrun.current().ends_step for _ in busrun.steps(iter(range(3)), accumulate=2)]
        assert (len(wrapped), wrapped.batch_size, wrapped.dataset) == (3, 4, loader.dataset)
        assert windows == [(0, False), (0, True), (1, False), (1, True)] and ends == [False, True, True]
        assert params is busrun.current().params == {"scale": 2}
        busrun.configure(keep=1)
    """
    with pytest.raises(busrun.BusrunError, match="before the first loop"):
        run_script(source)


def test_they_act_on_an_open_block_and_a_run_keeps_its_order():
    source = """
        with busrun.attach(order="ORDER") as run:
            for epoch in busrun.epochs([5, 6]):
                for x, y in busrun.batches(loader):
                    step(x, y, epoch)
                    if busrun.current() is run and run.step == STOP:
                        os.kill(os.getpid(), 10)
    """
    with pytest.raises(SystemExit):
        run_script(source.replace("ORDER", "loader").replace("STOP", "1"), checkpoint_dir="checkpoints")
    bare = "for epoch in 5, 6:\n    for x, y in loader:\n        step(x, y, epoch)"
    assert run_script(
        source.replace("ORDER", "seeded").replace("STOP", "9"), checkpoint_dir="checkpoints"
    ) == run_script(bare)


def test_batches_with_no_epochs_are_exact_and_say_what_they_lack(capsys):
    source = """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for epoch in range(3):
            for x, y in busrun.batches(loader):
                step(x, y, 1 + epoch)
            scheduler.step()
    """
    with warnings.catch_warnings(action="ignore"):
        assert assert_resumes(source, every=2, again=False) == run_script(without_busrun(source))
    assert "Wrap the outer loop" in capsys.readouterr().err


def stopped_and_restarted(source, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("STOP", "1")
        run_script(source, checkpoint_dir="checkpoints")
    return run_script(source, checkpoint_dir="checkpoints")


@pytest.mark.parametrize("function", ["epochs", "steps"])
def test_a_script_that_resumes_by_itself_too_skips_nothing(function, monkeypatch):
    source = f"""
        result, start = [], int(open("last").read()) if os.path.exists("last") else 0
        for number in busrun.{function}(range(start, 6)):
            result.append(number)
            with open("last", "w") as file:
                print(number + 1, file=file)
            if number == 2 and "STOP" in os.environ:
                os.kill(os.getpid(), 10)
    """
    assert stopped_and_restarted(source, monkeypatch)[1] == list("012345")


def test_code_between_loops_that_runs_again_spoils_no_file(monkeypatch):
    source = """
        for fold in range(3):
            for i in busrun.steps(2):
                step()
                torch.save(model.state_dict(), "best.pt")
                if fold == 2 and "STOP" in os.environ:
                    os.kill(os.getpid(), 10)
            torch.save(torch.load("best.pt"), f"fold-{fold}.pt")
            with open("log", "a") as file:
                print(fold, file=file)
        result = [torch.load(f"fold-{fold}.pt") for fold in range(3)], open("log").read()
    """
    restarted = stopped_and_restarted(source, monkeypatch)
    Path("log").unlink()
    assert restarted == run_script(source) and not any(Path("checkpoints").glob("kept-*"))


def test_a_configs_values_tell_runs_apart_and_those_of_the_process_do_not():
    def settings(**changes):
        config = {"data": "cifar10", "update_every": 1, "weights": [1, 2], "name": "run-2026-01-02", "port": 1}
        snapshot = Snapshot(Rules())
        snapshot.add_scope("module", {"config": config | changes})
        snapshot.walk()
        described = {"params": {}, "starting": {}}
        return describe_start(resolve_options("trainer"), described, Registry({}), snapshot).start["settings"]

    assert settings(name="run-2026-01-03", port=2) == settings()
    for change in ({"data": "cifar100"}, {"update_every": 2}, {"weights": [1, 3]}):
        assert settings(**change) != settings()
