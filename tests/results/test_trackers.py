"""Against MLflow's own local stores, and W&B's offline mode."""

import json
import math
import os
from pathlib import Path

import pytest

from busrun.protocol.events import RecordsEvent
from busrun.protocol.records import pack_rows
from busrun.results.tracking import Ledger, ledger_of
from tests.pure.records import table
from tests.results.conftest import SECRET
from tests.support import cli, eventually, long


def in_mlflow(uri):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return {
        each.info.run_name: (
            each.info.status,
            each.data.params,
            {
                key: sorted((x.step, x.value) for x in client.get_metric_history(each.info.run_id, key))
                for key in each.data.metrics
            },
        )
        for each in runs
    }


@pytest.mark.parametrize("uri", ["mlruns", long("sqlite:///{}/mlflow.db")])
def test_mlflow_gets_a_finished_run_once(studied, uri):
    uri = uri.format(Path.cwd()) if "{" in uri else str(Path(uri).absolute())
    assert "sent 5 new steps" in cli("history", "--bus", "runs/study", "--to", 5, "--mlflow", uri).stderr
    assert "sent 7 new steps" in cli("history", "--bus", "runs/study", "--mlflow", uri).stderr
    assert "no new steps" in cli("history", "--bus", "runs/study", "--to", 3, "--mlflow", uri).stderr
    [(name, (status, params, metrics))] = in_mlflow(uri).items()
    assert (name, status, params["args.lr"]) == ("study/trainer", "FINISHED", "0.1") and SECRET not in str(params)
    assert metrics["val_acc"] == [(4, 0.5), (8, 0.9), (12, 0.7)]
    assert [step for step, _ in metrics["loss"]] == list(range(1, 13))


def test_mlflow_follows_a_live_run_through_a_rollback(live):
    def has(name, steps):
        return lambda: len(in_mlflow(uri).get(name, (0, 0, {}))[2].get("loss", ())) == steps

    trainer, bus, uri = live.held_trainer(), live.client, str(Path("mlruns").absolute())
    assert in_mlflow(uri) == {}
    monitor = live.processes.busrun("monitor", "--bus", live.path, "--json", "--mlflow", uri)
    bus.step("trainer", 6)
    eventually(has("bus/trainer", 6))
    assert in_mlflow(uri)["bus/trainer"][0] == "RUNNING"
    bus.rollback("trainer", 2)
    bus.set("trainer", {"weight": 2.0})
    bus.resume("trainer")
    trainer.ends()
    live.kill_coordinator()
    monitor.send_signal(2)
    monitor.ends()
    runs = in_mlflow(uri)
    assert {name: each[0] for name, each in runs.items()} == {
        "bus/trainer": "FINISHED",
        "bus/trainer (abandoned)": "KILLED",
    }
    assert runs["bus/trainer"][2]["loss"] == [(each.step, each.values["loss"]) for each in bus.metrics()]


def in_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        # LevelDB's log, after a header. These files are shorter than one of its blocks.
        content, at = file.read_bytes(), 7
        while at < len(content):
            end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
            records.append(Record.FromString(content[at + 7 : end]))
            at = end
    return records


def test_wandb_gets_a_finished_run_once(studied):
    for said in ("sent 12 new steps", "no new steps"):
        assert said in cli("history", "--bus", "runs/study", "--wandb", "tests", env=os.environ).stderr
    records = in_wandb()
    rows = [
        {each.key or each.nested_key[0]: json.loads(each.value_json) for each in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [each["_step"] for each in rows] == list(range(1, 13))
    assert [each["val_acc"] for each in rows if "val_acc" in each] == [0.5, 0.9, 0.7]
    assert [(x.run.project, x.run.display_name) for x in records if x.HasField("run")] == [("tests", "study/trainer")]
    assert all(text in str(records) for text in ("args.lr", "completed")) and SECRET not in str(records)


def test_a_ledger_holds_for_more_steps_and_other_times_but_not_for_other_values():
    def rows(*given):
        packed = pack_rows([(step, 0.0, values) for step, values in given])
        return table([RecordsEvent(time=0, worker="a", rank=0, basis=None, rows=packed)])

    sent = ledger_of(rows((1, {"loss": math.nan, "seconds": 1.0}), (2, {"loss": 2.0})), 2)
    for later, holds in (
        (rows((1, {"loss": math.nan, "seconds": 9.0}), (2, {"loss": 2.0, "val": 0.0}), (3, {"loss": 3.0})), True),
        (rows((1, {"loss": math.nan}), (2, {"loss": 2.5})), False),
        (rows((1, {"loss": math.nan, "val": 0.0}), (2, {"loss": 2.0})), False),
        (rows((1, {"loss": math.nan})), False),
    ):
        assert (ledger_of(later, sent.last_step, sent.last_keys) == sent) == holds
    assert ledger_of(rows(), -1) == Ledger()


def test_any_key_has_a_name_of_its_own_in_mlflow():
    from mlflow.utils.validation import _validate_metric_name

    from busrun.results.to_mlflow import _namer, name_for

    keys = ["a/b", "a@b", "a#b", "a_b", "../x", "/a", "a//b", "a/", "", ".", "é" * 200, "acc (%)"]
    assert len(set(map(name_for, keys))) == len(keys) and name_for("a/b") == "a/b"
    for key in keys:
        _validate_metric_name(name_for(key))
    for first, second in (("loss", "loss/aux"), ("loss/aux", "loss")):
        name_of = _namer([], is_a_folder=True)
        names = [name_of(first), name_of(second)]
        assert names[0] == first and "-" in names[1] and _namer(names, is_a_folder=True)(second) == names[1]
