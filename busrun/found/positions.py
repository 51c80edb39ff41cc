"""Restoring what stands somewhere in a sequence: generators, iterators and files."""

import collections
import functools
import heapq
import io
import itertools
import types
from collections.abc import Mapping
from typing import Any

from busrun.data import worker_copies, worker_randomness
from busrun.found import iterators, making
from busrun.found.kinds import ITERATORS, Kind, name_of
from busrun.found.making import MISSING
from busrun.found.matching import ALL, Match, Round, changed
from busrun.found.moments import OUTDATED, WAITING
from busrun.found.node import ABSENT, Node
from busrun.torch_compat import loader_iterators


def restore_iterator(round: Round, match: Match) -> Any:
    parts = round.items(match, is_needed=True)
    if any(each is MISSING for each in parts):
        return match.present
    iterator = iterators.reuse_or_make(match.node and match.present, parts, match.saved.detail)
    round.to_place.appendleft(functools.partial(iterators.put_in_place, iterator, parts, match.saved.detail))
    return iterator


def restore_file(_round: Round, match: Match) -> Any:
    place, content = match.saved.detail
    file: Any = match.present
    if isinstance(content, list):
        file = file if match.node else io.StringIO()
        # Writing would translate its line ends once more.
        file.__setstate__((*content, place, None))
    elif content is not None:
        file = file if match.node else io.BytesIO()
        file.seek(0)
        file.truncate(file.write(content))
    if file is not MISSING:
        file.seek(place)
    return file


def restore_generator(round: Round, match: Match) -> Any:
    """Its place in its code cannot be set. It is run to the same `yield`, and then given its variables and loops."""
    saved, node = match.saved, match.node
    if saved.detail is None:
        # Any generator but one of busrun's, which the next checkpoint would take for a part of the process.
        finished: Any = match.present if node else heapq.merge()
        finished.close()
        return finished
    (name, stop), generator = saved.detail, match.present
    code, is_usable = round.definitions.find_code(name), False
    if node and node.detail and round.definitions.name_of_code(generator.gi_code, node.detail[1]) == name:
        # Only in a loop does it come round to an earlier one.
        is_past = iterators.stop_of(generator.gi_code, node.detail[0]) > stop
        is_usable = not is_past or code is None or match.number in round.bound
    if not is_usable:
        if code is None:
            return MISSING
        names = [each for each in (*iterators.parameters_of(code[0]), *code[0].co_freevars) if each in saved.slots]
        variables = {each: round.part(saved.slots[each], ABSENT, match.path) for each in names}
        if any(each is MISSING for each in variables.values()):
            return MISSING
        cells = [types.CellType(variables.get(each)) for each in code[0].co_freevars]
        generator = iterators.start(*code, cells, variables)
    round.to_advance.append(functools.partial(_advance, round, match, generator))
    return generator


def _advance(round: Round, match: Match, generator: Any) -> None:
    saved, path = match.saved, match.path()
    stack = filter(None, map(round.saved, saved.items or ()))
    tables = [each.detail[1][0] for each in stack if each.kind == Kind.ITERATOR and each.detail[0] == iterators.TABLE]
    if not iterators.advance(generator, saved.detail[1], tables):
        round.report.lost.add(path)
        return
    round.present.forget_iterators()
    node = round.read(generator, path)
    held = node.items or []
    for part, present in zip(saved.items or (), held, strict=False):
        _bind(round, part, present)
    if list(map(id, round.items(match._replace(node=node), is_needed=True))) != [id(each.value) for each in held]:
        round.report.lost.add(path)
    making.write_scope(generator.gi_frame, changed(node, round.slots(node, saved.slots, match.known, ALL)))


def _bind(round: Round, part: Any, present: Any) -> None:
    saved = round.saved(part)
    if saved is None or type(present) is not Node or part[1] in round.done:
        return
    if present.kind in ITERATORS and saved.type == name_of(type(present.value)):
        round.whole.objects[part[1]] = present.value
        round.bound.add(part[1])
        if saved.kind == Kind.ITERATOR:
            for inner in zip(saved.items or (), present.items or (), strict=False):
                _bind(round, *inner)


def restore_loader(round: Round, match: Match) -> Any:
    present, place = match.node.slots if match.node else {}, match.saved.detail
    # Its workers have loaded those already.
    wanted = {key: each for key, each in match.saved.slots.items() if round.is_first or key not in (WAITING, OUTDATED)}
    parts = {key: round.part(each, present.get(key, ABSENT), match.path) for key, each in wanted.items()}
    outdated = parts.pop(OUTDATED, MISSING)
    if any(each is MISSING for each in parts.values()):
        return MISSING
    iterator = match.present if match.node else loader_iterators.empty(place["settings"])
    if round.is_first:
        # Last, since workers that are started get a copy of the data set as it is then.
        round.to_place.append(functools.partial(_place_loader, iterator, parts, place, outdated))
    return iterator


def _place_loader(iterator: Any, parts: Mapping[Any, Any], place: Mapping[str, Any], copies: Any) -> None:
    outdated = [each for each in (() if copies is MISSING else copies) if type(each) is tuple]

    def remake(is_empty: bool) -> None:
        with worker_copies.as_workers_had(outdated):
            loader_iterators.remake(iterator, parts, place["settings"], place["seed"], is_empty)

    is_alike = loader_iterators.is_made_from(iterator, parts, place["settings"])
    is_alike = is_alike and (not outdated or worker_copies.has_outdated(iterator, outdated))
    is_unseen = loader_iterators.is_stream(parts) and loader_iterators.stream_of(parts) is None
    if is_unseen and not (place["is_idle"] or place["is_over"]):
        # The stream's place is in a worker or in a library, so its pass is gone through again.
        now = loader_iterators.place_of(iterator) if is_alike else None
        if not (now and now["seed"] == place["seed"] and now["given"] <= place["given"]):
            remake(is_empty=False)
        behind = place["given"] - loader_iterators.place_of(iterator)["given"]
        collections.deque(itertools.islice(iterator, behind), maxlen=0)
        return
    if not is_alike or is_unseen:
        remake(is_empty=True)
    loader_iterators.set_waiting_batches(iterator, parts.get(WAITING, ()), place["given"])
    loader_iterators.set_parts(iterator, parts)
    if "workers" in place:
        worker_randomness.put_workers_back(iterator, place["workers"], may_load=not loader_iterators.is_stream(parts))
