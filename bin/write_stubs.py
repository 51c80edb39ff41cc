"""Writes the signatures of the methods that `Bus` gets from declarations, for type checkers and editors."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

from busrun.bus import Bus
from busrun.protocol.arguments import PLAIN

PATH = Path(__file__).parents[1] / "busrun" / "client" / "typed.pyi"
_HEAD = """\
# Written by bin/write_stubs.py, from busrun/protocol/arguments.py.

from busrun.client.commands import Target
from busrun.protocol.snapshot import Snapshot

class PlainCommands:
"""


def stubs() -> str:
    source = _HEAD
    for method in (getattr(Bus, kind.spec.name) for kind in PLAIN):
        signature = re.sub(r"(?<=target: )[^,]+", "Target", str(inspect.signature(method)))
        signature = signature.replace("busrun.protocol.snapshot.", "")
        source += f'    def {method.__name__}{signature}:\n        """{method.__doc__}"""\n'
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(PATH)]
    return subprocess.run(ruff, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    PATH.write_text(stubs())
