"""Stalls, the rate and the time left."""

import psutil
import pytest

from busrun.console.text import status_table
from busrun.protocol.ranks import excuse_waiting, mark_laggards, summary
from busrun.worker.features.stalls import places
from busrun.worker.features.stalls.pauses import Pauses
from busrun.worker.rate import Look, Rate
from tests.inside.conftest import takes
from tests.pure.test_coordinator import Bench, m, snapshot
from tests.support import PATIENCE, eventually

LOADER, VALIDATION = 1, 2


def run_for(rate, seconds, step_seconds, start=0.0, first_step=0, epoch=0):
    for tick in range(round(seconds * 4) + 1):
        rate.note(Look(start + tick / 4, first_step + int(tick / 4 / step_seconds), epoch), is_running=True)


@pytest.mark.parametrize("step_seconds", [0.001, 0.3, 60])
def test_the_rate_is_right_for_quick_and_slow_steps(step_seconds):
    run_for(rate := Rate(), 200, step_seconds)
    assert rate.per_second == pytest.approx(1 / step_seconds, rel=0.01)


def test_the_rate_leaves_out_the_first_step_and_holds_and_follows_a_change():
    rate = Rate()
    rate.note(Look(0, 0, 0), is_running=True)
    run_for(rate, 2, 0.125, start=100, first_step=1)
    rate.note(Look(102, 17, 0), is_running=False)
    run_for(rate, 1, 0.125, start=5000, first_step=17)
    assert rate.per_second == 8
    run_for(rate, 31, 0.5, start=5001, first_step=25)
    assert rate.per_second == 2


def test_a_validation_counts_for_the_time_left_and_not_for_the_rate():
    run_for(rate := Rate(), 10, 0.125)
    run_for(rate, 1, 0.125, start=70.125, first_step=81, epoch=1)
    assert (rate.per_second, rate.seconds_for(800, epochs=10)) == (8, 100 + 10 * 60)


def test_an_inherited_rate_serves_until_a_second_of_steps_has_been_seen():
    rate = Rate()
    rate.inherit(100.0, 0.0)
    run_for(rate, 0.75, 0.125, first_step=500)
    assert rate.per_second == 100
    run_for(rate, 1, 0.125, start=0.75, first_step=506)
    assert rate.per_second == 8


def stands(pauses, seconds, place, is_working=False, per_second=10.0):
    """The first second at which it counts as stalled."""
    for pauses.seconds in range(seconds):
        pauses.see(place)
        if is_working:
            pauses.note_work()
        if pauses.is_long(per_second) and not pauses.has_worked_lately:
            break
    else:
        pauses.end(is_learned=True)
        return None
    found = pauses.seconds
    pauses.end(is_learned=False)
    return found


def test_a_long_validation_is_learned_and_does_not_delay_the_word_of_a_hang_elsewhere():
    pauses = Pauses()
    assert stands(pauses, 600, VALIDATION, is_working=True) is None
    assert stands(pauses, 900, VALIDATION) is None
    assert stands(pauses, 9000, LOADER) == 31
    assert stands(pauses, 9000, VALIDATION) == 3 * 899 + 1
    assert stands(pauses, 9000, LOADER, is_working=True) > 3600


def test_slow_steps_are_no_stall():
    pauses = Pauses()
    pauses.seconds = 100
    pauses.end(is_learned=False)
    assert stands(pauses, 110, LOADER, per_second=None) is None
    assert stands(Pauses(), 9000, LOADER, per_second=0.01) == 301


def test_a_stack_shows_a_compilation_and_not_compiled_code():
    def stack(*files):
        return [places.Call(f"/site-packages/torch/{each}", 1, "run") for each in files]

    assert places.compiles([stack("autograd/graph.py"), stack("fx/graph.py", "_inductor/compile_fx.py")])
    assert not places.compiles([stack("_inductor/output_code.py", "_dynamo/eval_frame.py")])


def test_ranks_that_wait_for_a_busy_one_have_not_stalled_and_a_stuck_one_is_named():
    def ranks(**second):
        waiting = snapshot("a", world_size=2, collectives=8, stalled_seconds=40, place="it waits in a collective")
        both = [(waiting, 40), (snapshot("a", world_size=2, rank=1, collectives=7, **second), 40)]
        return excuse_waiting(mark_laggards(both))

    assert summary(busy := ranks(place="it compiles at a.py:3")).stalled_seconds is None
    assert "it compiles at a.py:3" in status_table(busy)
    table = status_table(ranks(place="it loads a batch at a.py:9", stalled_seconds=41))
    assert "stalled: no step for 41 s; the others wait for rank 1, and it loads a batch at a.py:9" in table


def test_a_worker_that_falls_silent_has_stalled_unless_it_has_been_so_before():
    def silent_for(seconds):
        for _ in range(seconds):
            bench.after(1)
        return bench.state.roster.members["a"].snapshot.stalled_seconds

    bench = Bench()
    bench.join("a")
    assert silent_for(20) is None
    bench.say(b"a", m.Report(snapshot=snapshot("a", step=5, steps_per_second=9)))
    bench.after(1000)
    assert (silent_for(50), silent_for(20)) == (None, 71)
    bench.say(b"a", m.Report(snapshot=snapshot("a", step=6, steps_per_second=9)))
    assert silent_for(200) is None


def stalled(live):
    return eventually(lambda: [each for each in live.client.status() if each.stalled_seconds], "a stall")[0]


def test_a_hung_loader_is_a_stall_and_its_workers_are_in_the_stack(live, slow):
    bus = live.client
    takes(other=-1)
    process = slow(WORKERS=2, LEAST_SECONDS=1)
    [first] = eventually(lambda: [each for each in bus.status() if each.place])
    assert first.stalled_seconds is None and first.place.startswith("it makes its first step at slow.py:")
    takes(other=0)
    bus.wait("trainer", step=12, timeout=PATIENCE)
    takes(data=-1)
    eventually(lambda: "it waits for its loader's workers at slow.py:" in stalled(live).place)
    assert stalled(live).state == "running" and "busrun stack trainer" in status_table(bus.status())
    [stack] = bus.stack("trainer")
    own, _, loaders = stack.partition("Loader worker, pid ")
    assert "in __getitem__" in loaders and "in __getitem__" not in own and "in main" not in loaders
    assert all(str(each.pid) in stack for each in psutil.Process(process.pid).children())
    takes(data=0)
    eventually(lambda: not bus.status()[0].place)
    assert "busrun: no step for " in process.output


def test_a_loop_that_spins_inside_a_module_is_no_sign_of_work():
    def inside(line, outer_line=5):
        module = places.Call("/torch/nn/modules/module.py", 9, "_call_impl")
        return [places.Call("a.py", line, "forward"), module, places.Call("a.py", outer_line, "main")]

    assert not places.has_run_a_model(inside(1), inside(2))
    assert places.has_run_a_model(inside(1), inside(1, 6)) and places.has_run_a_model(inside(1), inside(1)[2:])


def test_the_rate_and_the_pauses_are_known_after_a_hold_and_a_restart(live, slow):
    bus = live.client
    takes(other=0.02, validation=-1)
    process = slow(LEAST_SECONDS=1, EPOCHS=100)
    eventually(lambda: stalled(live).stalled_seconds >= 2)
    takes(validation=0)
    bus.wait("trainer", step=15, timeout=PATIENCE)
    [held] = bus.interrupt("trainer", checkpoint=True)
    assert held.steps_per_second < 50 and held.seconds_left >= (1000 - held.step) / held.steps_per_second
    assert f"{held.steps_per_second:.3g}" in status_table([held])
    process.kill()
    takes(validation=1.6)
    process = slow("interrupted", LEAST_SECONDS=1, EPOCHS=100)
    assert bus.status()[0].steps_per_second is not None
    assert bus.step("trainer", 12)[0].steps_per_second < 50
    assert "no step for" not in process.output
