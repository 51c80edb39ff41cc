"""Which functions run at each event, in each mode."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, get_args

from busrun.protocol.errors import UsageError
from busrun.protocol.names import listing, unknown

Mode = Literal["train", "fine_tune", "evaluate"]
Hook = Callable[[Any], object]
Modes = Mode | Iterable[Mode] | None
Method = TypeVar("Method", bound=Callable[..., object])

_FRAME = ("fit_start", "epoch_start", "batch_start", "batch_end", "epoch_end", "fit_end")
_LEARNING = ("regularizer", "backward", "update")
_CONTROL = ("interrupt", "resume", "terminate")
# Their methods do the work of a step, and so serve in every mode that has no method of its own.
_WORK = ("forward", *_LEARNING)
_EXPOSED = "_busrun_exposed"


def expose(method: Method) -> Method:
    """Mark a method of a Trainer or an Evaluator as one that `busrun call` may run."""
    setattr(method, _EXPOSED, True)
    return method


def exposed_names(kind: type) -> set[str]:
    # An override of an exposed method stays exposed.
    return {name for base in kind.__mro__ for name, each in vars(base).items() if getattr(each, _EXPOSED, None) is True}


class Hooks:
    def __init__(self, kind: type, main: Mode) -> None:
        """`kind` is the class whose `on_` methods come first."""
        self._main = main
        self._own: dict[tuple[Mode, str], Hook] = {}
        self.table: dict[Mode, dict[str, tuple[Hook, ...]]] = {}
        """Tuples, so that a hook can change the hooks of its own event."""
        self._idle: set[Hook] = set()
        valid = set()
        for mode in get_args(Mode) if main == "train" else (main,):
            self.table[mode] = {}
            for event in (*_FRAME, "forward", *(_LEARNING * (mode != "evaluate")), *(_CONTROL * (mode == main))):
                names = [f"on_{mode}_{event}"] * (mode != main) + [f"on_{event}"] * (mode == main or event in _WORK)
                valid.update(names)
                self.table[mode][event] = ()
                if method := next((getattr(kind, name) for name in names if hasattr(kind, name)), None):
                    self._own[mode, event] = method
                    self.table[mode][event] = (method,)
        for name in dir(kind):
            if name.startswith("on_") and name not in valid and callable(getattr(kind, name)):
                short = {f"on_{event}" for event in self.table[main]}
                raise UsageError(f"{kind.__name__}: {unknown('hook', name, valid if name.count('_') > 2 else short)}")
        self.busy = {mode: dict(events) for mode, events in self.table.items()}
        """The table without the methods that do nothing: with cold caches, each call costs a step a microsecond."""

    def skip(self, *idle: Hook) -> None:
        self._idle.update(idle)
        self._refresh()

    def add(self, event: str, hook: Hook, mode: Modes) -> None:
        _check_callable(hook)
        for each in self._modes(event, self._main if mode is None else mode):
            self.table[each][event] += (hook,)
        self._refresh()

    def replace(self, event: str, old: Hook | None, new: Hook | None, mode: Modes) -> None:
        """`old` is by default the class's own method. With no `new`, it is removed."""
        if new is not None:
            _check_callable(new)
        found = False
        for each in self._modes(event, mode):
            hooks, own = self.table[each][event], self._own.get((each, event))
            is_own = old is None or getattr(old, "__func__", old) is own
            if is_own and mode is None and own is not self._own.get((self._main, event)):
                continue
            if (wanted := own if is_own else old) in hooks:
                found, place = True, hooks.index(wanted)
                self.table[each][event] = (*hooks[:place], *filter(None, [new]), *hooks[place + 1 :])
                if is_own and new:
                    self._own[each, event] = new
        self._refresh()
        if not found:
            present = {_name(hook) for each in self._modes(event, mode) for hook in self.table[each][event]}
            missing = "no method of its class" if old is None else f"no hook {_name(old)}"
            raise UsageError(f"{event} has {missing}. Its hooks are: {listing(present) or 'none'}.")

    def _refresh(self) -> None:
        idle = set(map(id, self._idle))
        for mode, events in self.table.items():
            self.busy[mode].update(
                {event: tuple(each for each in hooks if id(each) not in idle) for event, hooks in events.items()}
            )

    def _modes(self, event: str, mode: Modes) -> list[Mode]:
        """By default all that have the event, the main one last."""
        if mode is None:
            modes = [each for each in reversed(self.table) if event in self.table[each]] or [self._main]
        else:
            modes = [mode] if isinstance(mode, str) else list(mode)
        for each in modes:
            if each not in self.table:
                raise UsageError(unknown("mode", str(each), self.table))
            if event not in self.table[each]:
                raise UsageError(unknown("hook", str(event), self.table[each]))
        return modes


def _check_callable(hook: object) -> None:
    if not callable(hook):
        raise UsageError(f"a hook is a function that takes the trainer or evaluator, not {hook!r}.")


def _name(hook: Hook) -> str:
    return getattr(hook, "__name__", repr(hook))
