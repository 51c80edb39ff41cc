"""The process of a config's `job`: calls the function, or makes and runs the class, with the config's settings."""

import contextlib
import importlib
import inspect
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from busrun.launch.plan import JobCall
from busrun.notices import ERROR, say
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import unknown
from busrun.protocol.settings import LAUNCH_VARIABLE, LaunchNote
from busrun.trainer.evaluator import Evaluator
from busrun.trainer.trainer import Trainer


def find_function(call: JobCall) -> Callable[..., object]:
    place = f"{call.config}: workers.{call.worker}.job"
    module_name, _, name = call.job.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        # A module that the job itself fails to import deserves its traceback.
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"{place}: there is no module {error.name!r}, installed or beside the config.") from None
    function = getattr(module, name, None)
    if inspect.isclass(function) and not _is_job(function):
        raise UsageError(f"{place}: {name} is a class, but not a subclass of busrun.Trainer or busrun.Evaluator.")
    if not _is_job(function):
        jobs = [key for key, each in vars(module).items() if _is_job(each) and not key.startswith("_")]
        raise UsageError(f"{place}: {unknown('function or class', name, jobs)}")
    return function


def _is_job(value: object) -> TypeGuard[Callable[..., object]]:
    return inspect.isfunction(value) or (inspect.isclass(value) and issubclass(value, Trainer | Evaluator))


def check_settings(call: JobCall, function: Callable[..., object]) -> dict[str, Any]:
    """The keyword arguments, converted to the types that the function declares."""
    parameters = inspect.signature(function).parameters
    with contextlib.suppress(NameError):
        parameters = inspect.signature(function, eval_str=True).parameters
    named = {key: each for key, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    keywords = {}
    for table, settings in (("settings", call.shared), (f"workers.{call.worker}.settings", call.own)):
        for key, value in settings.items():
            if key not in named and not takes_any:
                raise UsageError(f"{call.config}: [{table}]: for {call.job}, {unknown('key', key, named)}")
            try:
                keywords[key] = _convert(value, named[key].annotation) if key in named else value
            except ValidationError as error:
                raise UsageError(f"{call.config}: {table}.{key}: {_first_problem(error)}, not {value!r}.") from None
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in keywords:
            raise UsageError(f"{call.config}: [workers.{call.worker}.settings]: {call.job} needs the key {key!r}.")
    return keywords


def _convert(value: object, annotation: Any) -> object:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return TypeAdapter(annotation).validate_python(value)
    except PydanticUserError:
        return value


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join([*map(str, problem["loc"]), problem["msg"]])


def main() -> None:
    call = JobCall.from_json(sys.argv.pop())
    sys.path.insert(0, str(Path(call.config).absolute().parent))
    try:
        function = find_function(call)
        note = LaunchNote.from_json(os.environ[LAUNCH_VARIABLE])
        source = inspect.getsourcefile(inspect.unwrap(function))
        os.environ[LAUNCH_VARIABLE] = note.replace(source=source).to_json()
        made = function(**check_settings(call, function))
        if inspect.isclass(function) and isinstance(made, Trainer | Evaluator):
            made.run()
            if made.outcome is None:
                # It has interrupted itself, and writes its checkpoint at the exit.
                sys.exit(128 + signal.SIGTERM)
    except BusrunError as error:
        say(f"{ERROR}{error}")
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
