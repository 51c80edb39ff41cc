"""How this process was started, in as much detail as it takes to start a fork of it, and with no secret."""

import multiprocessing
import os
import re
import sys
from pathlib import Path

from busrun.checkpoint.forks import CommandLine, checksum_of
from busrun.protocol.names import is_secret
from busrun.worker.environment import names_quoted
from busrun.worker.origin import config_files, main_module, own_files, script_file
from busrun.worker.worker import Worker

_CHANGE_THE_BITS = re.compile(r"(OMP|MKL)_NUM_THREADS|PYTHONPATH|PYTHONHASHSEED|CUBLAS_WORKSPACE_CONFIG")
_URL_WITH_PASSWORD = re.compile(r"://.*@")


def command_line_of(worker: Worker) -> CommandLine:
    script, launch = script_file(), worker.options.launch
    arguments, directory = _as_given(script) if script else ([], None)
    files = [Path(each).absolute() for each in own_files(script, None) if Path(each).is_file()]
    named = names_quoted([str(each) for each in files])
    variables = {
        key: value
        for key, value in os.environ.items()
        if (key in named or f"env.{key}" in launch.config or _CHANGE_THE_BITS.fullmatch(key))
        and not (is_secret(key) or _URL_WITH_PASSWORD.search(value))
    }
    files += [Path(path).absolute() for path, _ in config_files(arguments)]
    is_launched = worker.ranks.size > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    settings = {key: each for key, each in launch.settings.items() if key != "mirror"}
    return CommandLine(
        command=[sys.executable, *arguments] if script else [],
        directory=directory or launch.directory or str(Path.cwd()),
        variables=variables,
        ranks=worker.ranks.size if is_launched and not multiprocessing.parent_process() else None,
        note=launch.replace(token=None, followers=[], fork=None, settings=settings),
        sources={str(each): checksum_of(each) for each in files},
        earlier_stages=list(worker.options.earlier_stages),
    )


def _as_given(script: Path) -> tuple[list[str], str | None]:
    """Python's arguments and, where they tell, its working directory. The script may have changed both since."""
    main, given = vars(sys.modules["__main__"]), sys.orig_argv[1:]
    module = main_module()
    if module and module in given:
        return given, None
    for word in () if module else given:
        # Python has put its working directory before a relative path.
        if main["__file__"] == word or main["__file__"].endswith(f"/{word}"):
            return given, main["__file__"].removesuffix(word).rstrip("/") or None
    # A child of multiprocessing's.
    return [*(["-m", module] if module else [str(script.absolute())]), *sys.argv[1:]], None
