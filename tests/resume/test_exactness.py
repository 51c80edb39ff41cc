"""Whatever stops a run, and wherever, it ends as the unbroken one does."""

import tempfile

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.resume.experiment import Experiment
from tests.resume.loaders import INDEXED, LOADERS, SIZE
from tests.support import PATIENCE, assert_identical, every_other, in_background

pytestmark = pytest.mark.filterwarnings("error::busrun.notices.BusrunWarning", "error:Detected call of `lr_sched")

workers = st.sampled_from([0, 0, 1, 2])
stops = st.tuples(st.sampled_from(["signal", "terminate", "crash"]), st.integers(1, 18), st.booleans())


@pytest.mark.parametrize("loader", every_other(LOADERS))
@settings(max_examples=3, phases=[Phase.generate])  # Shrinking would take minutes.
@given(
    starts=st.lists(st.tuples(stops, workers), min_size=1, max_size=4),
    first_workers=workers,
    accumulate=st.sampled_from([1, 1, 2, 4]),
    by_steps=st.booleans(),
    every=st.sampled_from([1, 3, 5, None]),
)
def test_any_stops_give_the_unbroken_runs_weights_and_samples(
    loader, starts, first_workers, accumulate, by_steps, every
):
    experiment = Experiment(loader, accumulate, by_steps)
    unbroken = experiment.start(first_workers)
    count = len(experiment.batches)
    with tempfile.TemporaryDirectory() as directory:
        for stop, changed_workers in [*sorted(starts, key=lambda start: start[0][1]), (None, first_workers)]:
            resumed = experiment.start(
                changed_workers if loader in INDEXED else first_workers,
                stop,
                checkpoint_dir=directory,
                checkpoint_every=every,
                resume="always",
            )
            if resumed:
                break
    assert_identical(resumed, unbroken)
    assert len(experiment.batches) == count


@pytest.mark.parametrize("loader", every_other(["shuffled", "in place", "stream"]))
def test_a_stop_at_every_safe_point(loader, tmp_path):
    experiment = Experiment(loader)
    unbroken = experiment.start()
    for step in range(1, 19):
        for closing in (False, True)[: 1 + (step % 6 == 0)]:
            assert experiment.start(stop=("signal", step, closing), checkpoint_dir=tmp_path) is None
    assert_identical(experiment.start(checkpoint_dir=tmp_path), unbroken)


def test_each_epoch_has_another_order_and_other_augmentations_of_every_sample():
    experiment = Experiment("private generators")
    experiment.start(workers=2)
    epochs = [[experiment.batches[epoch, batch] for batch in range(6)] for epoch in range(3)]
    orders = [tuple(index for indices, _ in batches for index in indices) for batches in epochs]
    assert [sorted(order) for order in orders] == [list(range(SIZE))] * 3
    assert len(set(orders)) == 3
    assert len({tuple(row) for batches in epochs for _, rows in batches for row in rows}) == 3 * SIZE


def test_consumed_samples_are_not_loaded_again(tmp_path):
    experiment = Experiment()
    attach = {"epochs": 1, "checkpoint_dir": tmp_path, "ignore": "*.loaded"}
    experiment.start(stop=("signal", 4, False), **attach)
    first = experiment.built.dataset.loaded
    experiment.start(**attach)
    assert len(first) == 16
    assert sorted(first + experiment.built.dataset.loaded) == list(range(SIZE))


@pytest.mark.parametrize("loader", ["shuffled", "in place", "accelerate"])
def test_a_completed_run_with_more_epochs_equals_the_longer_run(loader, tmp_path):
    experiment = Experiment(loader)
    unbroken = experiment.start(epochs=4)
    experiment.start(epochs=2, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="keeps its saved learning rate schedule"):
        assert_identical(experiment.start(epochs=4, checkpoint_dir=tmp_path), unbroken)


@pytest.mark.parametrize("by_steps", every_other([False, True]))
@pytest.mark.parametrize("loader", ["shuffled", "in place", "persistent", "stream", "list", "accelerate"])
def test_holds_and_aborts_leave_no_trace(live, loader, by_steps):
    bus, experiment = live.client, Experiment(loader, by_steps=by_steps)
    workers = 2 if loader == "persistent" else 0
    unbroken = experiment.start(workers, bus=live.path, name="unbroken")
    worker = in_background(
        experiment.start, workers, bus=live.path, start_interrupted=True, checkpoint_every=2, keep=20
    )
    bus.wait("trainer", state="interrupted")
    # With `by_steps`, the script's second loop begins after step 6.
    moves = (
        [(5, 2), (3, 0), (9, 8), (4, 8), (0, 8), (2, None)]
        if by_steps
        else [(5, 4), (10, 6), (9, 0), (14, 2), (0, 2), (3, None)]
    )
    for steps, back_to in moves:
        if steps:
            bus.set("trainer", {"weight": 1.0})
            bus.step("trainer", steps)
        bus.set("trainer", {"lr": 5.0, "weight": 7})
        [held] = bus.abort("trainer", to=back_to)
        assert (held.state, held.params["weight"]) == ("interrupted", 1.0)
        assert back_to in (None, held.step)
        assert live.steps() == list(range(1, held.step + 1))
    bus.resume("trainer")

    assert_identical(worker.result(PATIENCE), unbroken)
    assert [(each.step, each.values) for each in bus.metrics("trainer")] == [
        (each.step, each.values) for each in bus.metrics("unbroken")
    ]
    assert 5 in live.steps(abandoned=True)
