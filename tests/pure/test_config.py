from pathlib import Path

import pytest

from busrun.launch.config import load_config
from busrun.protocol.errors import UsageError
from busrun.protocol.settings import parse_assignment, parse_duration
from busrun.worker.identity import essential_arguments
from tests.support import ROOT

QUICKSTART = ROOT / "configs" / "quickstart.toml"
JOB = "[workers.trainer]\njob = 'a:b'\n"
ROUNDS = "[federation]\nrounds = 1\nsteps = 1\n"


def test_a_byte_order_mark_and_crlf_change_nothing():
    Path("windows.toml").write_bytes(b"\xef\xbb\xbf" + QUICKSTART.read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(Path("windows.toml")) == load_config(QUICKSTART)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (JOB + "gpu = [0]", r"\[workers.trainer\]: unknown key 'gpu'. The nearest is 'gpus'"),
        (JOB + "recover = {tires = 1}", "workers.trainer.recover: unknown key 'tires'. The nearest is 'tries'"),
        ("[worker.trainer]\njob = 'a:b'", "unknown key 'worker'. The nearest is 'workers'"),
        ("[workers.trainer]\njbo = 'a:b'", "unknown key 'jbo'. The nearest is 'job'"),
        ("[workers.trainer]\njob = '.a:b'", "workers.trainer.job: '.a:b' is not of the form"),
        ("workers.trainer = 1", "workers.trainer: it must be a table"),
        (JOB + "signals = [99]", "99 is not one of SIGTERM"),
        ("", "at least one table"),
        (JOB + "keep = '3'", "workers.trainer.keep: it must be a whole number"),
        (JOB + "checkpoint_every = '500'", "workers.trainer.checkpoint_every: '500' is not a duration"),
        (JOB + "script = 'x.py'", "give either job"),
        ("[workers.trainer]\nscript = 'x.py'", "there is no file x.py"),
        (JOB + "[workers.judge]\njob = 'a:b'\nfollows = 'trainr'", "workers.judge.follows: .* nearest is 'trainer'"),
        ("[workers.'../x']\njob = 'a:b'", "cannot be a worker's name"),
        (JOB + "keep = ", "not valid TOML.*end of document"),
        (JOB + "count = 0", "workers.trainer.count: it is a whole number from 1"),
        (JOB + "count = 2\nkeep = '3'", "workers.trainer.keep: "),
        (JOB + "count = 2\n[workers.trainer-1]\njob = 'a:b'", "makes a worker trainer-1, and there is"),
        (JOB + "[federation]\nrounds = 1\nstep = 1", r"\[federation\]: unknown key 'step'. The nearest is 'steps'"),
        (JOB + "[federation]\nrounds = 1", "federation: give a round's length either in steps or in epochs"),
        (JOB + ROUNDS + "name = 'trainer'", "federation.name: 'trainer' is a worker's name too"),
        (JOB + ROUNDS + "sites = 'site-*'", "none of the config's trainers is a site"),
        (JOB.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(content, complaint):
    Path("bad.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=f"^bad.toml.*{complaint}"):
        load_config(Path("bad.toml"))


def test_one_entry_stands_for_several_sites_that_know_their_index():
    config = load_config(ROOT / "configs" / "fashion-federated.toml", ["workers.site.count=3"])
    assert config.sites() == ["site-0", "site-1", "site-2"]
    last = config.workers["site-2"]
    assert (last.settings["index"], last.settings["sites"]) == (2, 3)
    assert last.env == {"BUSRUN_INDEX": "2", "BUSRUN_COUNT": "3"}


def test_set_overrides_and_helps_with_a_wrong_key():
    assert load_config(QUICKSTART, ["workers.trainer.gpus=[1]"]).workers["trainer"].gpus == [1]
    for assignment, nearest in (("epochs=3", "workers.trainer.settings.epochs"), ("workers.train.keep=1", "trainer")):
        with pytest.raises(UsageError, match=f"The nearest is '{nearest}'"):
            load_config(QUICKSTART, [assignment])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        (".5", 0.5),
        ("3", 3),
        ("True", True),
        ("a=b", "a=b"),
        ("'3'", "3"),
        ("2026-01-01", "2026-01-01"),
        ("", ""),
    ],
)
def test_values_on_the_command_line(text, value):
    assert repr(parse_assignment(f"key={text}")) == repr(("key", value))


def test_durations():
    assert [parse_duration(text) for text in ("10m", "1h30m", "0.5s", "20ms")] == [600, 5400, 0.5, 0.02]
    for text in ("", "10", "0s", "10 minutes", "-1s"):
        with pytest.raises(ValueError, match="not a duration"):
            parse_duration(text)


def test_only_length_and_placement_are_left_out_of_a_runs_arguments():
    free = ["--epochs", "3", "--max-steps=9", "--num_workers", "2", "--device", "cuda:1", "epochs=4"]
    kept = ["--warmup-steps", "5", "--lr=3", "steps", "--decay_epochs=2"]
    assert essential_arguments([*kept[:2], *free, *kept[2:]]) == kept
