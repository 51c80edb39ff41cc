"""Workers' names, the targets that select them, and help for a name that was misspelt."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from busrun.protocol.errors import BusrunError, UsageError

# A name becomes a file name and is matched by globs, so it holds no separator, wildcard or control character.
NAME_PATTERN = r"^\w[\w.@+=-]{0,63}\Z"


def check_name(name: str, what: str = "worker") -> str:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise UsageError(
            f"{name!r} cannot be a {what}'s name. Use up to 64 letters, digits and any of _ . @ + = -, "
            "starting with a letter or a digit."
        )
    return name


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matches(name: str, target: Sequence[str]) -> bool:
    # A plain name is not compiled: a target may have thousands.
    return any(fnmatchcase(name, each) if is_glob(each) else name == each for each in target)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)), None)


def listing(words: Iterable[str], most: int = 20) -> str:
    ordered = sorted(set(words))
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more


def unknown(what: str, word: str, choices: Iterable[str]) -> str:
    valid = list(choices)
    if not valid:
        return f"unknown {what} {word!r}; there is none to choose from."
    guess = nearest(word, valid, cutoff=0)
    return f"unknown {what} {word!r}. The nearest is {guess!r}; the valid ones are: {listing(valid)}."


def unknown_worker(pattern: str, known: Iterable[str]) -> str:
    names = list(known)
    problem = f"no worker {'matches' if is_glob(pattern) else 'is named'} {pattern!r}"
    if not names:
        return f"{problem}: no worker has joined this bus yet."
    guess = nearest(pattern[:64], names)
    return f"{problem}. " + (f"Did you mean {guess!r}? " if guess else "") + f"The workers are: {listing(names)}."


def check_known(target: Sequence[str], known: Collection[str]) -> str | None:
    """What is wrong with a target that spells out a name nobody has. A glob may match nobody."""
    unknown = [pattern for pattern in target if not is_glob(pattern) and pattern not in known]
    return unknown_worker(unknown[0], known) if unknown else None


def model_key(modules: Sequence[str]) -> str:
    """Which of a worker's modules "the weights" are."""
    if "model" in modules:
        return "model"
    if len(modules) == 1:
        return modules[0]
    found = f"several modules ({listing(modules)}) and none of them" if modules else "no module that"
    raise BusrunError(f"the state has {found} is called 'model'. Register the one that is meant under that key.")


def measures_the_machine(key: str) -> bool:
    """Going by its name, a metric that comes out otherwise when a step is made again."""
    return bool(re.search(r"time|sec|speed|throughput|elapsed|duration|mem|mfu|_ms\b|/s\b|per_s|^dt$|^eta$", key, re.I))


def is_secret(variable: str) -> bool:
    """By whole words, since MAX_TOKENS and NUM_PASSES are settings."""
    words = r"(API|ACCESS)?KEY|TOKEN|SECRETS?|PASS(WORD|WD)?|CREDENTIALS?|AUTH|COOKIE|DSN|WEBHOOK|ALERTS?(_URLS?)?$"
    return bool(re.search(rf"(^|[_.])({words})($|_)", variable, re.IGNORECASE))


def has_later_stage(name: str, others: Collection[str]) -> bool:
    numbered = re.fullmatch(r"(.*)-stage([0-9]+)", name)
    return (stage_name(numbered[1], int(numbered[2]) + 1) if numbered else stage_name(name, 2)) in others


def stage_name(first: str, number: int) -> str:
    return f"{first[:52]}-stage{number}"


def new_id() -> str:
    # Not the `random` module: that would disturb the user's random state, and repeat under the user's seed.
    return os.urandom(12).hex()
