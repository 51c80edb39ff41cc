"""A pinned checkpoint outlasts pruning, kills and aborts."""

import json

import pytest
from click.testing import CliRunner

import busrun
from busrun.cli.main import main
from busrun.protocol.arguments import parse_arguments
from busrun.protocol.errors import UsageError
from tests.faults.conftest import checkpoint_steps, kill


def go_on(bus, checkpoints):
    for _ in range(checkpoints):
        bus.step("trainer", 1)
        bus.checkpoint("trainer")


@pytest.mark.parametrize("size", [0, 2])
def test_a_pin_is_kept_until_it_is_unpinned(workers, size):
    bus, folder = workers.bus, workers.live.path / "checkpoints" / "trainer"
    first = workers.held(size, keep=2)
    bus.pin("trainer", "start", step=0)
    bus.step("trainer", 2)
    assert {each.step for each in bus.pin("trainer", "warm")} == {2}
    warm = bus.call("trainer", "look")
    kill(first)
    workers.held(size, keep=2)
    go_on(bus, 3)
    assert checkpoint_steps(folder) == [0, 2, 4, 5]

    for command, arguments, reason in (
        (bus.pin, ["warm"], "is that of step 2"),
        (bus.pin, ["late", 3], "there are ones at: 0, 2, 4, 5"),
        (bus.unpin, ["wram"], "there are start, warm"),
        (bus.abort, ["wram"], "there are start, warm"),
    ):
        with pytest.raises(busrun.BusrunError, match=reason):
            command("trainer", *arguments)
    assert checkpoint_steps(folder) == [0, 2, 4, 5]

    assert (bus.abort("trainer", to="warm")[0].step, bus.call("trainer", "look")) == (2, warm)
    bus.unpin("trainer", "start")
    go_on(bus, 2)
    assert checkpoint_steps(folder) == [2, 3, 4]


def test_two_labels_of_one_state_are_both_in_reach(workers):
    workers.held()
    workers.bus.step("trainer", 1)
    for command in (workers.bus.pin, workers.bus.abort):
        assert [command("trainer", label)[0].step for label in "ab"] == [1, 1]


def test_a_pin_after_a_failed_write_does_not_take_the_checkpoint_before(workers, disk):
    workers.held(checkpoint_dir=disk.path / "own")
    workers.bus.step("trainer", 2)
    with disk.full(), pytest.raises(busrun.BusrunError, match="No space left"):
        workers.bus.pin("trainer", "warm")
    workers.bus.pin("trainer", "warm")
    assert workers.bus.abort("trainer", "warm")[0].step == 2


def test_a_pin_that_an_abort_has_discarded_stays_on_disk(workers):
    bus = workers.bus
    workers.held(keep=1)
    bus.pin("trainer", "start")
    for label in ("first", None, None):
        bus.step("trainer", 1)
        if label:
            bus.pin("trainer", label)
        bus.abort("trainer", "start")
    listed = CliRunner().invoke(main, ["checkpoints", "--json", "--bus", str(workers.live.path)]).stdout
    assert [(each["step"], each["labels"]) for each in map(json.loads, listed.splitlines())] == [
        (1, ["first"]),
        (1, []),
        (0, ["start"]),
    ]
    assert bus.abort("trainer", "first")[0].step == 1


@pytest.mark.parametrize("label", ["", "12", "1.5", "1e3", "1_000", "-1", "../x", "a b", "x\n", "x" * 65])
def test_a_label_is_a_name_and_no_number(label):
    with pytest.raises(UsageError, match="a label is no number"):
        parse_arguments("pin", {"label": label})


def test_a_step_may_come_as_text():
    assert [parse_arguments("abort", {"to": each}).to for each in ("12", "1_000", 12, "12a")] == [12, 1000, 12, "12a"]
    with pytest.raises(UsageError, match="to: it must be a whole number >= 0"):
        parse_arguments("abort", {"to": "-1"})
