"""`Run` as a script sees it."""

import enum
import gc
import math
import signal
import sys
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch

import busrun


def values(live):
    return {record.step: record.values for record in live.client.metrics()}


def test_alone_it_writes_nothing_and_leaves_nothing(tmp_path):
    threads, handler = threading.active_count(), signal.getsignal(signal.SIGTERM)
    with busrun.attach(state={"nothing": None}, start_interrupted=True) as run:
        seen = [
            (epoch, run.epoch, run.step, run.batch, batch) for epoch in run.epochs(2) for batch in run.batches("ab")
        ]
    assert seen == [(0, 0, 0, 0, "a"), (0, 0, 1, 1, "b"), (1, 1, 2, 0, "a"), (1, 1, 3, 1, "b")]
    assert (run.outcome, run.step) == ("completed", 4)
    assert (list(tmp_path.iterdir()), signal.getsignal(signal.SIGTERM)) == ([], handler)
    assert threading.active_count() <= threads


@pytest.mark.parametrize("loader", [range(7), list(range(7)), (each for each in range(7))])
def test_accumulation_windows(loader):
    with busrun.attach(state={}) as run:
        seen = [(run.step, run.batch, run.ends_step) for _ in run.batches(loader, accumulate=3)]
    assert seen == [(batch // 3, batch, batch in (2, 5, 6)) for batch in range(7)]
    assert run.step == 3


def test_until_step_goes_through_epochs_and_can_be_extended():
    with busrun.attach(state={}) as run:
        batches = run.batches(range(3), until_step=4)
        assert len(batches) == 3
        assert [(run.epoch, batch) for batch in batches] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    with busrun.attach(state={}) as run:
        loader = [0, 1, 2]
        assert [list(run.batches(loader, until_step=step)) for step in (2, 2, 7)] == [[0, 1], [], [2, 0, 1, 2, 0]]


@pytest.mark.parametrize(("updates", "steps"), [(True, 3), (False, 2), (None, 3)])
def test_a_pass_that_ends_in_break_counts_unless_no_optimizer_stepped(updates, steps):
    optimizer = None if updates is None else torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with busrun.attach(state={"optimizer": optimizer}) as run:
        for epoch in run.epochs(2):
            for batch in run.batches(range(10)):
                if optimizer and (updates or batch < 2):
                    optimizer.step()
                if batch == 2:
                    break
            assert (run.step, run.batch) == ((epoch + 1) * steps, steps)


def test_terminate_leaves_the_block_from_the_next_safe_point():
    trace = []
    with busrun.attach(state={}) as run:
        for _ in run.epochs(3):
            try:
                for batch in run.batches(range(5), accumulate=2):
                    if batch == 2:
                        run.terminate("enough")
                    trace.append(batch)
            except Exception:
                trace.append("caught")
            trace.append("closing code")
    assert (trace, run.outcome, run.step) == ([0, 1, 2, 3], "terminated", 2)


def test_terminate_in_closing_code_begins_no_other_epoch():
    with busrun.attach(state={}) as run:
        begun = []
        for epoch in run.epochs(3):
            begun.append(epoch)
            run.terminate("enough")
    assert (begun, run.outcome) == ([0], "terminated")


def test_log_takes_every_kind_of_number_and_files_it_under_its_step(live):
    counter = torch.zeros(1)
    with busrun.attach(state={}, bus=live.path) as run:
        run.log(before=1)
        for _ in run.epochs(1):
            for batch in run.batches(range(4), accumulate=2):
                counter += 1
                run.log({"train/batch": batch}, counter=counter)
            run.log(half=torch.tensor(0.5, dtype=torch.bfloat16), single=np.float32(0.25), array=np.array([3]))
            run.log(flag=True, exact=0.1 + 0.2, inf=-math.inf, nan=math.nan, mapping=2, counter=0.5)
    records = values(live)
    assert math.isnan(records[2].pop("nan"))
    assert records == {
        0: {"before": 1},
        1: {"train/batch": 0.5, "counter": 1.5},
        2: {"train/batch": 2.5, "counter": 2.5, "half": 0.5, "single": 0.25, "array": 3}
        | {"flag": 1, "exact": 0.1 + 0.2, "inf": -math.inf, "mapping": 2},
    }


def test_a_value_that_cannot_be_used_warns_once_and_costs_no_other(live):
    unusable = {"text": "1.5", "many": torch.ones(2), "none": None, "huge": 10**400, "complex": 1j, 7: 1, "\ud800": 1}
    with pytest.warns(UserWarning, match="cannot log") as caught, busrun.attach(state={}, bus=live.path) as run:
        for _ in run.batches(range(3)):
            run.log(unusable, good=1)
            run.log(0.5)
    assert len(caught) == len(unusable) + 1
    assert values(live) == {step: {"good": 1} for step in (1, 2, 3)}


def test_keys_that_are_members_of_an_enum_are_saved_as_text(live):
    key = enum.StrEnum("Keys", ["loss"]).loss
    with busrun.attach(state={}, bus=live.path, checkpoint_every=1) as run:
        for _ in run.batches(range(2)):
            run.log({key: 1.0})
    assert values(live) == {1: {"loss": 1}, 2: {"loss": 1}}


@pytest.mark.long
def test_a_step_with_very_many_values_arrives_whole(live):
    many = {f"layer.{index}.gradient_norm": float(index) for index in range(30_000)}
    with busrun.attach(state={}, bus=live.path) as run:
        run.log(many)
    assert values(live) == {0: many}


def test_neither_log_nor_an_ended_run_keeps_a_tensor_alive(live):
    model = torch.nn.Linear(2, 2)
    with busrun.attach(state={"model": model}, bus=live.path) as run:
        for _ in run.batches(range(1)):
            loss = model(torch.ones(2)).sum()
            run.log(loss=loss)
            logged = weakref.ref(loss)
            del loss
            assert logged() is None
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert (weight(), run.step) == (None, 1)


def two_loaders(run):
    for _ in run.epochs(1):
        list(run.batches([1]))
        run.batches([2])


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (two_loaders, "Iterate validation loaders directly"),
        (lambda run: [run.batches([2]) for _ in run.batches([1])], "Iterate validation loaders directly"),
        (lambda run: [list(run.batches([1])) for _ in range(2)], "second time"),
        (lambda run: [run.batches([1], until_step=3) for _ in run.epochs(1)], "without run.epochs"),
        (lambda run: list(run.batches(iter([1]), until_step=3)), "used up"),
        (lambda run: run.batches(5), r"range\(n\)"),
        (lambda run: run.batches([1], accumulate=0), "accumulate"),
        (lambda run: run.epochs(2.5), "whole number"),
        (lambda run: run.evaluations(), "role='evaluator'"),
    ],
)
def test_misuse_is_explained(use, complaint):
    with pytest.raises(busrun.BusrunError, match=complaint), busrun.attach(state={}) as run:
        use(run)


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"state": torch.nn.Linear(1, 1)}, "takes a dict"),
        ({"state": {"best": 0.5}}, r"state\['best'\] is a float"),
        ({"name": "../up"}, "cannot be a worker's name"),
        ({"name": "a*"}, "cannot be a worker's name"),
        ({"role": "judge"}, "'trainer' or 'evaluator'"),
        ({"resume": True}, "'auto', 'always' or 'never'"),
        ({"checkpoint_every": "often"}, "checkpoint_every: 'often' is not a duration"),
        ({"keep": 0}, "keep"),
        ({"follows": "other"}, "for evaluators"),
        ({"signals": ["SIGKILL"]}, "is not one of SIGTERM"),
    ],
)
def test_bad_keywords_are_explained(keywords, complaint):
    with pytest.raises(busrun.BusrunError, match=complaint):
        busrun.attach(**{"state": {}} | keywords)


def test_a_huge_param_does_not_break_the_snapshot(live):
    with busrun.attach(state={}, bus=live.path, params={"class_weights": [0.5] * 200_000, "odd": {1: np.int8(2)}}):
        pass
    assert live.client.status()[0].params == {"class_weights": "<list of 200000>", "odd": {"1": 2}}


def test_a_loop_without_end_has_no_total_and_a_terminate_ends_its_loader_workers(live):
    loader = torch.utils.data.DataLoader(range(99), num_workers=2, persistent_workers=True)
    others = set(psutil.Process().children())
    with busrun.attach(state={}, bus=live.path) as run:
        for _ in run.epochs(sys.maxsize):
            for _ in run.batches(loader):
                loader_workers = set(psutil.Process().children()) - others
                run.terminate("enough")
    assert (live.client.status()[0].total_steps, len(loader_workers)) == (None, 2)
    assert not any(each.is_running() for each in loader_workers)
