"""A script with several loops runs the code between them again at a restart."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest

import busrun
from busrun.checkpoint.manifest import pins_in
from busrun.notices import BusrunWarning
from tests.found.harness import assert_resumes, run_script
from tests.support import long

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning")


def stages(in_block, method):
    """The head of a script whose `stage` scores the model behind its loop."""
    return f"""
        import contextlib
        def stage(number):
            for x, y in run.batches(loader, until_step=3 * number + 3) if run else busrun.steps(loader):
                step(x, y)
            return model.eval()(X).sum().{method}()
        with busrun.attach() if {in_block} else contextlib.nullcontext() as run:"""


@pytest.mark.parametrize(
    "gathering",
    [
        "{client: local(copy.deepcopy(model)) for client in range(3)}",
        long("dict((client, local(copy.deepcopy(model))) for client in range(3))"),
        long("{}\n            for client in range(3): weights |= {client: local(copy.deepcopy(model))}"),
        long("{0: local(copy.deepcopy(model)), 1: local(copy.deepcopy(model)), 2: local(copy.deepcopy(model))}"),
        "dict(enumerate(map(local, [copy.deepcopy(model) for _ in range(3)])))",
    ],
)
def test_what_has_been_gathered_from_earlier_loops_comes_back(monkeypatch, gathering):
    monkeypatch.setattr("busrun.worker.blockless.MOST_KEPT_LOOPS", 1)
    source = """
        def local(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in busrun.epochs(1):
                for x, y in busrun.batches(loader):
                    (model(x) - y).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            return model.state_dict()
        for _ in range(2):
            weights = GATHERING
            model.load_state_dict({key: sum(each[key] for each in weights.values()) / 3 for key in weights[0]})
    """
    assert_resumes(source.replace("GATHERING", gathering), every=4, again=False)


@pytest.mark.parametrize("in_block", [False, True])
def test_what_a_statement_has_read_before_a_later_loop_comes_back(monkeypatch, in_block):
    monkeypatch.setattr("busrun.worker.blockless.MOST_KEPT_LOOPS", 1)
    source = f"""
        {stages(in_block, "detach")}
            result = 0
            for number in range(3):
                result += stage(number)
            result = result, stage(3).item(), max(result, stage(4))
    """
    assert_resumes(source, every=3, again=False)


def test_an_exception_in_a_call_frees_its_operands_before_the_loop_hears_of_it():
    source = """
        for i in busrun.steps(3):
            result = [bytearray(2**20), {"freed": torch.ones(1)}, int("no number" if i else 0)]
    """
    with pytest.raises(ValueError, match="no number"):
        run_script(source, checkpoint_dir="saved")


@pytest.mark.parametrize("in_block", [False, True])
def test_what_is_made_of_a_result_between_loops_comes_back(monkeypatch, in_block):
    monkeypatch.setattr("busrun.worker.blockless.MOST_KEPT_LOOPS", 1)
    source = f"""
        {stages(in_block, "item")}
            rows, text = [], ""
            for number in range(2):
                score = stage(number)
                rows.append({{"score": score, "text": str(score), "large": torch.rand(2**19) * score}})
            late = score
            text += f"{{score}} {{stage(2)}}"
        result = [(each["score"], each["text"], each["large"].sum()) for each in rows], text, late
    """
    assert_resumes(source, every=4, again=False)


def test_a_later_stages_texts_are_neither_stored_nor_put_back():
    source = """
        with busrun.attach() as run:
            for x, y in run.batches(loader, until_step=3):
                step(x, y)
            def later():
                url = "https://" + os.environ["SCRATCH"] + "-password@host"
                command = ["upload", url]
                for x, y in run.batches(loader, until_step=6):
                    assert run.step < 4 or "second" in url
                    step(x, y)
                return url, command
            token = os.environ["SCRATCH"] + "-password@hub"
            result = later(), token
    """
    with mock.patch.dict(os.environ, SCRATCH="first"), pytest.raises(AssertionError):
        run_script(source, checkpoint_dir="saved", checkpoint_every=1)
    assert not any(b"-password@" in each.read_bytes() for each in Path("saved").rglob("*") if each.is_file())
    with mock.patch.dict(os.environ, SCRATCH="second"):
        assert "first" not in str(run_script(source, checkpoint_dir="saved", checkpoint_every=1)[1])


def test_only_the_loop_before_a_decision_is_kept(monkeypatch):
    monkeypatch.setattr("busrun.worker.blockless.MOST_KEPT_LOOPS", 1)
    source = """
        for round in range(2):
            for client in range(3):
                for _ in busrun.steps(1):
                    loss = step()
            if loss < 0:
                break
    """
    run_script(source, checkpoint_dir="saved")
    assert sorted(pins_in(Path("saved"))) == ["end-of-loop-1", "end-of-loop-3"]


@pytest.mark.parametrize("fails_in_loop", [True, False])
def test_a_script_that_passes_over_finished_folds_gets_the_right_ones_state_or_none(fails_in_loop):
    source = """
        def fail(is_due):
            assert not is_due or os.path.exists("failed") or open("failed", "w").close()
        def train(fold):
            fail(fold == 2 and not IN_LOOP)
            model = nn.Linear(3, 1)
            optimizer = torch.optim.Adam(model.parameters())
            for epoch in busrun.epochs(2):
                for x, y in busrun.batches(loader):
                    fail((fold, epoch) == (2, 1))
                    optimizer.zero_grad()
                    model(x).sum().backward()
                    optimizer.step()
            return model.state_dict()
        for fold in range(4):
            if not os.path.exists(f"{fold}.pt"):
                torch.save(train(fold), f"{fold}.pt")
        result = [torch.load(f"{fold}.pt") for fold in range(4)]
    """
    source = source.replace("IN_LOOP", str(fails_in_loop))
    start = functools.partial(run_script, source, checkpoint_dir="saved", checkpoint_every=2)
    with pytest.raises(AssertionError):
        start()
    if fails_in_loop:
        resumed = start()
        for each in Path().glob("*.pt"):
            each.unlink()
        assert resumed == run_script(source)
    else:
        with pytest.raises(busrun.BusrunError, match="come to its loop 1 in another turn"):
            start()
        assert not Path("2.pt").exists()


def test_a_loop_around_many_others_ends_where_it_did(monkeypatch):
    monkeypatch.setattr("busrun.worker.blockless.MOST_KEPT_LOOPS", 1)
    source = """
        result = []
        for round in range(5):
            for _ in busrun.epochs(1):
                for x, y in busrun.batches(loader):
                    step(x, y)
            result.append(model.eval()(X).sum().item())
            if result[-1] in result[:-1]:
                break
    """
    assert_resumes(source, every=3, again=False)


def test_results_that_a_block_gathers_out_of_reach_are_named():
    source = """
        def stage(number):
            for _ in run.epochs(number + 1):
                for x, y in run.batches(loader):
                    step(x, y)
            return model(X).sum().item()
        with busrun.attach() as run:
            result = sum(map(stage, range(2)))
    """
    with pytest.warns(BusrunWarning, match="cannot save what stage has returned"):
        run_script(source, checkpoint_dir="saved")


def test_a_block_that_ends_before_the_checkpoints_loop_is_an_error_and_no_other_result():
    source = """
        with busrun.attach() as run:
            for stage in (1, 2):
                for x, y in run.batches(loader, until_step=3 * stage):
                    step(x, y)
                    assert run.step < 4 or os.path.exists("failed") or open("failed", "w").close()
                if os.path.exists("failed"):
                    break
    """
    with pytest.raises(AssertionError):
        run_script(source, checkpoint_dir="saved", checkpoint_every=1)
    for _ in range(2):
        with pytest.raises(busrun.BusrunError, match="ended after 1 of its loops, on the way back to step 4 in loop 2"):
            run_script(source, checkpoint_dir="saved", checkpoint_every=1)
