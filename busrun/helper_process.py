"""Starting one of busrun's own modules beside a script."""

import sys
from pathlib import Path


def helper_command(module: str, *arguments: object) -> list[str]:
    """It calls the module's `main`."""
    # The script may have found busrun by a path of its own, and its folder may hide a library's module.
    program = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", program, *map(str, (Path(__file__).parents[1], *arguments))]
