"""States of very many tensors, and of large ones."""

import gc
import weakref
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from busrun.checkpoint.manifest import entries_in, read_manifest
from busrun.checkpoint.tensor_files import MANY_TENSORS, load_file, write_file
from busrun.files import Unreadable
from busrun.state.kept_buffers import KeptBuffers
from busrun.state.optimizers import OptimizerAdapter
from busrun.state.staging import Staging
from tests.resume.test_checkpoints import SHELF, restore, save
from tests.resume.test_frozen import aborted
from tests.support import assert_identical


def many():
    return [torch.rand(3) for _ in range(MANY_TENSORS)]


def test_many_tiny_tensors_share_a_record_and_load_with_plain_torch():
    model, fresh = nn.ParameterList(many()), nn.ParameterList(many())
    save({"model": model})
    head = entries_in(SHELF)[-1].path
    assert read_manifest(head).format == 2
    assert len(zipfile.ZipFile(head / "state.pt").namelist()) < 30
    assert_identical(torch.load(head / "state.pt")["state"]["model"]["saved"]["weights"], dict(model.state_dict()))
    restore({"model": fresh})
    assert_identical(fresh.state_dict(), model.state_dict())


def test_any_tensor_comes_back_as_it_was_among_many():
    dtypes = (torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64)
    odd = [
        *((torch.rand(2, 3) * 9).to(dtype) for dtype in dtypes for _ in range(2)),
        *(torch.rand(()), torch.rand(0, 2), torch.rand(2, 3).t(), torch.rand(1, 4).t(), torch.rand(100, 100)),
    ]
    write_file(Path("file"), {"many": many(), "odd": odd, "again": (odd[0],), "sparse": torch.eye(2).to_sparse()})
    loaded = load_file(Path("file"))
    for one, other in zip(loaded["odd"], odd, strict=True):
        assert (one.dtype, one.shape, one.stride()) == (other.dtype, other.shape, other.stride())
        assert one.tolist() == other.tolist()
    assert loaded["again"][0] is loaded["odd"][0]
    assert torch.equal(loaded["sparse"].to_dense(), torch.eye(2))


@pytest.mark.parametrize("value", [Path("a"), {Path("a"): 1}, [1, 2**4000]], ids=["value", "key", "number"])
def test_what_would_not_load_is_found_among_many_tensors(value):
    with pytest.raises(Unreadable):
        write_file(Path("file"), {"many": many(), "odd": value})


def test_one_infinite_value_among_many_parameters_is_noticed():
    model = nn.ParameterList(many())
    save({"model": model}, each_step=lambda run: model[77].data[1].fill_(torch.inf))
    assert [read_manifest(each.path).finite for each in entries_in(SHELF)] == [True, False]


def stepped_adam():
    weight = nn.Parameter(torch.rand(5))
    optimizer = torch.optim.Adam([weight])
    weight.grad = torch.rand(5)
    optimizer.step()
    return optimizer, optimizer.state[weight], weight, OptimizerAdapter("optimizer", optimizer, dict)


def test_an_optimizers_state_is_restored_into_its_own_tensors_and_can_be_twice():
    optimizer, state, weight, adapter = stepped_adam()
    saved, moment, expected = adapter.capture(Staging()), state["exp_avg"], state["exp_avg"].clone()
    for _ in range(2):
        optimizer.step()
        adapter.restore(saved)
        assert optimizer.state[weight]["exp_avg"] is moment
        assert torch.equal(moment, expected) and optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("alias", ["weight", "moment"])
def test_optimizer_state_that_shares_its_memory_is_not_written_over(alias):
    optimizer, state, weight, adapter = stepped_adam()
    saved, before = adapter.capture(Staging()), weight.detach().clone()
    expected = {key: each.clone() for key, each in state.items()}
    state["exp_avg"] = weight.data if alias == "weight" else state["exp_avg_sq"]
    adapter.restore(saved)
    assert_identical(optimizer.state[weight], expected)
    assert torch.equal(weight, before)


def test_an_abort_lets_its_buffers_go_before_it_restores(live, monkeypatch):
    buffers, alive, allocate = [], [], KeptBuffers._allocate

    def note(self, like):
        buffers.append(weakref.ref(buffer := allocate(self, like)))
        return buffer

    class Watcher:
        def state_dict(self):
            return {"large": torch.zeros(100_000)}

        def load_state_dict(self, _state):
            alive.append(sum(each() is not None for each in buffers))

    monkeypatch.setattr(KeptBuffers, "_allocate", note)
    gc.disable()
    try:
        with aborted(live, 2, to=0) as attach:
            save({"watcher": Watcher()}, 3, ignore=["alive", "buffers"], **attach)
    finally:
        gc.enable()
    assert buffers and alive[0] == 0


def test_a_tensor_that_was_hashed_can_still_be_resized():
    buffers, tensor = KeptBuffers(), torch.rand(100_000)
    for _ in range(2):
        assert not buffers.has(tensor)
        copy = buffers.copy(tensor, "tensor")
        assert buffers.has(tensor.detach())
        buffers.finish()
        large = buffers.large[id(copy)]
        large.is_watched = bool(large.digest())
    assert tensor.resize_(200_000).numel() == 200_000
