"""A worker as one of MLflow's runs. The ledger is in its tags."""

import functools
import itertools
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath

import xxhash
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from busrun.protocol.lifecycle import LIVE
from busrun.protocol.records import Record
from busrun.results.tracking import Ledger, Subject

_KEY, _LEDGER, _STATE = "busrun.key", "busrun.ledger", "busrun.state"
_UNFINISHED = "busrun.sending"
"""While it is there, the run may have more than its ledger says."""
_STATUSES = {
    "completed": "FINISHED",
    "terminated": "KILLED",
    "preempted": "KILLED",
    "failed": "FAILED",
    "lost": "FAILED",
}
# MLflow's own limits.
_MOST_METRICS, _MOST_PARAMS, _MOST_NAME, _MOST_TEXT = 1000, 50, 240, 4000


class Mlflow:
    def __init__(self, uri: str) -> None:
        self._client = client = MlflowClient(uri)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "busrun"
        if not (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found = client.get_experiment_by_name(name)
            chosen = found.experiment_id if found else client.create_experiment(name)
        self._experiment: str = chosen
        self._is_a_folder = urllib.parse.urlsplit(uri).scheme in ("", "file")

    def ledger(self, subject: Subject) -> Ledger:
        run = self._find(subject)
        return Ledger.from_json("".join(_pieces_in(run.data.tags) if run else ()) or "{}")

    def abandon(self, subject: Subject) -> None:
        if run := self._find(subject):
            self._client.update_run(run.info.run_id, "KILLED", f"{subject.name} (abandoned)")
            self._client.log_batch(run.info.run_id, tags=[RunTag(_KEY, "none"), RunTag(_STATE, "abandoned")])

    def send(self, subject: Subject, records: Iterator[Record], ledger: Ledger) -> None:
        client, snapshot, start = self._client, subject.snapshot, subject.start
        began = int(1000 * start.time) if start else None
        run = self._find(subject) or client.create_run(self._experiment, began, {_KEY: subject.key}, subject.name)
        run_id, tags = run.info.run_id, run.data.tags
        name_of = _namer(run.data.metrics, self._is_a_folder)
        metrics: Iterator[Metric] = (
            Metric(name_of(key), value, int(1000 * each.time), each.step)
            for each in records
            for key, value in each.values.items()
        )
        metrics = self._without_repeats(run, metrics) if _UNFINISHED in tags else metrics
        for number, batch in enumerate(iter(lambda: list(itertools.islice(metrics, _MOST_METRICS)), [])):
            if not number:
                client.set_tag(run_id, _UNFINISHED, tags.setdefault(_UNFINISHED, "yes"))
            client.log_batch(run_id, metrics=batch)
        param_name = _namer(run.data.params, self._is_a_folder)
        params = {param_name(name): str(value)[:_MOST_TEXT] for name, value in subject.params.items()}
        new_params = [Param(*each) for each in params.items() if each[0] not in run.data.params]
        # A param cannot be changed, and a `set` may have done that.
        wanted = {
            f"now.{key}": text
            for key, text in params.items()
            if run.data.params.get(key, text) != text or f"now.{key}" in tags
        }
        pieces = [*re.findall(rf".{{1,{_MOST_TEXT}}}", ledger.to_json()), ""]
        wanted = {f"{_LEDGER}.{number}": each for number, each in enumerate(pieces)} | wanted | {_STATE: snapshot.state}
        wanted |= {"mlflow.source.git.commit": start.commit.hash} if start and start.commit else {}
        new_tags = [RunTag(*each) for each in wanted.items() if tags.get(each[0]) != each[1]]
        for first in range(0, max(len(new_params), len(new_tags)), _MOST_PARAMS):
            part = slice(first, first + _MOST_PARAMS)
            client.log_batch(run_id, params=new_params[part], tags=new_tags[part])
        if _UNFINISHED in tags:
            client.delete_tag(run_id, _UNFINISHED)
        if run.info.status != (status := _STATUSES.get(snapshot.state, "RUNNING")):
            if snapshot.state in LIVE:
                client.update_run(run_id, status)
            else:
                client.set_terminated(run_id, status, subject.last_time and int(1000 * subject.last_time))

    def close(self) -> None:
        """All has been sent by then."""

    def _without_repeats(self, run: Run, metrics: Iterator[Metric]) -> Iterator[Metric]:
        """After an export that was cut short."""
        histories = (self._client.get_metric_history(run.info.run_id, key) for key in run.data.metrics)
        sent = {(each.key, each.step) for history in histories for each in history}
        return (each for each in metrics if (each.key, each.step) not in sent)

    def _find(self, subject: Subject) -> Run | None:
        found: list[Run] = self._client.search_runs(
            [self._experiment], f"tags.`{_KEY}` = '{subject.key}'", max_results=1
        )
        return found[0] if found else None


def _pieces_in(tags: Mapping[str, str]) -> Iterator[str]:
    """With a thousand metrics, a ledger is too long for one tag."""
    return itertools.takewhile(bool, (tags.get(f"{_LEDGER}.{number}", "") for number in itertools.count()))


def _namer(taken: Iterable[str], is_a_folder: bool) -> Callable[[str], str]:
    """In a folder, `loss` is a file and `loss/aux` needs a directory of that name. The later one gives way."""
    files = set(taken)
    folders = {str(each) for name in files for each in PurePosixPath(name).parents}

    @functools.cache
    def name_of(key: str) -> str:
        name = name_for(key)
        if is_a_folder and (name in folders or not files.isdisjoint(map(str, PurePosixPath(name).parents))):
            name = f"{name.replace('/', '_')[: _MOST_NAME - 10]}-{_tag_of(key)}"
        files.add(name)
        folders.update(map(str, PurePosixPath(name).parents))
        return name

    return name_of


def _tag_of(key: str) -> str:
    return xxhash.xxh32_hexdigest(key.encode())[:6]


def name_for(key: str) -> str:
    """One that MLflow takes, also as a file's path. Two keys never get the same."""
    parts = re.sub(r"[^\w./ -]", "_", key).split("/")
    name = "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "_")
    name = name.encode()[: _MOST_NAME - 10].decode(errors="ignore")
    return name if name == key else f"{name}-{_tag_of(key)}"
