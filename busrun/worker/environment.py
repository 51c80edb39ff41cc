"""Which variables of the environment a script's own source reads, and which of those it computes with."""

import ast
import linecache
import re
from collections.abc import Collection, Iterator, Sequence

from busrun.found.syntax import name_called, nodes_of

OF_THE_PROCESS = re.compile(
    r"(BUSRUN|SLURM|TORCHELASTIC|MASTER|CUDA)_\w+|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|PATH|HOME|PWD|_"
)
_QUOTED = re.compile(r"""(environ(?:\[|\.get\()\s*|getenv\(\s*)?["'](\w+)["']""")
# Of a variable, a function or an argument: it is about when the script stops or what it says, and not about its steps.
_WAITS_OR_TELLS = re.compile(
    r"(\w*_)?(sleep|wait|delay|pause|hours|minutes|seconds|alarm|kill|exit|crash|stop|fail|die|preempt|chaos|"
    r"time(?!step|_?weight))\w*|\w*time(r|_\w*left)?|print|log|write",
    re.IGNORECASE,
)
_CLOCKS, _DRAWS = ("time", "monotonic", "perf_counter"), ("random", "rand", "uniform")


def names_quoted(files: Sequence[str], only_read: bool = False) -> set[str]:
    """Any word in quotes may be one that a function of the script's own looks up, unless it is `only_read` there."""
    found = (each for file in files for each in _QUOTED.findall("".join(linecache.getlines(file))))
    return {name for reading, name in found if (reading or not only_read) and not OF_THE_PROCESS.fullmatch(name)}


def computed_with(variables: Collection[str], files: Sequence[str]) -> set[str]:
    """As `loss + ALPHA * penalty`. One that is only compared with, as a step to stop at, may differ at a restart."""
    variables = {each for each in variables if not _WAITS_OR_TELLS.fullmatch(each)}
    if not variables:
        return set()
    # A project may have hundreds of files, and each takes milliseconds to parse.
    texts, names = {file: "".join(linecache.getlines(file)) for file in files}, "|".join(variables)
    conversion = re.compile(rf"""\b(?:int|float)\([^"']{{0,80}}["']({names})["']""")
    converted = {name for text in texts.values() for name in conversion.findall(text)}
    mention = re.compile(rf"\b({'|'.join(converted)})\b", re.IGNORECASE)
    nodes = [each for file in files if converted and mention.search(texts[file]) for each in nodes_of(file)]
    parents = {child: each for each in nodes for child in ast.iter_child_nodes(each)}
    found = set()
    for number in (each for each in nodes if name_called(each) in ("int", "float")):
        if named := {each.value for each in ast.walk(number) if isinstance(each, ast.Constant)} & variables:
            uses = [number, *_uses_of(_names_given(parents.get(number)), nodes)]
            if any(_is_computed_with(each, parents, name_called(number) == "float") for each in uses):
                found |= {str(each) for each in named}
    return found


def _names_given(statement: ast.AST | None) -> set[str | None]:
    if isinstance(statement, ast.AnnAssign):
        return {_name_of(statement.target)}
    return set(map(_name_of, statement.targets)) if isinstance(statement, ast.Assign) else set()


def _uses_of(names: set[str | None], nodes: list[ast.AST]) -> Iterator[ast.AST]:
    loaded = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Load))
    return (each for each in loaded if _name_of(each) in names - {None})


def _name_of(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _may_stop(statement: ast.AST | None) -> bool:
    inside = list(ast.walk(statement)) if statement else []
    return any(isinstance(each, ast.Raise) or _WAITS_OR_TELLS.fullmatch(name_called(each) or "") for each in inside)


def _is_computed_with(use: ast.AST, parents: dict[ast.AST, ast.AST], is_float: bool) -> bool:
    """A whole number that is merely passed on, or added to, is as likely to be such a step."""
    around, node = [], parents.get(use)
    while node and not isinstance(node, ast.stmt):
        around.append(node)
        node = parents.get(node)
    words = [name_called(each) or getattr(each, "arg", None) or "" for each in around]
    beside = {name_called(each) for each in ast.walk(around[-1])} if around else set()
    if any(map(_WAITS_OR_TELLS.fullmatch, words)) or not beside.isdisjoint(_CLOCKS):
        return False
    if any(isinstance(each, ast.Compare | ast.JoinedStr) for each in around):
        # As a probability.
        return is_float and not beside.isdisjoint(_DRAWS) and not _may_stop(node)
    nearest = around[0] if around else node
    if isinstance(nearest, ast.BinOp | ast.AugAssign):
        return is_float or isinstance(nearest.op, ast.Mult | ast.Div | ast.Pow)
    return is_float and isinstance(nearest, ast.Call | ast.keyword)
