import math
import signal
import subprocess
import sys

import pytest

import busrun
from busrun.cli import results
from busrun.cli.main import main
from tests.support import PATIENCE, LiveBus, cli, json_lines


@pytest.mark.parametrize("name", main.commands)
def test_each_command_has_an_example_and_takes_a_bus(name):
    command = main.commands[name]
    assert f"busrun {name}" in command.help
    assert command in results.COMMANDS or "bus" in [parameter.name for parameter in command.params]


def test_neither_commands_nor_the_client_load_torch(live):
    script = (
        "import sys, busrun, busrun.cli.main, busrun.coordinator.server, busrun.launch.supervisor\n"
        f"with busrun.connect({str(live.path)!r}) as bus: bus.status()\n"
        "print(sorted({'torch', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (["status"], 3, "there is no bus under ./runs/"),
        (["status", "--bus", "nowhere"], 3, "no coordinator"),
        (["status", "--bus", __file__], 1, "is not a connection file"),
        (["status", "--bus", "x" * 300], 1, "cannot use the bus"),
        (["status", "--bus", "~nobody-at-all/bus"], 3, "no coordinator"),
        (["history", "\udcff", "--bus", "nowhere"], 2, "a target is"),
        (["run", "missing.toml"], 2, "cannot read the config missing.toml"),
        (["run", "missing.py"], 2, "there is no script"),
        (["run", "notes.txt"], 2, "neither a config"),
        (["run", __file__, "--name", "../out"], 2, "cannot be a run's name"),
        (["run", __file__, "--resume", "--fresh"], 2, "Give one of them"),
        (["coordinator", "--bind", "5555"], 2, "HOST:PORT"),
        (["coordinator", "--bus", "/dev/null/bus"], 1, "cannot use"),
        (["pause", "trainer"], 2, "`busrun interrupt TARGET` holds"),
        (["stop", "trainer"], 2, "`busrun terminate TARGET` ends"),
        (["init", __file__], 1, "cannot write a project in"),
        (["history", "--csv", "--json"], 2, "give one of"),
        (["step", "trainer", "-n", "0"], 2, "Invalid value"),
        (["export", "./nothing", "out.safetensors"], 2, "neither a checkpoint"),
    ],
)
def test_mistakes_get_a_message_and_an_exit_code(arguments, code, complaint):
    done = cli(*arguments)
    assert (done.returncode, complaint in done.stderr, "Traceback" in done.stderr) == (code, True, False), done.stderr


def test_refusals_time_outs_and_a_dead_coordinator_have_their_own_codes(live):
    def outcome(*arguments):
        done = cli(*arguments, "--bus", live.path)
        return done.returncode, done.stderr

    live.held_trainer()
    assert outcome("resume", "trianer") == (
        1,
        "Error: no worker is named 'trianer'. Did you mean 'trainer'? The workers are: trainer.\n",
    )
    assert outcome("set", "trainer", "lr")[0] == 2
    code, said = outcome("wait", "trainer", "--step", 5, "--timeout", 2)
    assert (code, "timed out waiting for trainer to reach step 5 (interrupted at step 0)" in said) == (3, True)
    live.kill_coordinator()
    code, said = outcome("status")
    assert (code, "no coordinator" in said) == (3, True)


def test_ctrl_c_withdraws_a_command(live, processes):
    live.trainer(block_in=1).says("blocked")
    client = processes.busrun("interrupt", "trainer", "--bus", live.path)
    client.says("waiting for trainer")
    client.send_signal(signal.SIGINT)
    assert "interrupt was cancelled. On trainer:" in client.ends(130)


def test_the_bus_is_the_only_live_one(processes, tmp_path):
    one, other = (LiveBus(processes, tmp_path / "runs" / name) for name in ("one", "other"))
    done = cli("status")
    assert (done.returncode, "--bus runs/one" in done.stderr, "--bus runs/other" in done.stderr) == (2, True, True)
    one.kill_coordinator()
    assert cli("status").stderr.startswith("busrun: using the bus runs/other")
    one.client.close()
    other.client.close()


def test_users_text_and_odd_numbers_come_out_harmless(live, processes):
    with busrun.attach(state={}, bus=live.path) as run:
        for _ in run.batches(range(20_000)):
            run.log({"\x1b[2J[red]": math.nan}, top=math.inf)
        run.terminate("\x1b]0;title\x07")
    for command in ("status", "history"):
        shown = cli(command, "--bus", live.path).stdout
        assert ("\x1b" in shown, "\\x1b[2J[red]" in shown) == (False, True)
    assert json_lines(cli("status", "--json", "--bus", live.path).stdout)[0]["metrics"]["top"] == "Infinity"

    monitor = [sys.executable, "-m", "busrun", "monitor", "--bus", live.path]
    with subprocess.Popen(monitor, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as piped:
        assert "step 1  \\x1b[2J[red]=nan top=inf" in "".join(piped.stdout.readline() for _ in range(4))
        piped.stdout.close()
        assert (piped.wait(PATIENCE), piped.stderr.read()) == (0, "")

    live.kill_coordinator()
    records = json_lines(cli("history", "--json", "--bus", live.path).stdout)
    assert (len(records), records[0]["values"]) == (20_000, {"\x1b[2J[red]": "NaN", "top": "Infinity"})


def test_a_damaged_journal_is_named(live):
    with busrun.attach(state={}, bus=live.path):
        pass
    live.coordinator.terminate()
    live.coordinator.ends()
    journal = live.path / "journal.sqlite"
    journal.write_bytes(journal.read_bytes()[:4096].ljust(journal.stat().st_size, b"\xff"))
    done = cli("history", "--bus", live.path)
    assert (done.returncode, "the history is incomplete" in done.stderr) == (0, True)
    live.start_coordinator()
    live.coordinator.says("was damaged")
    assert "the history is incomplete" in cli("history", "--bus", live.path).stderr
    assert (live.path / "journal.damaged-1").exists()
