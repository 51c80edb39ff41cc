"""An unpickler that runs no code on a file's word.

torch's `weights_only` calls whatever is on its list. This one tells apart what a file may call, what it may rebuild
from attributes, and what it may only hold as a value.
"""

import _compat_pickle
import collections
import enum
import inspect
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any, ClassVar, NoReturn

from busrun.protocol.errors import BusrunError

_CONTAINERS = (list, dict, set, collections.deque)
# Whoever takes an object for a container calls these on it.
_METHODS = frozenset(("keys", "values", "items", "get", "pop", "append", "extend", "add"))
_PLAIN: dict[int, Any] = dict(pickle._Unpickler.dispatch)
_UNUSED = (pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4)


class Refused(BusrunError):
    """Its message goes on from the name of the file. The file is not damaged, so nothing falls back or is moved."""


class AllowList:
    """This one allows nothing."""

    modules: Mapping[str, object] = sys.modules
    """Where names are looked up. Nothing is ever imported."""

    def may_call(self, function: object, arguments: Sequence[object] | None = None) -> bool:
        """With no arguments: whether there are any with which it may."""
        return False

    def takes_classes(self, function: object) -> bool:
        """Whether it may be given what the file may not hold, since it keeps none of that."""
        return False

    def may_rebuild(self, kind: object) -> bool:
        """From `__new__` and its attributes, with no call of its constructor."""
        return False

    def may_hold(self, value: object) -> bool:
        """Of what a file has by name. Whatever gets hold of such a value may call it later."""
        return False

    def is_sound(self, built: object) -> bool:
        """Once it has its state."""
        return True

    def is_shared(self, made: object) -> bool:
        """Whether a call has only looked it up, so that the rest of the process has it too."""
        return False

    def is_made_anew(self, method: object) -> bool:
        """Whether `set_state` binds it by itself, and has no use for the file's."""
        return False

    def set_state(self, target: object, state: object) -> bool:
        """For what is not safe with attributes of the file's choice. False leaves it to pickle."""
        return False


class _Named:
    """Stands for what may be called or rebuilt but not held, so that no object can be made to call it."""

    __slots__ = ("__weakref__", "target")

    def __init__(self, target: object) -> None:
        self.target = target


def name_of(value: object) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", "")
    return f"{module}.{name}" if module else name


def left_out(*_arguments: object, **_keywords: object) -> NoReturn:
    """Stands for a method that is made anew."""
    raise BusrunError("this method was left out when its checkpoint was opened")


def _is_special(kind: type, key: object) -> bool:
    """Whether it may be called while the file is loaded. A container's own methods call its private ones."""
    name = str(key)
    is_private = name.startswith("_") and inspect.isfunction(inspect.getattr_static(kind, name, None))
    return is_private or key in _METHODS or (name.startswith("__") and name != "__orig_class__")


def _unwrapped(value: Any) -> Any:
    return value.target if type(value) is _Named else value


def _refuse_as_values(values: Iterable[object]) -> None:
    for each in values:
        if type(each) is _Named:
            raise Refused(f"holds {name_of(each.target)} as a value, which is not on the allow-list")


class Unpickler(pickle._Unpickler):
    """The one written in Python, since the other's instructions cannot be overridden."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_PLAIN)
    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]

    def __init__(self, file: IO[bytes], allowed: AllowList, **keywords: Any) -> None:
        super().__init__(file, **keywords)
        self._allowed = allowed
        self._named: weakref.WeakSet[_Named] = weakref.WeakSet()
        self._made: dict[int, object] = {}
        """Only these may be changed. Anything else is shared with the rest of the process."""

    def load(self) -> Any:
        try:
            result = super().load()
        except BusrunError:
            raise
        except Exception as error:
            raise Refused(f"cannot be unpickled ({error!r:.200})") from error
        self.memo.clear()
        self._made.clear()
        # Only the result can still be keeping one alive.
        _refuse_as_values(self._named)
        return result

    def find_class(self, module: str, name: str, /) -> Any:
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        found, label = self._allowed.modules.get(module), f"{module}.{name}"[:200]
        if found is None:
            raise Refused(f"names {label}, whose module has not been imported")
        for part in name.split("."):
            # Not `getattr`, on which a lazy module imports more.
            found = inspect.getattr_static(found, part, None)
            if found is None:
                raise Refused(f"names {label}, which does not exist")
        return self._admit(found, label)

    def _admit(self, found: object, label: str) -> object:
        allowed = self._allowed
        if allowed.may_hold(found):
            return found
        if not (found is getattr or allowed.may_call(found) or allowed.may_rebuild(found)):
            raise Refused(f"names {label}, which is not on the allow-list")
        self._named.add(named := _Named(found))
        return named

    def _attribute(self, owner: object, name: str) -> object:
        """That is how pickle writes a nested class, a method, a function of torch's and some enums' members."""
        if isinstance(owner, enum.EnumType) and name in owner.__members__:
            return owner.__members__[name]
        kind, label = owner if isinstance(owner, type) else type(owner), f"{name_of(owner)}.{name:.100}"
        found = inspect.getattr_static(kind, name, None)
        if found is None or name.startswith("__"):
            raise Refused(f"looks up {label}, which is not on the allow-list")
        if self._allowed.is_made_anew(found):
            return left_out
        if isinstance(found, types.ClassMethodDescriptorType):
            return self._admit(found.__get__(None, kind), label)
        function = found.__func__ if isinstance(found, staticmethod | classmethod) else found
        is_bound = isinstance(found, classmethod) or (owner is not kind and isinstance(found, types.FunctionType))
        if is_bound and self._allowed.may_hold(function):
            return types.MethodType(function, kind if isinstance(found, classmethod) else owner)
        return self._admit(function, label)

    def _note(self, made: object) -> object:
        if not (isinstance(made, type | enum.Enum) or self._allowed.is_shared(made)):
            self._made[id(made)] = made
        return made

    def _reduce(self) -> None:
        arguments, function = self.stack.pop(), _unwrapped(self.stack.pop())
        if type(arguments) is not tuple:
            raise Refused(f"would call {name_of(function)} with no tuple of arguments")
        if function is getattr or self._allowed.takes_classes(function):
            arguments = tuple(map(_unwrapped, arguments))
        _refuse_as_values(arguments)
        if function is getattr:
            self.stack.append(self._attribute(*arguments))
        elif self._allowed.may_call(function, arguments):
            self.stack.append(self._note(function(*arguments)))
        else:
            raise Refused(f"would call {name_of(function)}, which is not on the allow-list for that")

    def _new(self, keywords: Mapping[str, object] | None = None) -> None:
        arguments, kind = self.stack.pop(), _unwrapped(self.stack.pop())
        if not (isinstance(kind, type) and type(arguments) is tuple and self._allowed.may_rebuild(kind)):
            raise Refused(f"would make a {name_of(kind)}, which is not on the allow-list for that")
        create: Any = kind.__new__
        self.stack.append(self._note(create(kind, *arguments, **(keywords or {}))))

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if id(target) not in self._made:
            self._refuse_change(target)
        if self._allowed.set_state(target, state):
            self.stack.pop()
            return
        for part in state if type(state) is tuple else [state]:
            for key, value in part.items() if isinstance(part, dict) else ():
                # As a slot, it would bring attributes in past this check.
                if key == "__dict__" and part is not state:
                    raise Refused(f"would replace the __dict__ of a {name_of(type(target))}")
                if callable(value) and _is_special(type(target), key):
                    raise Refused(f"would replace the method {key} of a {name_of(type(target))}")
        _PLAIN[pickle.BUILD[0]](self)
        if not self._allowed.is_sound(target):
            raise Refused(f"has a {name_of(type(target))} whose state is not on the allow-list")

    def _fill(self, opcode: bytes, target: object) -> None:
        if type(target) not in _CONTAINERS and id(target) not in self._made:
            self._refuse_change(target)
        _PLAIN[opcode[0]](self)

    def _refuse_change(self, target: object) -> NoReturn:
        raise Refused(f"would change {name_of(_unwrapped(target))}, which it has not made")

    def _refuse_instruction(self) -> None:
        raise Refused("has an instruction that no checkpoint needs")

    dispatch |= {
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: lambda self: self._new(self.stack.pop()),
        pickle.BUILD[0]: _build,
        pickle.APPEND[0]: lambda self: self._fill(pickle.APPEND, self.stack[-2]),
        pickle.SETITEM[0]: lambda self: self._fill(pickle.SETITEM, self.stack[-3]),
        pickle.APPENDS[0]: lambda self: self._fill(pickle.APPENDS, self.metastack[-1][-1]),
        pickle.SETITEMS[0]: lambda self: self._fill(pickle.SETITEMS, self.metastack[-1][-1]),
        pickle.ADDITEMS[0]: lambda self: self._fill(pickle.ADDITEMS, self.metastack[-1][-1]),
    }
    dispatch |= dict.fromkeys([each[0] for each in _UNUSED], _refuse_instruction)
