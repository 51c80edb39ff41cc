"""Plain `python train.py`, in real processes."""

import re
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

import busrun
from busrun.run_folders.choosing import to_continue, why_new
from busrun.run_folders.record import RunRecord
from busrun.worker.environment import computed_with
from tests import nursery
from tests.support import PATIENCE, SCRIPTS, assert_identical, cli, eventually, is_gone, json_lines
from tests.trainer.parts import make


@pytest.fixture
def python(processes):
    shutil.copy(SCRIPTS / "plain.py", "train.py")
    return lambda *arguments, **env: processes.start("train.py", *arguments, imported=nursery.WITH_TORCH, **env)


def result(output):
    return re.search("^result .*", output, re.MULTILINE)[0]


def test_it_is_steered_killed_and_continued_and_leaves_no_process(python):
    expected = result(python(BUSRUN_DISABLE=1, WORKERS=1).ends())
    assert not Path("runs").exists()
    first = python(STOP="5 hold", WORKERS=1)
    first.says("stopping")
    with busrun.connect("runs/train", timeout=PATIENCE) as bus:
        bus.wait("trainer", step=5)
        children = psutil.Process(first.pid).children(recursive=True)
        assert len(children) == 2
    first.kill()
    eventually(lambda: all(is_gone(each.pid) for each in children))
    assert "continuing the run runs/train." in python(STOP="6 15", WORKERS=1).ends(143)
    assert "continuing from step 7" in (output := python(WORKERS=1).ends()) and result(output) == expected
    history = json_lines(cli("history", "--json").stdout)
    assert [each["step"] for each in history] == list(range(1, 13)) and history[-1]["values"]["final"] == 1
    assert "new run, runs/train-2. runs/train has finished." in python(WORKERS=1).ends()


def test_two_copies_get_a_run_each_and_a_change_makes_another(python):
    copies = [python(STOP="5 hold") for _ in range(2)]
    for each in copies:
        each.says("stopping")
        each.terminate()
    Path("go").touch()
    assert {re.search(r"new run, ([\w/-]+)", each.ends(143))[1] for each in copies} == {"runs/train", "runs/train-2"}
    assert "arguments were (none), now 0.2. BUSRUN_RESUME=always" in python("0.2", STOP="1 15").ends(143)
    Path("train.py").write_text(Path("train.py").read_text() + "# edited\n")
    assert "the source of train.py was edited" in python("0.2", STOP="1 15").ends(143)
    assert "continuing from step 6" in python(BUSRUN_RESUME="runs/train").ends()


def test_a_folder_that_cannot_be_written_is_said_once_and_the_script_trains(python):
    Path("runs").touch()
    [notice, last] = python().ends().splitlines()
    assert "cannot write in" in notice and last.startswith("result")


def test_a_full_disk_is_said_and_the_script_trains(python, disk):
    Path("runs").symlink_to(disk.path)
    with disk.full():
        output = python().ends()
    assert "No space left on device" in output and result(output)


@pytest.mark.long
def test_ranks_share_one_run(python):
    def start(**env):
        with socket.create_server(("127.0.0.1", 0)) as free:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2}
        return [python(RANK=rank, GLOO_SOCKET_IFNAME="lo", **group, **env) for rank in range(2)]

    expected = [result(each.ends()) for each in start(BUSRUN_DISABLE=1)]
    for each in start(STOP="5 15"):
        each.ends(143)
    assert [result(each.ends()) for each in start()] == expected
    assert [each.name for each in Path("runs").iterdir()] == ["train"]


def test_a_notebooks_run_closes_with_its_cell(processes):
    Path("cells.py").write_text("""if True:
        import psutil
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        first = "import os, torch, busrun; model = torch.nn.Linear(1, 1); seen = []"
        second = '''
for i in busrun.steps(4):
    seen.append(i)
    if i == 0: first = "set"
    if i == 1 and not os.path.exists("stopped"): open("stopped", "w"), os.kill(os.getpid(), 2)
print("result", seen, first)
'''
        for cell in (first, second, first + "; del first", second):
            shell.run_cell(cell)
            assert not psutil.Process().children()
    """)
    output = processes.start("cells.py", imported=nursery.WITH_TORCH, IPYTHONDIR=Path.cwd()).ends()
    assert "continuing from step 2" in output and result(output) == "result [0, 1, 2, 3] set"
    assert [each.name for each in Path("runs").iterdir()] == ["notebook"]


def record(opened=0, finished=False, part="run 1", **settings):
    start = {"settings": settings, "source": {"train.py": "a"}}
    fields = {"script": "train", "part": part, "worker": "trainer", "checkpoint_dir": None, "start": start}
    return RunRecord(**fields, opened=opened, finished=finished)


def test_only_an_unfinished_run_of_the_same_settings_and_place_is_continued():
    records = {
        Path("old"): record(1, lr="1"),
        Path("newer"): record(2, lr="1"),
        Path("next fold"): record(3, part="run 2", lr="1"),
        Path("finished"): record(4, True, lr="1"),
        Path("other"): record(5, lr="2"),
    }
    wanted = record(lr="1")
    assert to_continue(records, wanted, "auto") == [Path("newer"), Path("old")]
    assert to_continue(records, wanted, "always") == [Path("other")]
    assert to_continue(records, wanted, "never") == to_continue(records, record(lr="3"), "auto") == []
    assert why_new(records, record(lr="3"), "auto", ()).startswith(" other differs: lr was 2, now 3.")


@pytest.mark.parametrize(("value", "data", "is_continued"), [("1", "b", True), ("2", "a", True), ("2", "b", False)])
def test_a_variable_of_the_environment_makes_another_run_only_with_other_data(value, data, is_continued):
    old, new = (record().replace(start={"variables": {"N": x}, "data": {"": y}}) for x, y in ("1a", (value, data)))
    assert bool(to_continue({Path("train"): old}, new, "auto")) == is_continued


@pytest.mark.parametrize(
    ("use", "is_setting"),
    [
        ("N = float(os.environ['N']); loss = loss + N * penalty", True),
        ("self.n: float = float(os.getenv('N', '0.1')); smooth(x, self.n)", True),
        ("cross_entropy(x, y, label_smoothing=float(os.environ.get('N', 0)))", True),
        ("N = int(os.environ['N']); loss /= N", True),
        ("N = int(os.environ.get('N', -1))\nif step == N * 2: os.kill(os.getpid(), 9)", False),
        ("N = int(os.environ['N']); maybe(step, N); last = N + 1", False),
        ("N = float(os.environ['N']); time.sleep(N / 1000); print(f'{N * 2}'); join(timeout=N)", False),
        ("N = float(os.environ['MAX_HOURS']); end = started + N * 3600", False),
        ("N = float(os.environ['M']); loss * N", False),
        ("N = float(os.environ['N']); deadline = time.time() + N", False),
        ("N = float(os.environ['N'])\nif random.random() < N: x = x.flip(0)", True),
        ("N = float(os.environ['N'])\nif random.random() < N: os._exit(1)", False),
        ("N = float(os.environ['MAX_RUNTIME']); signal.setitimer(0, N); end = N * 60", False),
        ("N = float(os.environ['SENTIMENT_WEIGHT']); loss * N", True),
    ],
)
def test_a_number_from_the_environment_is_a_setting_if_the_script_computes_with_it(tmp_path, use, is_setting):
    (script := tmp_path / "train.py").write_text(use)
    assert bool(computed_with({"N", "MAX_HOURS", "MAX_RUNTIME", "SENTIMENT_WEIGHT"}, [str(script)])) == is_setting


def test_another_such_number_makes_a_new_run(python):
    source = Path("train.py").read_text().replace("model(x)", "model(x * float(os.environ['GROUP_GAIN']))")
    Path("train.py").write_text(source)
    python(STOP="1 15", GROUP_GAIN=1.00001).ends(143)
    assert "$GROUP_GAIN was 1.00001, now 2" in python(GROUP_GAIN=2).ends()
    assert "continuing the run runs/train." in python(GROUP_GAIN=1.00001).ends()


MASKING = """
class Masking:
    generator = _generator_pid = None
    def __call__(self, x):
        if self._generator_pid != os.getpid():
            self.generator, self._generator_pid = torch.Generator().manual_seed(3), os.getpid()
        return x * torch.rand(3, generator=self.generator) * noise
noise, mask = torch.ones(1) * int(os.environ["NOISE"]), Masking()
"""


def test_other_data_from_the_environment_makes_a_new_run_and_another_process_id_does_not_reseed(python):
    source = Path("train.py").read_text().replace("\nfor ", f"{MASKING}for ", 1).replace("model(x)", "model(mask(x))")
    Path("train.py").write_text(source)
    python(STOP="1 15", NOISE=1).ends(143)
    assert "$NOISE changed, and the data with it" in python(NOISE=5).ends()
    assert "continuing the run runs/train." in (output := python(NOISE=1).ends())
    assert result(output) == result(python(NOISE=1, BUSRUN_DISABLE=1).ends())


def train_twice():
    trainer = make(order="loader")
    trainer.run(1)
    if not Path("stopped").exists():
        Path("stopped").touch()
        trainer.add_hook("batch_end", lambda own: own.step == 9 and signal.raise_signal(signal.SIGTERM))
    trainer.run(3)
    return trainer.weights()


def test_a_trainers_calls_of_run_are_one_run(ranks):
    assert ranks.alone(train_twice, own_bus=True).exit_codes() == [143]
    again = ranks.alone(train_twice, own_bus=True)
    assert_identical(again.results()[0], train_twice())
    assert "continuing from step 9" in again.output() and len(list(Path("runs").iterdir())) == 1


def test_a_restart_that_ends_before_the_checkpoints_loop_fails(processes):
    Path("stages.py").write_text("""if True:
        import atexit, os, busrun
        for stage in range(2):
            if stage and os.path.exists("stopped"): break
            for i in busrun.steps(3):
                if stage == i == 1: open("stopped", "w"), os.kill(os.getpid(), 15)
        atexit.register(open, "shut down", "w")
    """)
    processes.start("stages.py", imported=nursery.WITH_TORCH).ends(143)
    assert "ended after 1 of its loops" in processes.start("stages.py", imported=nursery.WITH_TORCH).ends(1)
    assert Path("shut down").exists()
