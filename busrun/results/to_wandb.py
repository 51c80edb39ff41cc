"""A worker as one of W&B's runs. The ledger is a file beside W&B's own, since an offline run cannot be asked."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import wandb
import xxhash

from busrun.files import write_atomically
from busrun.protocol.model import Invalid, Model
from busrun.protocol.records import Record
from busrun.results.tracking import Ledger, Subject

_STATE = "busrun/state"


class _Sent(Model):
    generation: int = 0
    """How many runs were abandoned before this one."""
    ledger: Ledger = Ledger()
    state: str = ""
    params: str = ""


class Wandb:
    def __init__(self, project: str) -> None:
        entity, _, self._project = project.rpartition("/")
        self._entity = entity or None
        own = wandb.setup().settings
        place = ascii(
            (
                own.base_url,
                self._entity or own.entity,
                self._project,
                own.mode in ("offline", "dryrun"),
                own.mode == "disabled",
            )
        )
        self._folder = Path(os.environ.get("WANDB_DIR", "."), "wandb", "busrun", xxhash.xxh32_hexdigest(place.encode()))
        self._sent: dict[str, _Sent] = {}
        self._runs: dict[str, wandb.Run] = {}

    def ledger(self, subject: Subject) -> Ledger:
        if subject.key not in self._sent:
            self._sent[subject.key] = _Sent()
            with contextlib.suppress(FileNotFoundError, Invalid):
                self._sent[subject.key] = _Sent.from_json((self._folder / subject.key).read_bytes())
        return self._sent[subject.key].ledger

    def abandon(self, subject: Subject) -> None:
        run = self._open(subject)
        run.name, run.summary[_STATE] = f"{subject.name} (abandoned)", "abandoned"
        self._sent[subject.key] = _Sent(generation=self._sent[subject.key].generation + 1)
        self._finish(subject.key)

    def send(self, subject: Subject, records: Iterator[Record], ledger: Ledger) -> None:
        before = self._sent[subject.key]
        now = _Sent(
            generation=before.generation, ledger=ledger, state=subject.snapshot.state, params=ascii(subject.params)
        )
        if now == before:
            return
        run = self._open(subject)
        if now.params != before.params:
            run.config.update(dict(subject.params), allow_val_change=True)
        for record in records:
            # A step stays open until the next comes, so its closing code can add to it.
            run.log(
                {_name_for(key): value for key, value in record.values.items()} | {"_timestamp": record.time},
                step=record.step,
            )
        run.summary[_STATE] = now.state
        self._sent[subject.key] = now

    def close(self) -> None:
        for key in list(self._runs):
            self._finish(key)

    def _open(self, subject: Subject) -> "wandb.Run":
        if subject.key not in self._runs:
            # This process and its machine are not those that train.
            settings = wandb.Settings(
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                quiet=True,
            )
            is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
            self._runs[subject.key] = wandb.init(
                self._entity,
                self._project,
                id=f"{subject.key}-{self._sent[subject.key].generation}",
                name=subject.name,
                group=subject.name.rpartition("/")[0],
                job_type=subject.snapshot.role,
                resume=None if is_offline else "allow",
                reinit="create_new",
                settings=settings,
            )
        return self._runs[subject.key]

    def _finish(self, key: str) -> None:
        self._runs.pop(key).finish(exit_code=int(self._sent[key].state in ("failed", "lost")))
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / key, self._sent[key].to_json().encode())


def _name_for(key: str) -> str:
    """Those that begin with an underscore are W&B's own."""
    return f"values.{key}" if key.startswith(("_", "values._")) or key in ("", _STATE) else key
