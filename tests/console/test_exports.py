"""What a run has left, from the command line."""

import csv
import io
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import busrun
from busrun.cli.main import main
from busrun.console.logs import Tail
from busrun.console.spreadsheet import write_csv
from busrun.console.tensorboard import EventFiles
from tests.support import PATIENCE, cli, eventually, json_lines


def scalars(folder, tag):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    points = events.Tensors(tag) if tag in events.Tags()["tensors"] else []
    return [(each.step, make_ndarray(each.tensor_proto).item()) for each in points]


def test_history_as_csv_and_event_files_with_no_coordinator(live):
    with busrun.attach(state={}, bus=live.path) as run:
        for number in run.batches(range(2)):
            run.log({"=1+1": -0.1, 'a;@b,"\n': math.nan, "step": 7}, loss=number, λ=2)
    live.kill_coordinator()
    narrow = {"env": os.environ | {"PYTHONIOENCODING": "latin-1"}, "encoding": "utf-8"}
    assert "\\u03bb" in cli("history", "--bus", live.path, **narrow).stdout
    heading, first, _ = csv.reader(io.StringIO(cli("history", "--csv", "--bus", live.path, **narrow).stdout))
    assert heading == ["worker", "rank", "step", "time", "'=1+1", "a;'@b,\"\\n", "values.step", "loss", "λ"]
    assert first[:3] + first[4:] == ["trainer", "0", "1", "-0.1", "NaN", "7.0", "0.0", "2.0"]
    for _ in range(2):
        cli("history", "--metric", "lo*", "--tensorboard", "board", "--bus", live.path)
    assert (scalars("board/trainer", "loss"), scalars("board/trainer", "step")) == ([(1, 0), (2, 1)], [])
    assert "The metrics are: " in cli("history", "-m", "nothing", "--bus", live.path).stderr


def test_csv_leaves_nothing_to_be_written_at_exit():
    with Path("out").open("w") as file:
        write_csv([], [], file)
        assert Path("out").read_text() == "worker,rank,step,time\n"


def test_a_name_leads_no_event_file_out_of_its_directory():
    with pytest.raises(busrun.BusrunError, match="cannot be a worker's name"):
        EventFiles(Path("board"), each_rank=False).write([busrun.Record("../out", 0, 1, 0.0, {"loss": 1.0})])
    assert list(Path().iterdir()) == [Path("board")]


def test_monitor_filters_and_writes_event_files_that_follow_an_abort(live, processes):
    live.held_trainer()
    monitor = processes.busrun("monitor", "--json", "-m", "first_*", "--tensorboard", "board", "--bus", live.path)
    live.client.step("trainer", 5)
    live.client.abort("trainer")
    live.client.step("trainer", 2)
    eventually(lambda: monitor.output.count('"kind": "command"') == 3)
    lines = json_lines(monitor.output)
    assert {key for each in lines if each["kind"] == "record" for key in each["values"]} == {"first_index"}
    assert scalars("board/trainer", "first_index") == [
        (each.step, each.values["first_index"]) for each in live.client.metrics()
    ]

    given = json_lines(cli("commands", "--json", "--bus", live.path).stdout)
    assert [(each["command"], each["by"], each["step"]) for each in given] == [
        ("step", "owner", 5),
        ("abort", "owner", 0),
        ("step", "owner", 2),
    ]
    live.kill_coordinator()
    assert "owner  trainer  5     step n=5  applied" in cli("commands", "--bus", live.path).stdout


def test_monitor_ends_with_its_reader_although_nothing_more_happens(live):
    command = [sys.executable, "-m", "busrun", "monitor", "--plain", "--bus", live.path]
    with (
        busrun.attach(state={}, bus=live.path),
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as piped,
    ):
        assert "starting" in piped.stdout.readline()
        piped.stdout.close()
        assert (piped.wait(PATIENCE), piped.stderr.read()) == (0, "")


def test_monitor_and_logs_give_what_an_ended_run_has_left_and_end_with_their_reader(live):
    with busrun.attach(state={}, bus=live.path):
        pass
    live.client.wait("trainer", state="completed")
    live.kill_coordinator()
    (live.path / "logs").mkdir()
    (live.path / "logs" / "trainer.log").write_text("starting\n")
    for words in (["monitor"], ["logs", "--follow"]):
        command = [sys.executable, "-m", "busrun", *words, "--bus", live.path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as piped:
            try:
                assert "starting" in piped.stdout.readline()
                piped.stdout.close()
                assert (piped.wait(PATIENCE), piped.stderr.read()) == (0, "")
            finally:
                piped.kill()


def test_checkpoints_are_listed_wherever_they_are_and_damage_shows(live):
    with busrun.attach(state={}, bus=live.path, checkpoint_dir="elsewhere", checkpoint_every=2) as run:
        list(run.batches(range(3)))
    next(Path("elsewhere").glob("*step-2/manifest.json")).write_text("{}")
    live.kill_coordinator()
    found = json_lines(cli("checkpoints", "--json", "--bus", live.path).stdout)
    assert [(each["step"], each["note"][:17]) for each in found] == [
        (0, ""),
        (2, "unusable: its man"),
        (3, "newest, completed"),
    ]
    assert "Did you mean 'trainer'" in cli("checkpoints", "trainr", "--bus", live.path).stderr


def test_logs_are_found_by_the_workers_name_and_stay_text(live):
    with busrun.attach(state={}, bus=live.path):
        assert "there are no logs" in cli("logs", "--bus", live.path).stderr
    (live.path / "logs").mkdir()
    (live.path / "logs" / "script.log").write_bytes(b"first\n10%\r100%\r\n\x1b[2J\xff")
    assert cli("logs", "trainer", "-n", "2", "--bus", live.path).stdout == "100%\n\\x1b[2J\\xff\n"
    assert "There are logs of: script" in cli("logs", "../bus.json", "--bus", live.path).stderr
    (live.path / "logs" / "script.log").write_bytes(b"")
    assert "nothing has been printed by script" in cli("logs", "--bus", live.path).stderr


def test_logs_follows_a_worker_that_starts_later(processes):
    Path("bus/logs").mkdir(parents=True)
    Path("bus/logs/site-0.log").write_text("early\n")
    follower = processes.busrun("logs", "site-*", "-f", "--bus", "bus")
    follower.says("early")
    for name in ("other", "site-1"):
        Path(f"bus/logs/{name}.log").write_text("late\n")
    follower.says("site-1 | late")
    assert "other" not in follower.output


def test_a_log_that_grows_gives_each_line_once_and_whole():
    log = Path("log")
    log.write_text("one\ntw")
    tail = Tail(log)
    assert list(tail.read(None, to_the_end=False)) == ["one"]
    log.write_text("one\ntwo\n")
    assert list(tail.read(None, to_the_end=False)) == ["two"]
    log.write_text("one\ntwo\n" + "\r99%" * 2**18)
    assert list(tail.read(None, to_the_end=False)) == ["99%"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_log_that_is_emptied_or_deleted_to_make_room_is_followed_from_its_new_start(is_deleted):
    log = Path("log")
    log.write_text("one\n")
    tail = Tail(log)
    assert list(tail.read(None, to_the_end=False)) == ["one"]
    log.unlink() if is_deleted else log.write_text("")
    assert list(tail.read(None, to_the_end=False)) == []
    log.write_text("two\nthree\n")
    assert list(tail.read(None, to_the_end=False)) == ["two", "three"]


def test_the_shell_completes_workers_names(live):
    def complete(words):
        script = "from busrun.cli.main import main; main(prog_name='busrun')"
        asked = {"_BUSRUN_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(len(words.split()) - 1)}
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | asked, capture_output=True, text=True, check=True
        )
        return done.stdout.strip() + done.stderr

    with busrun.attach(state={}, bus=live.path):
        assert complete(f"busrun interrupt --bus {live.path} tr") == "plain,trainer"
        assert complete("busrun interrupt tr") == ""
    assert ShellComplete(main, {}, "busrun", "").get_completions(["status", "--bus"], "ru")[0].type == "file"


def test_init_writes_a_project_that_runs_and_overwrites_nothing(monkeypatch):
    assert "busrun run config.toml" in cli("init", "my project").stdout
    Path("my project/task.py").write_text(edited := Path("my project/task.py").read_text().replace("128", "8"))
    assert (cli("init", "my project").returncode, Path("my project/task.py").read_text()) == (1, edited)
    monkeypatch.chdir("my project")
    assert cli("run", "config.toml", "--set", "workers.trainer.args=['--epochs', '1']").returncode == 0
    [score] = json_lines(cli("history", "evaluator", "--json").stdout)
    assert (score["step"], list(score["values"])) == (200, ["accuracy", "val_loss"])
