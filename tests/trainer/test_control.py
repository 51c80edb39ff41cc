"""Steering a Trainer or an Evaluator from its own process."""

import gc
import signal
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import busrun
from busrun.checkpoint.manifest import entries_in
from tests.support import PATIENCE, assert_identical, eventually, in_background
from tests.trainer.parts import BATCHES, at_step, make, make_evaluator, parts, traced, unbroken


def without_holds(trace):
    return [each for each in trace if each[0] not in ("interrupt", "resume")]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("event", ["batch_end", "batch_start", "epoch_start", "epoch_end", "steps"])
def test_a_run_interrupted_at_every_step_has_the_trace_and_the_weights_of_an_unbroken_one(event, accumulate):
    whole = make(accumulate=accumulate)
    expected = traced(whole)
    whole.run(3)

    trainer = make(accumulate=accumulate)
    trace, returns = traced(trainer), 0
    if event != "steps":
        trainer.add_hook(event, lambda each: each.interrupt())
    trainer.add_hook("interrupt", lambda _: torch.rand(1))
    while trainer.outcome is None:
        trainer.run(3, steps=1 if event == "steps" else None)
        returns += 1
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        # What a notebook does in between.
        trainer.model.eval()(torch.randn(2, 4))
        trainer.evaluate()
    assert returns == 1 + (3 if "epoch" in event else whole.step)
    assert without_holds(trace) == expected
    assert [each[0] for each in trace if each not in expected] == ["interrupt", "resume"] * (returns - 1)
    assert_identical(trainer.weights(), whole.weights())
    assert trainer.metrics == whole.metrics


def test_another_thread_interrupts_applies_and_terminates():
    trainer = make()
    trainer.add_hook("batch_start", lambda each: setattr(each, "in_step", True))
    trainer.add_hook("batch_end", lambda each: setattr(each, "in_step", False))
    running = in_background(trainer.run, 10**6)
    eventually(lambda: trainer.step > 3)
    assert trainer.apply(lambda each: (each.in_step, threading.current_thread() is threading.main_thread())) == (
        False,
        False,
    )
    with pytest.raises(ZeroDivisionError):
        trainer.apply(lambda _: 1 / 0)
    with pytest.raises(ValueError, match="under way already"):
        trainer.run()
    trainer.interrupt()
    running.result(PATIENCE)
    held_at = trainer.apply(lambda each: each.step)
    running = in_background(trainer.run)
    eventually(lambda: trainer.step > held_at)
    trainer.terminate("enough")
    running.result(PATIENCE)
    assert (trainer.outcome, trainer.reason) == ("terminated", "enough")


@pytest.mark.parametrize("when", ["in a hook", "interrupted", "before any run"])
def test_terminate_ends_the_run_for_good_and_lets_go(when, capsys):
    loader = DataLoader(parts()[3], 4)
    trainer, kept = make(data=loader), [weakref.ref(loader)]
    del loader
    trace = traced(trainer)
    trainer.add_hook("forward", lambda each: kept.extend([weakref.ref(each.output), weakref.ref(each.batch[0])]))
    if when == "in a hook":
        at_step(trainer, 3, trainer.terminate)
        trainer.run(2)
    else:
        if when == "interrupted":
            trainer.run(2, steps=3)
        trainer.terminate()
    gc.collect()
    assert [each() for each in kept] == [None] * len(kept)
    trainer.run(5)
    assert "trains no further" in capsys.readouterr().err
    events = [each[0] for each in trace]
    assert (trainer.step, events.count("terminate"), "epoch_end" in events) == (
        3 * (when != "before any run"),
        1,
        False,
    )


@pytest.mark.parametrize("directory", [None, "saved"])
@pytest.mark.parametrize(("point", "at"), [(0, 3), (0, 7), (2, 4), (5, 12), (7, 10)])
def test_abort_discards_the_updates_since_the_restore_point(directory, point, at):
    trainer = make(checkpoint_dir=directory)
    trainer.run(3, steps=point)
    if point:
        trainer.checkpoint()
    weights, trace = trainer.weights(), traced(trainer)
    if at % 2:
        at_step(trainer, at, trainer.abort)
        trainer.run()
    else:
        trainer.run(steps=at - point)
        trainer.abort()
    assert (trainer.step, trainer.outcome) == (point, None)
    assert_identical(trainer.weights(), weights)
    assert sum(each[0] == "epoch_end" for each in trace) == len(
        range(max(point, 1) + -max(point, 1) % BATCHES, at, BATCHES)
    )
    trainer.run()
    assert_identical(trainer.weights(), unbroken(3))
    with pytest.raises(busrun.BusrunError, match="nothing to abort"):
        trainer.abort()


def test_an_abort_to_before_data_of_another_length_is_refused_and_the_run_goes_on():
    trainer, data = make(), parts()[3]
    trainer.run(3, steps=2)
    trainer.run(steps=1, data=torch.utils.data.Subset(data, range(12)))
    with pytest.raises(busrun.BusrunError, match="data of another length at step 2"):
        trainer.abort()
    trainer.run(steps=1)
    assert trainer.step == 4


def test_an_evaluator_is_interrupted_and_aborted():
    expected, evaluator = make_evaluator().run(), make_evaluator()
    trace = traced(evaluator, ["fit_start", "epoch_start", "batch_end", "epoch_end"])
    assert evaluator.run(steps=2) == {}
    assert (evaluator.step, evaluator.model.training, torch.is_grad_enabled()) == (2, True, True)
    with pytest.raises(ValueError, match="an evaluation is interrupted"):
        evaluator.run(data=parts()[3])
    assert evaluator.run() == expected
    assert [each[0] for each in trace] == ["fit_start", "epoch_start", *["batch_end"] * BATCHES, "epoch_end"]
    at_step(evaluator, 3, evaluator.abort)
    assert (evaluator.run(), evaluator.step) == ({}, 3)
    evaluator.run(steps=1)
    evaluator.abort()
    assert evaluator.run() == expected


@pytest.mark.parametrize("then", ["nothing", "terminate", "checkpoint", "apply", "score"])
def test_nothing_at_the_same_safe_point_overtakes_an_abort(then):
    rule = {"metric": "score", "mode": "min", "patience": 1}
    trainer, seen = make(checkpoint_dir="saved", checkpoint_every=2, early_stopping=rule), []
    trainer.run(3, steps=2)
    good = trainer.weights()
    actions = {
        "nothing": lambda: None,
        "apply": lambda: trainer.apply(lambda each: seen.append(each.step)),
        "score": lambda: trainer.log(score=float("nan")),
    }
    at_step(trainer, 4, lambda: (trainer.abort(), (actions.get(then) or getattr(trainer, then))()))
    trainer.run()
    assert (trainer.step, trainer.outcome, seen) == (
        2,
        "terminated" if then == "terminate" else None,
        [2] * (then == "apply"),
    )
    assert_identical(trainer.weights(), good)
    assert entries_in(Path("saved"))[-1].step == 2


def test_run_waits_for_a_thread_that_only_looks():
    trainer, done = make(), threading.Event()

    def look():
        while not done.is_set():
            trainer.weights()

    looking = in_background(look)
    try:
        while trainer.outcome is None:
            trainer.run(3, steps=1)
    finally:
        done.set()
    looking.result(PATIENCE)
    assert trainer.step == 3 * BATCHES
