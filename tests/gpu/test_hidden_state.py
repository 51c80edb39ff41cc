"""What only a real GPU has: cuDNN's dropout, captured graphs, pinned memory and errors that stick."""

import gc

import psutil
import pytest
import torch
from torch import nn

import busrun
from busrun.state.kept_buffers import KeptBuffers
from tests.support import assert_identical

pytestmark = pytest.mark.gpu


def recurrent(steps, stop_at=None, **attach):
    """With no keywords, it is the bare loop."""
    torch.manual_seed(0)
    model = nn.LSTM(8, 8, num_layers=2, dropout=0.5).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        model(torch.randn(5, 3, 8, device="cuda"))[0].square().mean().backward()
        optimizer.step()

    if not attach:
        for _ in range(steps):
            step()
        return model.cpu().state_dict()
    with busrun.attach(state={"model": model, "optimizer": optimizer}, order="loader", **attach) as run:
        for _ in run.batches(range(steps)):
            step()
            if run.step + 1 == stop_at:
                run.terminate("enough")
    return model.cpu().state_dict()


def test_an_lstm_with_dropout_is_changed_neither_by_checkpoints_nor_by_a_restart(tmp_path):
    expected = recurrent(10)
    assert_identical(recurrent(10, checkpoint_dir=tmp_path / "often", checkpoint_every=1), expected)
    recurrent(10, stop_at=4, checkpoint_dir=tmp_path / "stopped", resume="always")
    assert_identical(recurrent(10, checkpoint_dir=tmp_path / "stopped", resume="always"), expected)


def graphed(stop_at=None, **attach):
    torch.manual_seed(0)
    model, inputs = nn.Linear(8, 1).cuda(), torch.randn(4, 8, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1, device="cuda"), capturable=True)

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        step()
    with busrun.attach(state={"model": model, "optimizer": optimizer}, resume="always", **attach) as run:
        for _ in run.batches(range(10)):
            graph.replay()
            optimizer.param_groups[0]["lr"].mul_(0.9)
            if run.step + 1 == stop_at:
                run.terminate("enough")
    return model.cpu().state_dict()


def test_a_graph_that_was_captured_before_the_restore_goes_on_with_the_restored_state(tmp_path):
    graphed(stop_at=4, checkpoint_dir=tmp_path)
    assert_identical(graphed(checkpoint_dir=tmp_path), graphed())


def test_staging_is_pinned_takes_the_states_size_and_gives_it_back():
    # Just over a power of two, which torch's own pinned memory would round up to the next.
    tensors = [torch.rand(2**24 + 1024, device="cuda") for _ in range(8)]
    size, process, staging = sum(each.nbytes for each in tensors), psutil.Process(), KeptBuffers()
    before = process.memory_info().rss
    copies = [staging.copy(each, str(index)) for index, each in enumerate(tensors)]
    assert process.memory_info().rss - before < 1.1 * size
    assert all(copy.is_pinned() and torch.equal(copy.cuda(), each) for copy, each in zip(copies, tensors, strict=True))
    del staging, copies
    gc.collect()
    assert process.memory_info().rss - before < 0.1 * size


def _index_out_of_range(**attach):
    model = nn.Embedding(4, 4).cuda()
    with busrun.attach(state={"model": model}, **attach) as run:
        for index in run.batches(range(8)):
            loss = model(torch.tensor([index], device="cuda")).sum()
            run.log(loss=loss)
            loss.item()


def test_a_device_side_assert_ends_as_failed_with_its_traceback(live, ranks):
    assert ranks.alone(_index_out_of_range, bus=live.path).exit_codes() != [0]
    [ended] = live.client.status()
    assert (ended.state, "device-side assert" in ended.traceback) == ("failed", True)
