"""What is left to the process, what is named as unsaved, and what a checkpoint may not do."""

import signal
import sys
import time
import types
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import busrun
from busrun.checkpoint.files import read_checkpoint
from busrun.checkpoint.manifest import entries_in
from busrun.found import graph
from busrun.found.definitions import Definitions
from busrun.found.kinds import Sorter
from busrun.found.turns import has_strayed, loops_passed_over, turn_of
from tests.found.harness import assert_resumes, run_script
from tests.support import PATIENCE, assert_identical, in_background

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")

FOLDER = Path("checkpoints")
STOP = "if run.step == 3 and 'AGAIN' not in os.environ: __import__('signal').raise_signal(10)"


def stop_and_restart(before, body, after="", keywords="", **second):
    source = f"{before}\nwith busrun.attach({keywords}) as run:\n"
    source += f"    for _ in run.batches(range(3), until_step=6):\n        {body}\n        {STOP}\n{after}"
    with pytest.raises(SystemExit):
        run_script(source, checkpoint_dir=str(FOLDER))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGAIN", "1")
        return run_script(source, checkpoint_dir=str(FOLDER), **second)[1]


def test_ignored_names_are_left_as_the_process_has_them():
    before = "import types\nretries, kept, meter = 0, 0, types.SimpleNamespace(a=0)\ntable = {'x': 0, 'y': 0}"
    body = "retries += 1; kept += 1; meter.a += 1; table['x'] += 1; table['y'] += 1"
    after = "result = retries, kept, meter.a, table['x'], table['y']"
    ignore = """ignore=['retries', 'meter.*', 'table["x"]']"""
    assert stop_and_restart(before, body, after, ignore) == ["2", "6", "2", "2", "6"]


def test_clocks_stay_with_the_process_and_durations_do_not():
    before = "lap, wall, spent = time.perf_counter(), time.time(), 0.0\nbegan = lap, wall"
    body = "assert lap >= began[0] and wall >= began[1]; spent += 1 + (time.perf_counter() - lap) / 1000; "
    body += "lap = time.perf_counter(); wall = time.time()"
    assert stop_and_restart(before, body, "result = int(spent)") == "6"


def test_a_framework_that_is_installed_from_a_checkout_is_not_the_scripts_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "ignite", types.SimpleNamespace(__path__=["/checkout/ignite"]))
    assert not Sorter().is_own_file("/checkout/ignite/engine.py")
    assert Sorter().is_own_file("/project/ignite/train.py")


def test_a_sum_that_happens_to_equal_the_uptime_is_no_clock():
    uptime = time.monotonic() // 1
    assert stop_and_restart(f"total = {uptime}", "total += 1", "result = total") == repr(uptime + 6)


def test_a_file_that_the_loop_opens_is_opened_again():
    body = "if not is_open:\n            log = open('log', 'a')\n            is_open = True\n        log.write('x')"
    assert stop_and_restart("is_open = False", body, "log.close(); result = is_open") == "True"


def test_a_text_that_the_loop_does_not_change_is_not_stored():
    stop_and_restart("config = {'token': 'hunter2', 'n': 0}", "config['n'] += len(config['token'])")
    assert not any(b"hunter2" in each.read_bytes() for each in FOLDER.rglob("*.pt"))


def test_large_data_and_temporaries_are_not_stored():
    stop_and_restart("data = torch.rand(2**21)", "wide = data * 2; step(scale=wide[0])")
    assert max(each.stat().st_size for each in FOLDER.rglob("*.pt")) < 2**18


def test_a_sparse_matrix_is_never_made_dense():
    before = "graph = torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6), check_invariants=True).coalesce()"
    assert stop_and_restart(before, "graph = graph * 2", "result = graph.values()") == "[64.0]"


def test_a_tensor_that_was_looked_at_can_still_be_resized():
    assert (
        stop_and_restart("grown = torch.zeros(1)", "grown.resize_(99 * run.step + 1).zero_()", "result = len(grown)")
        == "496"
    )


def test_what_an_unseeded_script_made_before_its_loop_is_put_back(capsys):
    before, body = "projection = torch.rand(3)\nseen = []", "seen.append(projection.sum().item())"
    assert stop_and_restart(before, body, "result = len(set(seen))", seed=1) == "1"
    assert "projection" in capsys.readouterr().err


def test_a_mapped_file_that_has_been_corrected_is_not_written_to():
    before = "Path = __import__('pathlib').Path\nPath('w').write_bytes(b'b' if 'AGAIN' in os.environ else b'a')\n"
    stop_and_restart(before + "mapped = torch.from_numpy(np.memmap('w'))", "mapped.sum()")
    assert Path("w").read_bytes() == b"b"


def test_a_table_that_the_loop_changes_is_named():
    with pytest.warns(UserWarning, match=r"table \(a MaskedArray that the loop has changed"):
        stop_and_restart("table = np.ma.zeros(2)", "table[0] += 1")


@pytest.mark.parametrize(
    ("making", "named"),
    [
        ("import socket; thing = socket.socket()", r"thing \(a socket\).*ignore=\['thing'\]"),
        ("import xxhash, types; thing = types.SimpleNamespace(sum=xxhash.xxh64())", r"thing\.sum \(a xxh64\)"),
    ],
)
def test_what_cannot_be_saved_is_named_at_the_first_checkpoint(making, named):
    source = making + "\nwith busrun.attach(%s) as run:\n    for _ in run.batches([]):\n        print(thing)"
    with pytest.warns(UserWarning, match=named) as caught:
        run_script(source % "", checkpoint_dir="first")
    assert sum("cannot save" in str(each.message) for each in caught) == 1
    run_script(source % "ignore='thing'", checkpoint_dir="second")


def test_a_state_dict_is_the_way_out_for_an_object_from_c():
    assert_resumes(
        """
        import sqlite3
        class Tally:
            def __init__(self):
                self.base = sqlite3.connect(":memory:")
            def state_dict(self):
                return {"n": self.base.execute("pragma user_version").fetchone()[0]}
            def load_state_dict(self, saved):
                self.base.execute(f"pragma user_version = {saved['n']}")
        tally = Tally()
        with busrun.attach() as run:
            for _ in run.batches(range(3)):
                tally.load_state_dict({"n": tally.state_dict()["n"] + 1})
        result = tally.state_dict()
        """
    )


@pytest.mark.parametrize("name", ["os:system", "subprocess:Popen", "builtins:eval", "torch.serialization:load", "no:x"])
def test_a_checkpoint_cannot_name_what_runs_code(name):
    assert Definitions(Sorter()).find(name) is None


def test_found_state_is_plain_data():
    stop_and_restart("class Own: pass\nthings = []", "things.append(Own())")
    section = read_checkpoint(entries_in(FOLDER)[-1].path).section("found")
    assert "script:Own" in {node[2] for node in graph.unpack(section["graphs"])["checkpoint"][1].values()}


def test_nothing_that_the_loop_has_let_go_of_is_kept():
    first = torch.zeros(3)
    gone, held = [weakref.ref(first)], [first]
    del first
    with busrun.attach(checkpoint_dir=FOLDER, checkpoint_every=1, ignore="gone") as run:
        for _ in run.epochs(3):
            assert all(each() is None for each in gone[:-1])
            for _ in run.batches(range(2)):
                held[0] = held[0] + 1
                gone.append(weakref.ref(held[0]))


def test_the_weights_and_the_rate_are_found_and_followed(live):
    def train():
        torch.manual_seed(0)
        net, teacher, criterion = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), torch.nn.MSELoss()
        opt = torch.optim.SGD(net.parameters(), lr=1.0)
        with busrun.attach(bus=live.path, start_interrupted=True) as run:
            for epoch in run.epochs(2):
                opt = torch.optim.SGD(net.parameters(), lr=0.5) if epoch else opt
                for _ in run.batches(range(2)):
                    criterion(net(torch.ones(1)), teacher(torch.ones(1)).detach()).backward()
                    opt.step()
        return net

    worker = in_background(train)
    live.client.wait("trainer", state="interrupted")
    live.client.set("trainer", {"lr": 0.1})
    assert live.client.weights("trainer").keys() == {"weight", "bias"}
    live.client.resume("trainer")
    worker.result(PATIENCE)
    assert [each.values["lr_effective"] for each in live.client.metrics("trainer")] == [0.1, 0.1, 0.05, 0.05]


def test_a_call_that_changes_a_variable_is_saved_or_undone(live):
    def train():
        level = 0

        def raise_level(fails=False):
            nonlocal level
            level += 1
            assert not fails

        with busrun.attach(bus=live.path, start_interrupted=True, functions={"raise": raise_level}) as run:
            for _ in run.batches(range(2)):
                run.log(level=level)
        return level

    worker, bus = in_background(train), live.client
    [first] = bus.wait("trainer", state="interrupted")
    bus.call("trainer", "raise")
    assert bus.status()[0].checkpoint != first.checkpoint
    with pytest.raises(busrun.BusrunError, match="was undone"):
        bus.call("trainer", "raise", {"fails": True})
    bus.resume("trainer")
    assert worker.result(PATIENCE) == 1


class Annealing(busrun.Trainer):
    def __init__(self, stop_at=None, **keywords):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        data = torch.utils.data.TensorDataset(torch.rand(6, 2), torch.rand(6, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        super().__init__(model=model, optimizer=optimizer, loss=torch.nn.MSELoss(), data=data, batch_size=2, **keywords)
        self.temperature, self.stop_at, losses = 1.0, stop_at, []
        self.add_hook("batch_end", lambda trainer: losses.append(trainer.loss.item()))
        self.add_hook("epoch_end", lambda trainer: setattr(trainer, "total", sum(losses)))

    def on_epoch_start(self):
        self.temperature *= 0.5

    def on_backward(self):
        (self.loss * self.temperature).backward()
        self.temperature += 0.1
        if self.step + 1 == self.stop_at:
            signal.raise_signal(signal.SIGUSR1)

    def outcome_of(self, *limits):
        with warnings.catch_warnings(action="error"):
            for limit in limits:
                self.run(**limit)
        return {**self.weights(), "own": torch.tensor([self.temperature, self.total])}


@pytest.mark.parametrize("stop_at", [2, 3, 5, 8])
def test_a_trainers_attributes_and_hooks_are_found(stop_at):
    limits = {"max_steps": 4}, {"max_epochs": 3}
    expected = Annealing().outcome_of({"max_epochs": 3})
    with pytest.raises(SystemExit):
        Annealing(stop_at, checkpoint_dir=FOLDER).outcome_of(*limits)
    assert_identical(Annealing(checkpoint_dir=FOLDER).outcome_of(*limits), expected)
    assert_identical(Annealing(checkpoint_dir=FOLDER).outcome_of(*limits), expected)


def test_a_trainers_abort_and_state_dict_have_them_too():
    expected, trainer, other = Annealing().outcome_of({"max_epochs": 2}), Annealing(), Annealing()
    trainer.run(2, steps=4)
    other.load_state_bytes(trainer.state_bytes())
    trainer.abort()
    assert_identical(trainer.outcome_of({"max_epochs": 2}), expected)
    assert_identical(other.outcome_of({"max_epochs": 2}), expected)


def test_an_unknown_python_is_said_to_be_one(monkeypatch):
    monkeypatch.setattr("busrun.worker.finding.is_supported", lambda: False)
    with pytest.raises(busrun.BusrunError, match="cannot find a loop's state under this Python"):
        busrun.attach().__enter__()
    with (
        pytest.warns(UserWarning, match="Only what is in state= is saved"),
        busrun.attach(state={}, checkpoint_dir=FOLDER),
    ):
        pass


@pytest.mark.parametrize(
    ("first", "again", "taken", "number", "passed_over", "is_astray"),
    [
        (range(3), range(9), 2, 1, 0, False),
        (range(3), range(3), 3, 0, 2, False),
        (range(3), range(9), 4, 0, 0, True),
        (range(3), range(3), 1, 1, 0, True),
        (["a.csv", "b.csv", "c.csv"], ["a.csv", "a.json", "b.csv", "c.csv"], 3, 1, 0, False),
        (["/tmp/a", "/tmp/b"], ["/tmp/c", "/tmp/d"], 2, 1, 0, False),
        ({"a": 1, "b": 2}, {"a": 1, "b": 2}, 2, 0, 1, False),
    ],
)
def test_a_loop_is_known_by_the_item_of_the_loop_around_it(first, again, taken, number, passed_over, is_astray):
    before, after = enumerate(first), enumerate(again)
    earlier = {each: turn_of([before]) for each, _ in before}
    now = [turn_of([after]) for _ in after][taken - 1]
    assert loops_passed_over(earlier, number, now) == passed_over
    assert has_strayed(earlier, number + passed_over, now) == is_astray
