"""What `busrun verify` concludes from its runs, and where it stops them."""

from pathlib import Path

import pytest

from busrun.launch.confine import to_cover
from busrun.launch.trials import merge
from busrun.launch.verdict import Controls, judge, judge_saving
from busrun.protocol.probing import Look, Place
from busrun.worker.features.verify_stops import Stops

KINDS = {"model": "training", "retries": "ignored", "env": "environment"}
NAMES = ("retries", "best", "seconds", "model", "env")


def run(start=0, last=8, seed=0, **changed):
    """Each of `changed` is the step from which a value is off, and by how much. `name` is a constant."""
    looks = []
    for step in range(start, last + 1):
        off = {name: amount * (step >= since) for name, (since, amount) in changed.items()}
        values = {name: (KINDS.get(name, "carried"), step + off.get(name, 0)) for name in NAMES}
        values["name"] = "carried", off.get("name", 0)
        looks.append(Look(place=Place(0, False, step, 0, 0, True), values=values, seed=seed))
    return looks


def verdict(restarted, again=None, reseeded=None, hurried=None, unbroken=None):
    traces = again or restarted, reseeded or again or restarted, hurried or restarted, unbroken or run()
    return judge(run(), restarted, Controls(*(lambda trace=each: trace for each in traces)), {})


def test_runs_that_match_need_no_further_ones():
    found = judge(run(), run(3, retries=(3, 1)), Controls(None, None, None, None), {})
    assert (found.matches, found.restart_step, found.step, list(found.harmless)) == (True, 3, 8, ["retries"])
    assert "Ignored, different after a restart" in found.report()


def test_the_first_difference_is_named():
    found = verdict(run(3, best=(5, 1), model=(7, 1)))
    assert (found.cause, found.step, found.differing) == ("resumes wrong", 5, ["best"])


def test_an_ignored_variable_is_named_once_something_follows_it():
    found = verdict(run(3, retries=(3, 1), model=(4, 1)))
    assert (found.cause, found.differing, "ignore=" in found.text) == ("resumes wrong", ["retries", "model"], True)


@pytest.mark.parametrize("again", [2, 1], ids=["exact", "rounded"])
def test_a_duration_is_harmless(again):
    found = verdict(run(3, seconds=(4, 1)), run(3, seconds=(4, again)), hurried=run(3, seconds=(4, 99)))
    assert (found.matches, list(found.harmless)) == (True, ["seconds"])


def test_a_duration_hides_no_fault():
    found = verdict(run(3, seconds=(4, 1), best=(6, 1)), run(3, seconds=(4, 2), best=(6, 1)))
    assert (found.cause, found.differing) == ("resumes wrong", ["best"])


def test_entropy_is_told_from_a_wrong_resume():
    found = verdict(run(3, model=(4, 1)), run(3, model=(4, 2)), unbroken=run(model=(1, 1)))
    assert (found.cause, found.differing) == ("differs from itself", ["model"])


def test_a_script_that_seeds_only_its_first_start_resumes_wrong():
    assert verdict(run(3, model=(4, 1)), run(3, model=(4, 2))).cause == "resumes wrong"


def test_what_lacks_a_seed_is_no_duration():
    found = verdict(run(3, best=(5, 1)), reseeded=run(3, best=(5, 2)))
    assert (found.cause, "Seed torch" in found.text) == ("differs from itself", True)


def test_a_random_name_and_a_missing_seed_are_only_told():
    found = verdict(run(3, seed=1, name=(0, 1)), reseeded=run(3, name=(0, 2)))
    assert (found.matches, list(found.harmless), "does not seed" in found.report()) == (True, ["name"], True)


def test_a_counter_in_the_environment_fails_unless_it_catches_up():
    assert verdict(run(3, env=(3, 1))).differing == ["env"]
    assert verdict([*run(3, last=3, env=(3, 1)), *run(4)]).matches


def test_a_run_that_ends_sooner_differs():
    assert verdict(run(3, last=6)).differing == ["the number of steps"]


def test_what_cannot_be_saved_fails_on_any_rank():
    other = [each.replace(unsaved={"reader": "a socket"}) for each in run()]
    assert judge_saving(run()) is None
    assert judge_saving(merge([run(), other])).differing == ["reader on rank 1"]


@pytest.mark.parametrize(
    ("length", "epochs", "expected"),
    [
        (5, 4, {"edge": 5, "between": 10, "middle": 13, "kill": 15}),
        (5, 2, {"edge": 5, "between": 10, "middle": 1}),
        (1, 20, {"edge": 1, "between": 2, "kill": 3}),
        (20, 1, {"edge": 20, "between": 20, "middle": 11, "kill": 14}),
    ],
)
def test_the_stops(length, epochs, expected):
    stops, made = Stops(epochs=4), {}
    for step in range(1, length * epochs + 1):
        epoch, done = divmod(step - 1, length)
        for place in [(epoch, done + 1, done + 1 == length), *[(epoch + 1, 0, False)] * (done + 1 == length)]:
            if due := stops.due(step, *place, begins_later_loop=False):
                stops.made(due)
                made[due] = step
    assert made == expected


def test_overlays_go_around_mounts_and_leave_the_kernels_directories():
    tree = {"/": ["home", "proc", "usr"], "/home": ["me", "you"], "/home/me": ["data", "work"]}
    mounts = {Path(each) for each in ("/", "/proc", "/home/me/data")}
    covered = to_cover(Path("/"), mounts, lambda path: [path / name for name in tree[str(path)]])
    assert list(map(str, covered)) == ["/home/me/data", "/home/me/work", "/home/you", "/usr"]
