"""`busrun runs`, `show` and `clean`."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from busrun.checkpoint.manifest import entries_in
from busrun.protocol.masking import masked, masked_arguments
from busrun.results.summary import choose_score, differences
from busrun.run_folders.starts import Start, named_arguments
from tests.pure.test_coordinator import snapshot
from tests.results.conftest import SECRET
from tests.support import cli, json_lines


def test_runs_has_the_scores_and_what_differs(studied):
    Path("runs/tensorboard").mkdir()
    heading, first, second = (line.split() for line in cli("runs").stdout.splitlines())
    assert heading[:7] == ["RUN", "STATE", "AGE", "STEPS", "LAST", "BEST", "SIZE"]
    assert [*first[:2], *first[3:7], first[-1]] == [
        "study",
        "completed",
        "12/12",
        "val_acc=0.7",
        "0.9",
        "@8",
        "--lr=0.1",
    ]
    assert (second[0], second[9:]) == ("study-2", ["--lr=0.02"])
    rows = json_lines(cli("runs", "--json", "-m", "loss").stdout)
    assert [(each["metric"], each["best_step"]) for each in rows] == [("loss", 12)] * 2
    Path("runs/study/journal.sqlite").write_text("junk")
    assert "study: the history is incomplete" in cli("runs").stdout
    assert "no runs" in cli("runs", "nowhere").stderr


def test_show_has_how_it_was_started_and_no_secret(studied):
    shown = cli("show", "study-2").stdout
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    for text in ("study.py --lr 0.02 --epochs=3 --api-key '***'", f"{commit} on trunk\n", "torch 2.", ".lr = 0.02"):
        assert text in shown
    assert SECRET not in shown + cli("show", "runs/study", "--json").stdout + cli("runs", "--json").stdout
    assert "The nearest is 'study-2'" in cli("show", "study2").stderr


def test_clean_asks_and_keeps_what_a_run_needs(live):
    trainer, bus, home = live.held_trainer(attach={"keep": 9}), live.client, live.path / "checkpoints/trainer"
    for step in range(1, 6):
        bus.step("trainer")
        bus.pin("trainer", "good") if step == 2 else bus.checkpoint("trainer")
    bus.rollback("trainer", 4)
    assert "it is live" in cli("clean", live.path, "--yes").stderr
    live.kill_coordinator()
    assert "it is live" in cli("clean", live.path, "--yes").stderr
    live.start_coordinator()
    live.joined(trainer, "trainer", "interrupted")
    assert "rollback to=4" in cli("show", live.path).stdout
    trainer.terminate()
    trainer.wait()
    live.kill_coordinator()
    before = [each.step for each in entries_in(home)]

    damaged = shutil.copytree(live.path, Path("damaged"))
    (entries_in(damaged / "checkpoints/trainer")[-1].path / "state.pt").write_bytes(b"")
    assert "the newest is damaged" in cli("clean", damaged, "--yes").stderr
    for answer in ("", "n\n"):
        assert "discarded" in cli("clean", live.path, input=answer).stdout
    assert (
        [each.step for each in entries_in(home)]
        == before
        == [x.step for x in entries_in(damaged / "checkpoints/trainer")]
    )
    assert cli("clean", live.path, input="y\n").returncode == 0
    assert ([each.step for each in entries_in(home)], entries_in(home / "discarded")) == ([2, 4], [])
    assert "nothing to clean" in cli("clean", live.path).stderr
    live.start_coordinator()
    assert "continuing from step 4" in live.trainer(attach={"keep": 9}).ends()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--hf-token abc --max-tokens 5", "--hf-token *** --max-tokens 5"),
        ("--apiKey=abc logger.password=abc --use-auth --lr 1", "--apiKey=*** logger.password=*** --use-auth --lr 1"),
        ("--data https://me:a@b@host/x?sig=abc&n=1", "--data https://***@host/x?sig=***&n=1"),
        (
            """--cfg '{"api_key": "a b", "n": 1}' --set=wandb.api_key=a""",
            """--cfg '{"api_key": ***, "n": 1}' --set=wandb.api_key=***""",
        ),
        ("-H 'Authorization: Bearer a' --env A=1,HF_TOKEN=a,B=2", "-H 'Authorization: ***' --env A=1,HF_TOKEN=***,B=2"),
        ("--url https://u:a/x@h/ --hftoken a --api-keys a", "--url https://***@h/ --hftoken *** --api-keys ***"),
        ("--eos-token a --sort-key len --no-auth data.txt", "--eos-token a --sort-key len --no-auth data.txt"),
    ],
)
def test_secrets_among_arguments_are_hidden(given, shown):
    assert masked_arguments(shlex.split(given)) == shlex.split(shown)


def test_secrets_among_params_are_hidden():
    params = {
        "table": {"name": "key", "password": "a"},
        "credentials": {"user": "a"},
        "db": "pg://u:a@h",
        "auth": False,
    }
    assert masked(params) == params | {
        "table": {"name": "key", "password": "***"},
        "credentials": {"user": "***"},
        "db": "pg://***@h",
    }


def test_arguments_are_named_without_their_parser():
    named = named_arguments(["data", "--lr", "-1e-3", "--amp", "--sizes", "1", "2", "-b=4", "model.depth=3"])
    assert named == {"#1": "data", "--lr": "-1e-3", "--amp": "", "--sizes": "1 2", "-b": "4", "model.depth": "3"}


def test_settings_tell_runs_apart_whose_arguments_do_not():
    def start(script, *arguments, **settings):
        place = {"time": 0, "directory": "/", "host": "", "ranks": 1, "versions": {}, "commit": None}
        return Start(program=["python", script], arguments=arguments, settings=settings, **place)

    starts = [start("a.py", lr="1"), start("a.py", lr="2"), start("a.py", "--amp", lr="1"), start("b.py", "-x"), None]
    assert differences(starts) == [{"lr": "1"}, {"lr": "2"}, {"--amp": ""}, {}, {}]
    starts = [start("a.py", depth=each, width=each, lr=each, base_lrs=f"[{each}]") for each in "12"]
    assert differences(starts)[0] == {"depth": "1", "width": "1", "lr": "1"}


def test_the_score_is_one_of_held_out_data_whose_direction_is_known():
    trainer = snapshot("a", metrics={"lr": 1, "acc": 1, "loss": 1, "eval_runtime": 1})
    judge = snapshot("b", follows="a", metrics={"samples": 1, "top1": 1})
    assert (choose_score([trainer], None), choose_score([trainer, judge], None)) == (("a", "loss"), ("b", "top1"))
    assert (choose_score([trainer], "lr"), choose_score([trainer], "other")) == (("a", "lr"), None)
