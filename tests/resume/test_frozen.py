"""Tensors that do not change are written once, and never saved stale."""

import contextlib
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import busrun
from busrun.checkpoint import shared_file
from busrun.checkpoint.files import read_checkpoint
from busrun.checkpoint.manifest import digest, entries_in, read_manifest
from tests.resume.test_checkpoints import SHELF, flip, restore
from tests.support import PATIENCE, assert_identical, cli


def new_state(seed=0, frozen=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 8))
    model[:2].requires_grad_(not frozen)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def train(state, epochs, each_step=lambda run: None, **attach):
    """One step in each epoch. Returns the model's weights by step."""
    model, optimizer, history = state["model"], state["optimizer"], {}
    with busrun.attach(
        state=state, checkpoint_dir=SHELF, checkpoint_every=1, **{"keep": 100, "ignore": ["history", "spoilt"]} | attach
    ) as run:
        for _ in run.epochs(epochs):
            for _ in run.batches(range(1)):
                wait_for_writer()
                model(torch.ones(600)).square().sum().backward()
                optimizer.step()
                model.zero_grad()
                each_step(run)
                history[run.step + 1] = {key: each.clone() for key, each in model.state_dict().items()}
    return history


def wait_for_writer():
    for thread in threading.enumerate():
        if thread.name == "busrun-checkpoint":
            thread.join()


@contextlib.contextmanager
def aborted(live, steps, to):
    """The arguments of `attach` for a run in this process that makes so many steps, goes back, and goes on."""

    def control():
        live.client.wait("trainer", state="interrupted", timeout=PATIENCE)
        try:
            live.client.step("trainer", steps)
            live.client.abort("trainer", to=to)
        finally:
            live.client.resume("trainer")

    with ThreadPoolExecutor() as pool:
        controlling = pool.submit(control)
        yield {"bus": live.path, "start_interrupted": True}
        controlling.result()


def head():
    return entries_in(SHELF)[-1].path


def weights_in(path):
    return read_checkpoint(path).content["state"]["model"]["saved"]["weights"]


def large_files():
    return {each.stat().st_ino for each in SHELF.rglob("*.pt") if each.stat().st_size > 10**6}


def assert_all_are_right(history):
    for entry in entries_in(SHELF):
        if entry.step in history:
            assert_identical(weights_in(entry.path), history[entry.step])


def test_frozen_weights_are_written_once_also_across_a_restart():
    history = train(new_state(), 3)
    history |= train(new_state(seed=1), 5)
    assert len(large_files()) == 1
    assert_all_are_right(history)
    assert torch.equal(history[5]["0.weight"], history[1]["0.weight"])
    assert read_manifest(head()).format == 3


def test_a_checkpoint_is_whole_without_the_others():
    history = train(new_state(), 4, keep=1)
    shutil.copytree(head(), "copy")
    shutil.rmtree(SHELF)
    assert cli("export", "copy", "model.safetensors").returncode == 0
    assert_identical(dict(sorted(load_file("model.safetensors").items())), dict(sorted(history[4].items())))
    weights = torch.load("copy/state.pt")["state"]["model"]["saved"]["weights"]
    for name, each in weights.items():
        if isinstance(each, dict):
            weights[name] = torch.load(Path("copy", each["file"]), mmap=True)[each["key"]]
    assert_identical(weights, history[4])


CHANGES = {
    "through data": lambda weight: weight.data.mul_(0.5),
    "one value through numpy": lambda weight: weight.detach().numpy().__setitem__((599, 599), weight[0, 0].item()),
    "transposed": lambda weight: setattr(weight, "data", weight.data.t()),
    "replaced": lambda weight: setattr(weight, "data", weight.data + 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_frozen_weight_that_changes_is_never_saved_stale(change):
    state = new_state()
    assert_all_are_right(train(state, 7, lambda run: run.step in (2, 3) and change(state["model"][0].weight)))


def test_a_frozen_weight_that_turns_nan_is_noticed():
    state = new_state()
    train(state, 3, lambda run: run.step == 2 and state["model"][0].weight.data.fill_(torch.nan))
    assert [read_manifest(each.path).finite for each in entries_in(SHELF)][:4] == [True, True, True, False]


@pytest.mark.parametrize("trains", [True, False])
def test_an_ordinary_model_stays_whole_in_state_pt(trains):
    state = new_state(frozen=False)
    state["model"].register_buffer("mask", torch.ones(600, 600))
    state["optimizer"].param_groups[0]["lr"] = 1e-3 * trains
    history = train(state, 3)
    assert_identical(torch.load(head() / "state.pt")["state"]["model"]["saved"]["weights"], history[3])
    if trains:
        assert {read_manifest(each.path).format for each in entries_in(SHELF)} == {2}


def test_what_no_optimizer_has_and_any_other_tensor_is_found_to_stay():
    def build(value):
        state = new_state(frozen=False)
        tables = [torch.full((600, 600), value), torch.full((600, 600), value)]
        return state | {"optimizer": torch.optim.Adam(state["model"][2].parameters()), "own": {"tables": tables}}

    assert_all_are_right(train(build(1.0), 4))
    assert len(large_files()) == 2
    one, other = read_checkpoint(head()).content["state"]["own"]["saved"]["tables"]
    assert one.data_ptr() != other.data_ptr()
    restore(fresh := build(0.0))
    assert all(each.eq(1).all() for each in fresh["own"]["tables"])


def test_tied_frozen_weights_stay_tied():
    state = new_state()
    state["model"][1].weight = state["model"][0].weight
    train(state, 2)
    assert len({each.data_ptr() for key, each in weights_in(head()).items() if key in ("0.weight", "1.weight")}) == 1


def test_a_file_that_is_out_of_date_is_dropped():
    state = new_state()
    assert_all_are_right(train(state, 4, lambda run: run.step == 1 and state["model"].requires_grad_(True)))
    assert (read_manifest(head()).format, read_manifest(head()).parts) == (2, {})


def flip_silently(file):
    before = file.stat()
    flip(file, 1_000_000)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [flip_silently, Path.unlink, lambda file: os.truncate(file, 100)])
def test_damage_to_a_shared_file_is_not_passed_on(damage):
    history = train(new_state(), 4, lambda run: run.step == 2 and damage(head() / "frozen-0.pt"))
    assert_all_are_right({step: history[step] for step in (3, 4)})


def test_a_damaged_frozen_file_is_never_loaded():
    train(new_state(), 2)
    flip_silently(head() / "frozen-0.pt")
    with pytest.raises(busrun.BusrunError, match=r"frozen-0\.pt does not match its checksum"):
        restore(new_state())


def test_without_hard_links_each_checkpoint_gets_a_copy(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert_all_are_right(train(new_state(), 2))
    assert len(large_files()) == len(entries_in(SHELF))


def test_an_abort_restores_frozen_weights_and_goes_on_sharing_them(live):
    state, spoilt = new_state(), []

    def spoil_once(run):
        if run.step == 2 and not spoilt:
            spoilt.append(state["model"][0].weight.data.zero_())

    with aborted(live, 3, to=1) as attach:
        history = train(state, 4, spoil_once, **attach)
    assert spoilt
    assert torch.equal(history[4]["0.weight"], history[1]["0.weight"])
    assert_all_are_right(history)
    assert len({(each.path / "frozen-0.pt").stat().st_ino for each in entries_in(SHELF)}) == 1


@pytest.fixture
def reads(monkeypatch):
    """The threads on which a frozen file was read to check it."""
    threads = []

    def noting_digest(path):
        threads.append(threading.current_thread().name)
        return digest(path)

    monkeypatch.setattr(shared_file, "digest", noting_digest)
    return threads


def test_a_shared_file_that_nobody_has_touched_is_read_only_once_after_a_restart(reads):
    train(new_state(), 5, keep=2)
    assert reads == []
    train(new_state(), 10, keep=2, resume="always")
    assert len(reads) == 1


def test_a_scrub_finds_damage_that_no_time_stamp_shows(reads, monkeypatch):
    stamp_of = shared_file._stamp_of
    monkeypatch.setattr(shared_file, "_stamp_of", lambda path: stamp_of(path)._replace(changed=0))
    monkeypatch.setattr(shared_file, "_SCRUB_SECONDS", 0)

    def rot(run):
        for thread in threading.enumerate():
            if thread.name == "busrun-scrub":
                thread.join()
        if run.step == 2:
            flip_silently(head() / "frozen-0.pt")

    history = train(new_state(), 5, rot)
    assert set(reads) == {"busrun-scrub"}
    assert_all_are_right({step: history[step] for step in (4, 5)})
