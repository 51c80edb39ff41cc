"""What a checkpoint holds, and what happens when it or its disk is not well."""

import collections
import json
import math
import os
import random
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import busrun
from busrun.checkpoint import manifest
from tests.support import assert_identical

SHELF = Path("checkpoints")


def save(state, steps=1, each_step=lambda run: None, **attach):
    with busrun.attach(state=state, checkpoint_dir=SHELF, **attach) as run:
        for _ in run.batches(range(100), until_step=steps):
            each_step(run)
    return run


def restore(state):
    with busrun.attach(state=state, checkpoint_dir=SHELF) as run:
        return run.step


def saved_steps():
    return [entry.step for entry in manifest.entries_in(SHELF)]


def test_everything_is_restored_in_place():
    def build():
        inner = {"counts": collections.defaultdict(lambda: 7), "mean": torch.zeros(2)}
        return {
            "scaler": torch.amp.GradScaler("cpu"),
            "tensor": torch.zeros(2, requires_grad=True),
            "torch": torch.Generator(),
            "numpy": np.random.default_rng(),
            "legacy": np.random.RandomState(),
            "python": random.Random(),
            "plain": {"inner": inner, "stale": 1},
        }, inner

    def draws(state):
        drawn = torch.rand((), generator=state["torch"]).item()
        return [drawn, *(state[key].random() for key in ("numpy", "legacy", "python"))]

    values = {
        "numpy": np.float64(1.5),
        "deque": collections.deque([1, 2], maxlen=2),
        "mixed": [(1, "a"), {2, 3}, None, 2**80, b"", 1j, Path("a"), torch.float16, torch.Size([2])],
        (1, 2): collections.Counter("aab"),
    }
    state, inner = build()
    inner["counts"]["x"] += 1
    inner["mean"] += 3
    state["plain"].pop("stale")
    state["plain"].update(values, array=np.arange(6, dtype=np.int16).reshape(2, 3).T)
    state["tensor"].data += 2
    state["scaler"].scale(torch.ones(()))
    state["scaler"].update(64.0)
    save(state)

    fresh, fresh_inner = build()
    mean = fresh_inner["mean"]
    restore(fresh)
    assert draws(fresh) == draws(state)
    assert (fresh["scaler"].get_scale(), fresh["tensor"].tolist(), mean.tolist()) == (64.0, [2, 2], [3, 3])
    assert (fresh_inner["counts"]["x"], fresh_inner["counts"]["new"]) == (8, 7)
    assert fresh["plain"].pop("inner") is fresh_inner
    assert fresh["plain"].pop("array").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert repr(fresh["plain"]) == repr(values)


def test_frozen_layers_modes_and_gradients_that_wait_for_an_update_are_state():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 1))
        return model, {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    model, state = build()
    model[0].requires_grad_(False)
    model[1].eval()
    save(state, each_step=lambda run: model(torch.ones(2)).backward())
    fresh, fresh_state = build()
    restore(fresh_state)
    assert (fresh[0].weight.requires_grad, fresh[1].training, fresh[2].training) == (False, False, True)
    assert torch.equal(fresh[2].weight.grad, model[2].weight.grad)


def test_a_lazy_model_is_saved_once_it_has_its_shapes():
    model, fresh = nn.LazyLinear(2), nn.LazyLinear(2)
    save({"model": model}, steps=2, each_step=lambda run: model(torch.ones(3)))
    assert saved_steps() == [1, 2]
    restore({"model": fresh})
    assert_identical(fresh.state_dict(), model.state_dict())


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(str(tmp_path / "store")), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


def test_plain_wrapped_and_compiled_models_load_each_other(process_group):
    def compiled(model):
        return torch.compile(model, backend="eager")

    forms = [
        lambda model: model,
        nn.parallel.DistributedDataParallel,
        compiled,
        lambda model: compiled(nn.parallel.DistributedDataParallel(model)),
        lambda model: nn.Sequential(compiled(model[0]), model[1]),
    ]
    for writer in forms:
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        save({"model": writer(model)}, resume="never")
        for reader in forms:
            fresh = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
            restore({"model": reader(fresh)})
            assert_identical(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("value", [object(), lambda: 0, np.array([None]), collections.namedtuple("Pair", "a")(1)])
def test_state_that_could_not_be_loaded_fails_at_the_save(value):
    stats = {}
    with pytest.raises(busrun.BusrunError, match=r"cannot save state\['stats'\]\['odd'\]\[0\]"):
        save({"stats": stats}, steps=3, each_step=lambda run: stats.update(odd=[value]), checkpoint_every=2)
    assert saved_steps() == [0]


def test_pruning_spares_the_last_finite_weights_and_other_peoples_files():
    SHELF.mkdir()
    (SHELF / "my-step-notes").mkdir()
    model = nn.Linear(1, 1)
    save(
        {"model": model}, 9, lambda run: run.step == 3 and model.weight.data.fill_(math.nan), checkpoint_every=1, keep=2
    )
    assert saved_steps() == [3, 9, 9]
    assert (SHELF / "my-step-notes").exists()


def test_a_duration_gives_periodic_checkpoints():
    with busrun.attach(state={}, checkpoint_dir=SHELF, checkpoint_every="20ms", keep=100) as run:
        for _ in run.batches(range(10**9)):
            if len(saved_steps()) >= 4:
                break
    assert len(saved_steps()) >= 5


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 1
    path.write_bytes(content)


def test_every_byte_of_a_manifest_is_checked():
    save({})
    head = manifest.entries_in(SHELF)[-1].path
    for position in range((head / manifest.MANIFEST).stat().st_size):
        flip(head / manifest.MANIFEST, position)
        with pytest.raises(manifest.Damaged):
            manifest.read_manifest(head)
        flip(head / manifest.MANIFEST, position)
    assert manifest.read_manifest(head).step == 1


DAMAGE = {
    "a flipped bit": lambda path: flip(path / "state.pt", 7777),
    "the last byte": lambda path: flip(path / "state.pt", -1),
    "cut short": lambda path: os.truncate(path / "state.pt", 100),
    "no state": lambda path: (path / "state.pt").unlink(),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_none_at_all_is_refused(damage):
    state = {"model": nn.Linear(2, 2)}
    save(state, steps=5, checkpoint_every=2)
    damage(manifest.entries_in(SHELF)[-1].path)
    with pytest.warns(UserWarning, match="damaged.*Falling back to the one at step 4"):
        assert restore(state) == 4
    for entry in manifest.entries_in(SHELF):
        damage(entry.path)
    with pytest.raises(busrun.BusrunError, match=r"no checkpoint in .* is readable"):
        restore(state)
    assert saved_steps() == [2, 4]


def test_a_checkpoint_of_a_later_format_is_refused_and_not_passed_over():
    save({})
    head = manifest.entries_in(SHELF)[-1].path
    later = manifest.read_manifest(head).replace(format=4)
    (head / manifest.MANIFEST).write_bytes(later.encode())
    assert json.loads((head / manifest.MANIFEST).read_text())["format"] == 4
    with pytest.raises(busrun.BusrunError, match="format version 4"):
        restore({})


def test_two_processes_never_write_one_directory(live, processes):
    live.held_trainer(attach={"checkpoint_dir": SHELF})
    assert "another process is writing" in processes.script("trainer.py", attach={"checkpoint_dir": SHELF}).ends(1)


@pytest.fixture(params=["a full tmpfs", "a limit on file size"])
def disk(request, tmp_path):
    """A directory, and a function that makes writing to it fail for a process, or work again."""
    path = tmp_path / "disk"
    path.mkdir()
    if request.param == "a limit on file size":
        if not hasattr(resource, "prlimit"):
            pytest.skip("needs Linux")
        infinity = resource.RLIM_INFINITY
        yield (
            path,
            lambda pid, full: resource.prlimit(pid, resource.RLIMIT_FSIZE, (10_000 if full else infinity, infinity)),
        )
        return
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", path], capture_output=True, check=False
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")

    def fill(_pid, full):
        (path / "filler").unlink(missing_ok=True)
        if full:
            (path / "filler").write_bytes(bytes(shutil.disk_usage(path).free - 8192))

    yield path, fill
    subprocess.run(["umount", "--lazy", path], check=True)


def test_on_a_full_disk_the_worker_holds_until_resumed(live, disk):
    (path, set_full), bus = disk, live.client
    process = live.held_trainer(attach={"checkpoint_dir": path, "checkpoint_every": 50}, epochs=10**6)
    bus.step("trainer", 50)
    bus.checkpoint("trainer")
    whole = manifest.entries_in(path)
    set_full(process.pid, True)
    bus.resume("trainer")

    [held] = bus.wait("trainer", state="interrupted")
    assert "No space left" in held.reason or "too large" in held.reason
    for command in (bus.checkpoint, bus.terminate, bus.abort):
        with pytest.raises(busrun.BusrunError, match="cannot write a checkpoint"):
            command("trainer")
    assert bus.status()[0].state == "interrupted"
    assert (manifest.entries_in(path), held.checkpoint) == (whole, str(whole[-1].path))
    assert not list(path.rglob(".partial*"))

    set_full(process.pid, False)
    bus.resume("trainer")
    bus.wait("trainer", step=held.step + 1)
    [ended] = bus.terminate("trainer")
    assert ended.checkpoint.endswith(f"-step-{ended.step}")
    process.ends()


def test_any_failure_of_the_writer_is_reported(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="Training goes on"), pytest.raises(busrun.BusrunError, match="ZeroDivision"):
        save({})
