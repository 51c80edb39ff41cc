"""From the events of a Chrome trace to the parts of a step. Each moment goes to one part. Pure."""

import bisect
import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from busrun.protocol.profiles import PARTS, Part

STEP, DATA, FORWARD = "busrun step ", "busrun data", "busrun forward"
"""The names of busrun's own spans. A step's ends with its number."""

_BY_NAME: tuple[tuple[tuple[str, ...], Part], ...] = (
    ((DATA, "enumerate(DataLoader)#"), "data"),
    (("gloo:", "nccl:", "c10d::", "_c10d_functional::", "record_param_comms"), "communication"),
    (("autograd::engine::evaluate_function",), "backward"),
    ((FORWARD, "DistributedDataParallel.forward", "Torch-Compiled Region", "CompiledFunction"), "forward"),
    (("Optimizer.",), "optimizer"),
)
# A data set's transforms are modules too, a backward pass may make its forward pass again, and so may an optimizer.
_PRECEDENCE: tuple[Part, ...] = ("data", "backward", "forward", "optimizer")
_ON_DEVICE = frozenset({"kernel", "gpu_memcpy", "gpu_memset"})
_ON_HOST = frozenset({"cpu_op", "user_annotation"})
_OPERATION, _COUNTED, _DEVICE = "operation", "counted", "device "

Event = Mapping[str, Any]


class Span(NamedTuple):
    start: float
    end: float
    kind: str


def seconds_by_part(trace: Iterable[Event], steps: set[str]) -> dict[Part, float]:
    """In all, over the spans of those names."""
    events = [each for each in trace if each.get("ph") == "X"]
    on_host = [each for each in events if each.get("cat") in _ON_HOST]
    spans = [_span(each, _COUNTED) for each in on_host if each["name"] in steps] + _host_spans(on_host)
    on_device = [each for each in events if each.get("cat") in _ON_DEVICE]
    spans += _device_spans(on_device, on_host, list(_timeline(spans))) if on_device else []
    totals = dict.fromkeys(PARTS, 0.0)
    for start, end, part, is_counted in _timeline(spans):
        totals[part] += (end - start) * is_counted / 1e6
    return totals


def _span(event: Event, kind: str) -> Span:
    return Span(event["ts"], event["ts"] + event["dur"], kind)


def _host_spans(events: Sequence[Event]) -> list[Span]:
    named = [
        (each, next((part for names, part in _BY_NAME if each["name"].startswith(names)), None)) for each in events
    ]
    spans = [_span(each, part) for each, part in named if part and part != "optimizer"]
    operations = sorted((each for each, _ in named if each["name"].startswith("aten::")), key=lambda each: each["ts"])
    # A loss, or a model that is no module. Of the operations with one number, the last has made the graph's node.
    undone = {_sequence_number(each) for each, part in named if part == "backward"} - {None}
    made = {_sequence_number(each): each for each in operations if _sequence_number(each) in undone}
    spans += [_span(each, "forward") for each in made.values()]
    # Lightning and LBFGS run the whole training step inside the optimizer's.
    passes = sorted(each.end for each in spans if each.kind in ("forward", "backward"))
    for update in (_span(each, part) for each, part in named if part == "optimizer"):
        last = bisect.bisect(passes, update.end)
        spans.append(update._replace(start=max([update.start, *passes[max(last - 1, 0) : last]])))
    return spans + [_span(each, _OPERATION) for each in operations]


def _sequence_number(event: Event) -> int | None:
    number: int | None = event.get("args", {}).get("Sequence number")
    return number


def _device_spans(
    events: Sequence[Event], on_host: Sequence[Event], timeline: Sequence[tuple[float, float, Part, bool]]
) -> list[Span]:
    """A kernel runs long after its launch, and belongs to the part that launched it."""
    launches: dict[Any, float] = {each.get("args", {}).get("External id"): each["ts"] for each in on_host}
    starts = [each[0] for each in timeline]

    def part_of(event: Event) -> Part:
        if event["name"].lower().startswith("nccl"):
            return "communication"
        launched = launches.get(event.get("args", {}).get("External id", -1)) or float(event["ts"])
        return timeline[place - 1][2] if (place := bisect.bisect(starts, launched)) else "other"

    return [_span(each, _DEVICE + part_of(each)) for each in events]


def _timeline(spans: Sequence[Span]) -> Iterator[tuple[float, float, Part, bool]]:
    edges = sorted((time, change, kind) for start, end, kind in spans for time, change in ((start, 1), (end, -1)))
    active: collections.Counter[str] = collections.Counter()
    before = 0.0
    for time, change, kind in edges:
        if time > before:
            yield before, time, _part_of(active), active[_COUNTED] > 0
        active[kind] += change
        before = time


def _part_of(active: Mapping[str, int]) -> Part:
    """Communication counts only while nothing is computed beside it."""
    for part in (*_PRECEDENCE, "other", "communication"):
        if active[_DEVICE + part] > 0:
            return part
    if active["communication"] > 0 and not (active[_OPERATION] > 0 or active["data"] > 0):
        return "communication"
    return next((part for part in _PRECEDENCE if active[part] > 0), "other")
