"""A script and the modules beside it that it imports, parsed and never run."""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from busrun.protocol.errors import UsageError

MOST_BYTES = 2 * 2**20
_MOST_MODULES = 200


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    content: bytes
    tree: ast.Module


def read_sources(script: Path) -> list[Source]:
    """The script comes first."""
    if script.suffix.lower() == ".ipynb":
        raise UsageError(f"{script} is a notebook. Wrap its loops by hand, in busrun.epochs and busrun.batches.")
    sources, seen = [_read(script)], {script.resolve()}
    for source in sources:
        for path in _imported_by(source, script.parent):
            if path.resolve() not in seen and len(sources) < _MOST_MODULES:
                seen.add(path.resolve())
                try:
                    sources.append(_read(path))
                except UsageError:
                    continue
    return sources


def _read(path: Path) -> Source:
    try:
        if not path.is_file() and path.exists():
            raise UsageError(f"{path} is not a file. Name the script that trains.")
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} has over {MOST_BYTES // 2**20} MiB, which is too large for a script.")
        content = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):
            return Source(path, content, ast.parse(content, str(path)))
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        cause = "it is UTF-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else getattr(error, "msg", repr(error))
        raise UsageError(f"Python cannot read {path}{line}: {cause}. Mend that, or save it as UTF-8.") from None


def _imported_by(source: Source, home: Path) -> Iterator[Path]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Import):
            base, names = home, [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = source.path.parent.joinpath(*[".."] * (node.level - 1)) if node.level else home
            names = [node.module or "", *(f"{node.module or ''}.{each.name}" for each in node.names)]
        else:
            continue
        for name in (each for each in names if each.partition(".")[0] != "busrun"):
            stem = base.joinpath(*name.split("."))
            yield from (each for each in (Path(f"{stem}.py"), stem / "__init__.py") if each.is_file())
