import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import busrun
from busrun.cli.launching import run as run_command
from busrun.launch import head_start
from busrun.launch.plan import plan_script
from busrun.protocol.settings import LAUNCH_VARIABLE, LaunchNote
from tests.support import PATIENCE, ROOT, SCRIPTS, cli, eventually, is_gone, json_lines, long

QUICKSTART = ROOT / "configs" / "quickstart.toml"
TINY = ("--set", "settings.width=16", "--set", "settings.layers=1")


def write_config(tmp_path, trainer="", evaluator="", **settings):
    path = tmp_path / "job.toml"
    path.write_text(
        f"[workers.trainer]\nscript = '{SCRIPTS / 'trainer.py'}'\nenv.SETTINGS = '{json.dumps(settings)}'\n{trainer}\n"
        f"[workers.evaluator]\nscript = '{SCRIPTS / 'evaluator.py'}'\nfollows = 'trainer'\n{evaluator}\n"
    )
    return path


def test_the_quick_start_is_steered_from_a_second_terminal_while_a_monitor_watches(processes):
    run = processes.busrun("run", QUICKSTART, *TINY, "--set", "workers.trainer.settings.epochs=1000")
    run.says("interrupt trainer --bus runs/quickstart")
    busrun.connect("runs/quickstart", timeout=PATIENCE).close()
    readable, as_json = processes.busrun("monitor"), processes.busrun("monitor", "--json", "--bus", "runs/quickstart")

    def command(*arguments):
        done = cli(*arguments, "--json")
        assert (done.returncode, done.stderr.splitlines()[0]) == (0, "busrun: using the bus runs/quickstart")
        return json_lines(done.stdout)[0]

    command("wait", "trainer", "--step", 3)
    step = command("interrupt", "trainer")["step"]
    assert command("step", "trainer", "-n", 4)["step"] == step + 4
    assert command("set", "trainer", "lr=1e-4")["params"] == {"lr": 1e-4}
    assert command("evaluate", "evaluator")["weights_step"] == step + 4
    assert "interrupted" in cli("status").stdout
    assert command("resume", "trainer")["state"] == "running"
    family = psutil.Process(run.pid).children(recursive=True)
    last = command("terminate", "trainer")["step"]

    assert "evaluator: completed" in run.ends()
    assert len(family) == 4, "the workers and the writers of their logs"
    assert all(is_gone(each.pid) for each in family)
    assert f"> step n=4, from owner: applied at step {step + 4}" in readable.ends()
    events = [each for each in json_lines(as_json.ends()) if each["worker"] == "trainer"]
    assert [each["step"] for each in events if each["kind"] == "record"] == list(range(1, last + 1))
    commands = [each["command"] for each in events if each["kind"] == "command"]
    assert commands == ["interrupt", "step", "set", "weights", "resume", "terminate"]
    assert events[-1]["state"] == "terminated"
    assert json_lines(cli("history", "evaluator", "--json").stdout)[-1]["step"] == last


@pytest.mark.long
def test_the_quick_start_beats_the_bigram_baseline(processes):
    processes.busrun("run", QUICKSTART, "--set", "workers.trainer.settings.epochs=2").ends()
    score = json_lines(cli("history", "evaluator", "--json").stdout)[-1]["values"]
    assert score["bits_per_byte"] < score["bigram"] - 0.3


def test_a_script_gets_its_arguments_its_own_name_and_a_log(processes, tmp_path):
    (tmp_path / "job.py").write_text(
        "import subprocess, sys, busrun\n"
        "print('stray', subprocess.Popen(['sleep', '600'], start_new_session=True).pid, sys.argv[1:], '\\x1b[2J')\n"
        "with busrun.attach(state={}, name='mine') as run:\n    run.log(done=1)\n"
    )
    output = processes.busrun("run", "job.py", "--name", "first", "--", "--fresh", "a b").ends()
    assert "['--fresh', 'a b'] \\x1b[2J" in output
    assert is_gone(int((tmp_path / "runs/first/logs/job.log").read_text().split()[1]))
    assert [each["worker"] for each in json_lines(cli("history", "--json").stdout)] == ["mine"]
    assert "The workers are: mine." in cli("history", "trainer").stderr

    edited = processes.busrun("run", "job.py", "--name", "first", "--", "other").ends(1)
    assert "was --fresh 'a b', is other" in edited
    assert "Traceback" not in edited
    assert "kept in" in processes.busrun("run", "job.py", "--name", "first", "--fresh", "--", "other").ends()


def test_a_failed_trainer_fails_the_run_and_leaves_nobody_waiting(processes, tmp_path):
    output = processes.busrun("run", write_config(tmp_path, fail_in=4)).ends(1)
    assert "ArithmeticError: the loss \\x1b[31mexploded" in output
    assert "stopping evaluator" in output
    assert "Traceback" in (tmp_path / "runs/job/logs/trainer.log").read_text()


def test_a_script_that_fails_before_it_attaches_shows_as_failed(live, processes, tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module")
    assert "ModuleNotFoundError" in processes.busrun("run", "broken.py", "--bus", live.path).ends(1)
    [failed] = live.client.status()
    assert (failed.state, "exited with code 1" in failed.reason) == ("failed", True)


@pytest.mark.parametrize(("send", "number"), [long(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_to_run_preempts_and_the_same_command_continues(processes, tmp_path, send, number):
    config = write_config(tmp_path, block_in=14, num_workers=2)
    run = processes.busrun("run", config)
    with busrun.connect("runs/job", timeout=PATIENCE) as bus:
        bus.wait("evaluator")
        bus.wait("trainer", step=13)
    eventually(lambda: "blocked" in (tmp_path / "runs/job/logs/trainer.log").read_text())
    send(run.pid, number)
    run.says("evaluator: preempted")
    (tmp_path / "unblock").touch()
    assert "failed" not in run.ends(128 + number)
    assert "continuing from step 14" in processes.busrun("run", config).ends()
    assert json_lines(cli("history", "evaluator", "--json").stdout)[-1]["step"] == 30


def test_a_second_ctrl_c_ends_a_run_that_is_stuck(processes, tmp_path):
    run = processes.busrun("run", write_config(tmp_path, block_in=1))
    eventually(lambda: any("blocked" in log.read_text() for log in tmp_path.glob("runs/job/logs/*")))
    family = psutil.Process(run.pid).children(recursive=True)
    eventually(lambda: run.send_signal(signal.SIGINT) or run.poll() is not None)
    assert all(is_gone(each.pid) for each in family)


def test_run_and_worker_join_a_live_bus(live, processes, tmp_path):
    config = write_config(tmp_path, trainer="start_interrupted = true\nparams.weight = 3.0")
    worker = processes.busrun("worker", config, "trainer", "--bus", live.path)
    assert live.joined(worker, "trainer", "interrupted").params["weight"] == 3.0
    assert "is taken by a live worker" in processes.busrun("run", config, "--bus", live.path).ends(1)
    live.client.terminate("trainer")
    worker.ends()

    run = processes.busrun("run", config, "--bus", live.path, "--resume")
    run.says("trainer: interrupted")
    live.client.resume("trainer")
    run.ends()
    assert (live.steps("evaluator")[-1], live.coordinator.poll()) == (30, None)


def test_workers_see_the_gpus_that_the_config_names(processes, tmp_path):
    (tmp_path / "show.py").write_text("import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))")
    tables = {"a": "gpus = [2, 0]", "b": "gpus = []", "c": ""}
    (tmp_path / "gpus.toml").write_text(
        "".join(f"[workers.{name}]\nscript = 'show.py'\n{line}\n" for name, line in tables.items())
    )
    processes.busrun("run", "gpus.toml", CUDA_VISIBLE_DEVICES="4,5,7").ends()
    assert [(tmp_path / f"runs/gpus/logs/{name}.log").read_text() for name in tables] == [
        "'7,4'\n",
        "''\n",
        "'4,5,7'\n",
    ]
    assert "there is no GPU 2" in processes.busrun("run", "gpus.toml", CUDA_VISIBLE_DEVICES="4").ends(2)


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("workers.trainer.settings.epoch=1", "unknown key 'epoch'. The nearest is 'epochs'"),
        long(
            "workers.trainer.settings.epochs=many", "workers.trainer.settings.epochs: Input should be a valid integer"
        ),
        long("workers.trainer.job=busrun.examples.language:trian", "The nearest is 'train'"),
        ("workers.trainer.job=nowhere.job:train", "there is no module 'nowhere'"),
    ],
)
def test_a_mistake_in_a_job_is_a_config_error(processes, assignment, complaint):
    output = processes.busrun("run", QUICKSTART, "--set", assignment).ends(2)
    assert (complaint in output, "quickstart.toml" in output, "Traceback" in output) == (True, True, False)


def test_export_and_load(live, tmp_path):
    def exported(source):
        assert cli("export", source, "out.safetensors", "--bus", live.path).returncode == 0
        return load_file("out.safetensors")

    process = live.held_trainer()
    live.client.step("trainer", 3)
    [saved] = live.client.checkpoint("trainer")
    live.client.step("trainer", 2)
    assert exported("trainer")["steps"] == 5
    early = exported(saved.checkpoint)
    assert cli("load", "trainer", "out.safetensors", "--bus", live.path).returncode == 0
    assert torch.equal(live.client.weights("trainer")["0.weight"], early["0.weight"])
    assert (early["steps"], live.client.status()[0].step) == (3, 5)
    assert "not a safetensors file" in cli("load", "trainer", live.path / "bus.json", "--bus", live.path).stderr

    live.client.step("trainer", 1)
    process.terminate()
    process.ends(143)
    assert exported("trainer")["steps"] == 4
    live.kill_coordinator()
    assert exported("trainer")["steps"] == 4


@pytest.mark.parametrize(
    ("line", "resume"),
    [("train.py", None), ("./sub/../train.py --fresh", "never"), ("./train.py --resume -- --fresh -- 'a b'", "always")],
)
def test_a_head_start_gives_a_script_what_the_supervisor_would(tmp_path, line, resume):
    (tmp_path / "sub").mkdir()
    (tmp_path / "train.py").touch()
    inherited, words = {"BUSRUN_RESUME": "auto", "OTHER": "1"}, shlex.split(line)
    given = run_command.make_context("run", list(words)).params
    planned = plan_script(given["file"], given["arguments"], inherited)
    wanted = planned.environment(inherited, str(tmp_path / "runs/train"), resume, "token")
    command, variables = head_start.plan(["run", *words], inherited, "token")
    assert LaunchNote.from_json(variables.pop(LAUNCH_VARIABLE)) == LaunchNote.from_json(wanted.pop(LAUNCH_VARIABLE))
    assert ([Path(each) for each in command], variables) == ([Path(each) for each in planned.command_line], wanted)


def test_no_script_has_a_head_start_that_may_be_refused_or_sent_elsewhere(tmp_path):
    for name in ("train.py", "job.toml"):
        (tmp_path / name).touch()
    options = ("--help", "--fresh --resume", "--ranks 2", "--bus other", "--lr 1")
    for line in ("run", "run gone.py", "run job.toml", "verify train.py", *(f"run train.py {x}" for x in options)):
        assert head_start.plan(line.split(), {}, "token") is None, line
    assert head_start.plan(["run", "train.py"], {"BUSRUN_BUS": "other"}, "token") is None


@pytest.mark.parametrize("send", ["", "os.kill(child.pid, 15); child.wait()"], ids=["to the launcher", "to the job"])
def test_a_signal_that_comes_before_the_supervisor_is_there_preempts_the_script(processes, tmp_path, send):
    (tmp_path / "slow.py").write_text("import signal; open('begun', 'w'); signal.pause()")
    (tmp_path / "launch.py").write_text(
        "import os, pathlib, signal, time\nfrom busrun.launch import head_start\nhead_start.begin(['run', 'slow.py'])\n"
        "while not pathlib.Path('begun').exists(): time.sleep(0.01)\nos.kill(os.getpid(), signal.SIGTERM)\n"
        f"child = head_start._started[0][0]\n{send}\n"
        "from busrun.cli.main import main\nmain(['run', 'slow.py'])"
    )
    processes.start("launch.py").ends(128 + signal.SIGTERM)
    assert "killed by SIGTERM" in json_lines(cli("status", "--json").stdout)[0]["reason"]


def test_a_script_that_ends_before_its_bus_is_open_is_on_record_and_may_open_many_files(processes, tmp_path):
    (tmp_path / "quick.py").write_text("import resource; raise SystemExit(resource.getrlimit(resource.RLIMIT_NOFILE))")
    limited = ["sh", "-c", 'ulimit -Sn 512; ulimit -Hn 1000; exec "$@"', "sh", sys.executable]
    done = subprocess.run([*limited, "-m", "busrun", "run", "quick.py"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "(1000, 1000)" in done.stdout) == (1, True), done.stdout
    assert [each["state"] for each in json_lines(cli("status", "--json").stdout)] == ["failed"]
