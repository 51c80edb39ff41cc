"""What a worker does: a state and an event go in, and a state and effects come out. No I/O, threads or clocks.

An event is offered to each of the state's six parts, and the first row that fits a part moves it. An event among a
row's effects is offered next.
"""

import signal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from busrun.protocol import arguments as commands
from busrun.protocol.lifecycle import State as Standing
from busrun.worker import states as s
from busrun.worker.requests import RankRequests


class Row(NamedTuple):
    source: type | tuple[type, ...]
    event: type[s.Event]
    target: type
    build: Callable[[Any, Any], tuple[Any, ...]] = lambda _part, _event: ()
    """The target's fields."""
    effects: Callable[[Any, Any], Sequence[s.Effect | s.Event]] = lambda _part, _event: ()
    when: Callable[[Any, Any], bool] = lambda _part, _event: True


def _same(part: Any, _event: s.Event) -> tuple[Any, ...]:
    return structs.astuple(part)


def _cut_short(pace: s.Stepping, event: s.Hold | s.Release | s.StopStepping) -> list[s.Effect]:
    return [s.Refuse(pace.command, steps_made(pace, event.step, f"came {event.cause}"))]


def _and_command(way: Any, event: s.GoBack | s.Drop) -> tuple[Any, ...]:
    return ((*getattr(way, "commands", ()), *filter(None, [event.command])),)


def _other_tasks(part: s.Free | s.Busy, kind: s.TaskKind) -> tuple[s.Task, ...]:
    return tuple(each for each in tasks_in(part) if each.kind != kind)


def _answer_task(busy: s.Busy, event: s.EndTask) -> list[s.Effect]:
    waiting = [each.command for each in busy.tasks if each.kind == event.kind and each.command]
    return [s.Refuse(each, event.refusal, event.fate) if event.refusal else s.Acknowledge(each) for each in waiting]


def _hold_after(life: s.Finishing, event: s.EndFailed) -> list[s.Effect | s.Event]:
    effects: list[s.Effect | s.Event] = [*hold_for(event.error, event.remedy, event.step)]
    if command := life.ending.command:
        other_way = ", or terminate with no checkpoint" if life.ending.keeps == "checkpoint" else ""
        effects.append(s.Refuse(command, f"{event.error}. It holds; {event.remedy.lower()} and try again{other_way}."))
    return effects


def _refuse_end(life: s.Finishing, event: s.Refused) -> list[s.Effect]:
    assert life.ending.command
    return [s.Refuse(life.ending.command, event.reason)]


def hold_for(error: str, remedy: str, step: int) -> tuple[s.Hold, s.Say]:
    reason = f"{error}. {remedy}, then resume"
    return s.Hold(reason, "a failed checkpoint", step, replaces=True), s.Say(f"{reason}.")


_GOING_ON, _ANY_WAY = (s.Live, s.Blocked), (s.Forward, s.GoingBack, s.Back)

# fmt: off
TABLE: dict[str, tuple[Row, ...]] = {
    "pace": (
        Row(s.Running, s.Hold, s.Held, lambda _, e: (e.reason,)),
        Row(s.Running, s.MakeSteps, s.Stepping, lambda _, e: (e.command, e.by, e.step, e.step + e.count)),
        Row(s.Stepping, s.StepsMade, s.Held, lambda p, _: (f"it made the steps that {p.by} asked for",),
            lambda p, _: [s.Acknowledge(p.command)]),
        Row(s.Stepping, s.Hold, s.Held, lambda _, e: (e.reason,), _cut_short),
        Row(s.Stepping, s.Release, s.Running, effects=_cut_short),
        Row(s.Stepping, s.StopStepping, s.Running, effects=_cut_short),
        Row(s.Held, s.Hold, s.Held, lambda p, e: (e.reason,) if e.replaces else _same(p, e)),
        Row(s.Held, s.StopStepping, s.Held, _same),
        Row((s.Running, s.Held), s.Release, s.Running),
        Row(s.Running, s.StopStepping, s.Running),
    ),
    "loop": (
        Row((s.Looping, s.Waiting), s.Wait, s.Waiting, lambda _, e: (e.obstacle,)),
        Row(s.Waiting, s.GoOn, s.Looping),
        Row((s.Looping, s.Waiting), s.Park, s.Parked, lambda _, e: (e.reason,)),
        Row(s.Parked, s.Unpark, s.Looping),
    ),
    "work": (
        Row(s.Idle, s.Begin, s.Applying, lambda _, e: (e.command,), lambda _, e: [s.Apply(e.command)]),
        Row(s.Idle, s.ScriptAsks, s.Idle, effects=lambda _, e: [s.ServeScript(e.command)]),
        Row(s.Applying, s.Applied, s.Idle, effects=lambda w, e: [s.Acknowledge(w.command, e.result)]),
        Row(s.Applying, s.Deferred, s.Idle),
        Row(s.Applying, s.Refused, s.Idle, effects=lambda w, e: [s.Refuse(w.command, e.reason)]),
        Row(s.Applying, s.Changed, s.Saving, lambda w, e: (w.command, e.result, e.change),
            lambda _, e: [s.SaveChange(e.change)]),
        Row(s.Saving, s.ChangeSaved, s.Idle, effects=lambda w, _: [s.Acknowledge(w.command, w.result)]),
        Row(s.Saving, s.Refused, s.Idle, effects=lambda w, e: [s.UndoChange(w.change, w.command, e.reason)]),
    ),
    "way": (
        Row(_ANY_WAY, s.GoBack, s.GoingBack, lambda w, e: (*_and_command(w, e), e.checkpoint)),
        Row(s.GoingBack, s.Arrived, s.Back, lambda w, _: (w.commands,), when=lambda w, _: bool(w.commands)),
        Row(s.GoingBack, s.Arrived, s.Forward),
        Row(s.GoingBack, s.GiveUp, s.Forward),
        Row((s.Forward, s.Dropping), s.Drop, s.Dropping, _and_command),
        Row((s.Back, s.Dropping), s.Settled, s.Forward, effects=lambda w, _: [*map(s.Acknowledge, w.commands)]),
    ),
    "task": (
        Row((s.Free, s.Busy), s.BeginTask, s.Busy, lambda t, e: ((*_other_tasks(t, e.task.kind), e.task),)),
        Row(s.Busy, s.EndTask, s.Busy, lambda t, e: (_other_tasks(t, e.kind),), _answer_task,
            when=lambda t, e: bool(_other_tasks(t, e.kind))),
        Row(s.Busy, s.EndTask, s.Free, effects=_answer_task),
    ),
    "life": (
        Row(_GOING_ON, s.End, s.Finishing, lambda life, e: (e.ending, isinstance(life, s.Blocked)),
            lambda _, e: [s.SaveEnding(e.ending)]),
        Row(s.Finishing, s.EndSaved, s.Ended, lambda _, e: (e.ending,)),
        # A preempted process has no time to wait for room.
        Row(s.Finishing, s.EndFailed, s.Ended,
            lambda f, e: (s.Ending("preempted", f"{f.ending.reason}, and {e.error}"),),
            lambda _, e: [s.Say(f"{e.error}. A restart continues from the checkpoint before.")],
            when=lambda f, _: f.ending.state == "preempted"),
        Row(s.Finishing, s.EndFailed, s.Ended, lambda f, _: (f.ending,), lambda _, e: [s.Say(f"{e.error}.")],
            when=lambda _, e: not (e.can_hold or e.is_wanted)),
        Row(s.Finishing, s.EndFailed, s.Live, effects=lambda _, e: [s.Fail(e.error)], when=lambda _, e: not e.can_hold),
        Row(s.Finishing, s.EndFailed, s.Live, effects=_hold_after,
            when=lambda f, _: f.ending.command is not None and not f.was_blocked),
        Row(s.Finishing, s.EndFailed, s.Blocked, effects=_hold_after),
        Row(s.Finishing, s.Refused, s.Blocked, effects=_refuse_end, when=lambda f, _: f.was_blocked),
        Row(s.Finishing, s.Refused, s.Live, effects=_refuse_end),
        Row(s.Blocked, s.Release, s.Live),
        Row(s.Ended, s.Reopen, s.Live, when=lambda life, _: life.ending.state == "completed"),
        Row(s.Ended, s.Exit, s.Ended, lambda life, e: (e.ending._replace(command=life.ending.command),)),
        Row((*_GOING_ON, s.Finishing), s.Exit, s.Ended, lambda _, e: (e.ending,)),
    ),
}
# fmt: on

_ROWS_FOR = {
    kind: [(name, rows) for name, table in TABLE.items() if (rows := [row for row in table if row.event is kind])]
    for kind in s.Event.__subclasses__()
}


def advance(state: s.State, event: s.Event) -> tuple[s.State, list[s.Effect]]:
    moved, caused = {}, list[s.Effect | s.Event]()
    for name, rows in _ROWS_FOR[type(event)]:
        part = getattr(state, name)
        for row in rows:
            if isinstance(part, row.source) and row.when(part, event):
                moved[name] = row.target(*row.build(part, event))
                caused += row.effects(part, event)
                break
    if not moved:
        raise RuntimeError(f"{event} cannot happen to a worker that is {describe(state)}")
    state, effects = state._replace(**moved), []
    for each in caused:
        state, more = advance(state, each) if isinstance(each, s.Event) else (state, [each])
        effects += more
    return state, effects


def next_event(state: s.State, requests: RankRequests) -> s.Event | None:
    """The most pressing thing that the ranks have agreed on. With none, it is a command's turn."""
    if isinstance(state.pace, s.Stepping) and requests.has_stepped:
        return s.StepsMade()
    if requests.command or requests.has_requests:
        return s.ScriptAsks(requests.command)
    if requests.end is not None and isinstance(state.life, s.Live):
        return s.End(s.Ending("terminated", requests.end))
    if requests.signal or requests.leave:
        return s.End(s.Ending("preempted", requests.leave or f"it got {signal.Signals(requests.signal or 0).name}"))
    return None


def standing(state: s.State, will_park: str | None = None) -> tuple[Standing, str | None]:
    """What its snapshot says. It `will_park` before its next step if its script has asked for that."""
    pace, loop = state.pace, state.loop
    if isinstance(pace, s.Held):
        is_parked = isinstance(loop, s.Parked)
        return "interrupted", f"{pace.reason}, and its script has yet to call run() again" if is_parked else pace.reason
    if reason := loop.reason if isinstance(loop, s.Parked) else will_park:
        return "interrupted", f"{reason}. Commands wait until its script calls run() again"
    return ("waiting", loop.obstacle) if isinstance(loop, s.Waiting) else ("running", activity(state))


def wait_for(state: s.State, obstacle: str | None) -> s.Wait | s.GoOn | None:
    """The event for what rank 0 has found in the way, if that is news."""
    if obstacle == (state.loop.obstacle if isinstance(state.loop, s.Waiting) else None):
        return None
    return s.GoOn() if obstacle is None else s.Wait(obstacle)


def tasks_in(part: s.Free | s.Busy) -> tuple[s.Task, ...]:
    return part.tasks if isinstance(part, s.Busy) else ()


def activity(state: s.State) -> str | None:
    return next((each.doing for each in reversed(tasks_in(state.task)) if each.doing), None)


def may_begin(state: s.State, command: commands.Arguments) -> bool:
    """Otherwise it waits in the queue. On the way to where a task wants the loop, only a way out may."""
    if isinstance(state.task, s.Busy) and any(each.kind != "recover" for each in state.task.tasks):
        is_held = isinstance(state.pace, s.Held)
        return isinstance(command, commands.Terminate) or (is_held and isinstance(command, commands.Resume))
    return not (isinstance(command, commands.Step) and isinstance(state.pace, s.Stepping))


def last_answers(state: s.State, step: int) -> dict[str, str | None]:
    """For a worker that has ended: each command that is open, with why it is refused if it is."""
    assert isinstance(state.life, s.Ended)
    ending, pace = state.life.ending, state.pace
    answers: dict[str, str | None] = {ending.command: None} if ending.command else {}
    if isinstance(pace, s.Stepping):
        answers[pace.command] = None if step >= pace.last else steps_made(pace, step, f"ended as {ending.state}")
    return answers


def steps_made(pace: s.Stepping, step: int, then: str) -> str:
    return f"it made {step - pace.first} of the {pace.last - pace.first} steps, and then {then}"


def describe(state: s.State) -> str:
    kinds = " and ".join(each.kind for each in tasks_in(state.task))
    return ", ".join(f"Busy with {kinds}" if isinstance(part, s.Busy) else type(part).__name__ for part in state)


def diagram() -> str:
    """The table in Mermaid, as docs/architecture.md has it. Rows that change nothing are left out."""
    lines = ["stateDiagram-v2"]
    for name, rows in TABLE.items():
        arrows: dict[tuple[str, str], list[str]] = {}
        for row in rows:
            for source in row.source if isinstance(row.source, tuple) else (row.source,):
                if source is not row.target:
                    arrows.setdefault((source.__name__, row.target.__name__), []).append(row.event.__name__)
        lines += [f"  state {name} {{", f"    [*] --> {type(getattr(s.State(), name)).__name__}"]
        lines += [f"    {one} --> {other}: {', '.join(dict.fromkeys(each))}" for (one, other), each in arrows.items()]
        lines.append("  }")
    return "\n".join(lines)
