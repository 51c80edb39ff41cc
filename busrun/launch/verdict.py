"""What the fingerprints of an unbroken and a restarted run say about a script. Pure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from busrun.protocol.names import listing
from busrun.protocol.probing import BATCH, Kind, Look, Place

Trace = Sequence[Look]
Cause = Literal["resumes wrong", "differs from itself", "not saved", "reads its files", "fails", "differs from bare"]

STEPS = "the number of steps"
_MOST_NAMED = 8


class Difference(NamedTuple):
    place: Place
    name: str
    kind: Kind


class Controls(NamedTuple):
    """Further runs, each of which is made only if it is needed."""

    restarted: Callable[[], Trace]
    """The same restart once more."""
    reseeded: Callable[[], Trace]
    """That too, but what the script does not seed begins with other numbers."""
    hurried: Callable[[], Trace]
    """That too, but the script's clocks leap."""
    unbroken: Callable[[], Trace]


@dataclass(frozen=True)
class Verdict:
    matches: bool
    text: str
    restart_step: int
    step: int
    """The last step compared, or the first that differs."""
    differing: list[str] = field(default_factory=list)
    cause: Cause | None = None
    harmless: dict[str, str] = field(default_factory=dict)
    """What differs and changes nothing else, and why it may."""
    notes: list[str] = field(default_factory=list)

    def report(self) -> str:
        reasons = dict.fromkeys(self.harmless.values())
        names = {reason: [name for name, why in self.harmless.items() if why == reason] for reason in reasons}
        harmless = [
            f"{why}, and changed nothing in these steps: {listing(names[why], _MOST_NAMED)}." for why in reasons
        ]
        return "\n".join([self.text, *harmless, *self.notes])


def differences(one: Trace, other: Trace) -> list[Difference]:
    """From where `other` begins. A run does not stop at every safe point, so those that both have are compared."""
    first = {look.place: look for look in reversed(one)}
    pairs = {look.place: (first[look.place], look) for look in reversed(other) if look.place in first}
    if other[0].place in first and one[0].place != other[0].place:
        # A restart begins with what was saved, which is the last that was seen there.
        pairs[other[0].place] = [look for look in one if look.place == other[0].place][-1], other[0]
    found = []
    for place, (this, that) in sorted(pairs.items()):
        for name, (kind, _) in {**this.values, **that.values}.items():
            here, there = this.values.get(name), that.values.get(name)
            # The batch of the step before a restart is not loaded again.
            if here != there and not (name.startswith(BATCH) and None in (here, there)):
                found.append(Difference(place, name, kind))
    if one[-1].place != other[-1].place:
        found.append(Difference(min(one[-1].place, other[-1].place), STEPS, "training"))
    return found


def judge_saving(unbroken: Trace) -> Verdict | None:
    look = next((each for each in unbroken if each.unsaved), None)
    if look is None:
        return None
    unsaved = {path: what for each in unbroken for path, what in each.unsaved.items()}
    text = "".join(f"\n  {path}: {what}" for path, what in list(unsaved.items())[:_MOST_NAMED])
    advice = (
        "Give it state_dict() and load_state_dict(), or name it in ignore= if it belongs to the process and not to "
        "the run."
    )
    step = look.place.step
    return Verdict(
        False,
        f"A checkpoint cannot save all that the loop carries:{text}\n{advice}",
        step,
        step,
        [*unsaved],
        "not saved",
    )


def bare_difference(one: Trace, other: Trace) -> tuple[int, str] | None:
    """The first, as a step and a name."""
    ones, others = ({look.place: look.as_if_bare for look in reversed(each)} for each in (one, other))
    for place in sorted(ones.keys() & others.keys()):
        if name := next((name for name, each in ones[place].items() if others[place].get(name) != each), None):
            return place.step, name
    ends = sorted(each[-1].place.step if each else 0 for each in (one, other))
    return (ends[0], STEPS) if ends[0] != ends[1] else None


def judge_bare(unbroken: Trace, bare: Trace, again: Callable[[], Trace]) -> Verdict | str:
    """A note, unless busrun has changed what the script computes."""
    if (found := bare_difference(unbroken, bare)) is None:
        return "With no checkpoints and no search for state, the script computes the same."
    if bare_difference(bare, again()):
        return "It could not be compared with the script run bare, since two such runs differ."
    text = (
        f"The script resumes exactly, but computes something else if bare: at step {found[0]}, {found[1]} differs.\n"
        "Look for a state_dict(), a __len__ or a hook that draws random numbers or changes something when it is called."
    )
    return Verdict(False, text, 0, found[0], [found[1]], "differs from bare")


def judge(unbroken: Trace, restarted: Trace, controls: Controls, known: Mapping[str, str]) -> Verdict:
    """`known` is what another restart has shown to be harmless."""
    found, start = differences(unbroken, restarted), restarted[0].place.step
    is_seeded = unbroken[0].seed == restarted[0].seed
    harmless = {each.name: "Ignored, different after a restart" for each in found if each.kind == "ignored"}
    harmless |= _idle_environment(unbroken, restarted, found)
    harmless |= {each.name: known[each.name] for each in found if each.name in known}

    def left() -> list[Difference]:
        return [each for each in found if each.name not in harmless and _lasts(each, restarted)]

    def excuse(noise: Iterable[Difference], why: str) -> None:
        names = {each.name for each in noise if each.kind != "training"}
        harmless.update({each.name: why for each in left() if each.name in names})

    own = differences(restarted, controls.restarted()) if left() else []
    excuse(own, _NOISE)
    # A rounded duration comes out alike twice.
    if left() and not _reaches_training(left()) and (hurried := controls.hurried()):
        timed = differences(restarted, hurried)
        # A time limit may have ended that run. From there on, all differs.
        end = min((each.place for each in timed if each.kind == "training"), default=None)
        excuse((each for each in timed if end is None or each.place < end), _NOISE)
    # A script that seeds itself only when it begins differs from itself only after a restart.
    if left() and _reaches_training(own) and _reaches_training(differences(unbroken, controls.unbroken())):
        return _failure(found, left(), start, "differs from itself", _ENTROPY, suspects=_names(own))
    if left() and not _reaches_training(own):
        unseeded = differences(restarted, controls.reseeded())
        if not _reaches_training(left()):
            drawn_once = [each for each in unseeded if _count_values(unbroken, each.name) == 1]
            excuse(drawn_once, "Drawn anew in each process, for lack of a seed")
        if left() and left()[0].name in _names(unseeded):
            return _failure(found, left(), start, "differs from itself", _NO_SEED, suspects=_names(unseeded))
    if left():
        steady = {each.name for each in found if each.kind in ("ignored", "environment")} - _names(own)
        return _failure(found, left(), start, "resumes wrong", None, suspects=steady)
    last = restarted[-1].place.step
    return Verdict(
        True,
        matching([start], last, bool(harmless)),
        start,
        last,
        harmless=harmless,
        notes=[] if is_seeded else [_UNSEEDED],
    )


def matching(starts: Iterable[int], last: int, has_exceptions: bool) -> str:
    *others, latest = map(str, sorted(set(starts)))
    where = f"restarts from steps {', '.join(others)} and {latest}" if others else f"a restart from step {latest}"
    ending = ", but for what follows" if has_exceptions else ""
    return f"The runs match: after {where}, all that the loop carries is bit-identical through step {last}{ending}."


_NOISE = "Different in any two runs, as a duration is"
_UNSEEDED = "The script does not seed torch. A restart is exact, but two runs from the start differ."
_ENTROPY = (
    "Two runs from one checkpoint differ too, so no restart can be exact. Look for a generator that is seeded from "
    "the system or the clock, a step that depends on the time, or an operation that is not deterministic."
)
_NO_SEED = (
    "That depends on random numbers which each process draws anew, such as for its data or a split. Seed torch, "
    "NumPy and random at the top of the script, give each generator of its own a seed, and sort sets of strings."
)


def _failure(
    found: list[Difference], left: list[Difference], start: int, cause: Cause, advice: str | None, suspects: set[str]
) -> Verdict:
    """`suspects` would be harmless if nothing else differed."""
    first, failing = left[0], _names(left)
    earlier = [each for each in found if each.name in suspects - failing and each.place <= first.place]
    before = list(dict.fromkeys(each.name for each in earlier))
    there = [each.name for each in left if each.place == first.place]
    where = "after the loops" if first.place.is_end else f"at step {first.place.step}"
    opening = "The script differs from itself." if cause == "differs from itself" else "The script resumes wrong."
    text = f"{opening} After a restart from step {start}, "
    if earlier and earlier[0].place < first.place:
        text += f"the first difference is at step {earlier[0].place.step}, in {_some(before)}. "
        text += f"Then {there[0]} differs {where}."
    else:
        before, there = (
            [],
            [each.name for each in found if each.place == first.place and each.name in {*before, *there}],
        )
        text += f"the first difference is {where}, in {there[0]}."
    text += f" Also different there: {_some(there[1:])}." if there[1:] else ""
    advice = advice or _advice(earlier[0] if earlier else first)
    return Verdict(False, f"{text}\n{advice}", start, first.place.step, [*before, *there], cause)


def _advice(first: Difference) -> str:
    if first.kind == "ignored":
        return "The run depends on what ignore= leaves out. Take it out of there."
    if first.kind == "environment":
        return "No checkpoint has the environment. Keep that value in a variable."
    if first.name.startswith(BATCH):
        return "The data depends on something that a restart does not repeat, such as an iterator's position."
    return (
        "That depends on something that a restart does not restore. Look for state in an extension's object, in a "
        "library or in another process, and put an object with state_dict() and load_state_dict() for it in state=."
    )


def _idle_environment(unbroken: Trace, restarted: Trace, found: list[Difference]) -> dict[str, str]:
    """Libraries set variables once, as they load. One that goes on changing is the script's."""
    names = {each.name for each in found if each.kind == "environment" and _lasts(each, restarted)}
    return {name: "Set only in the unbroken run" for name in sorted(names) if _count_values(unbroken, name) <= 2}


def _lasts(difference: Difference, restarted: Trace) -> bool:
    """A variable of the environment may be written before it is read, so it counts only if it never catches up."""
    if difference.kind != "environment":
        return True
    # The very last look may be of the output alone.
    looks = (look for look in reversed(restarted) if any(kind == "environment" for kind, _ in look.values.values()))
    return difference.place == next(looks, restarted[-1]).place


def _count_values(trace: Trace, name: str) -> int:
    return len({look.values.get(name) for look in trace if not look.place.is_end})


def _reaches_training(found: Iterable[Difference]) -> bool:
    return any(each.kind == "training" for each in found)


def _names(found: Iterable[Difference]) -> set[str]:
    return {each.name for each in found}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
