"""Each call in a script with the loops around it, and the ways to it through the script's own functions. Pure."""

import ast
import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from busrun.adopting.sources import Source

Function = ast.FunctionDef | ast.AsyncFunctionDef
_MOST_WAYS, _MOST_DEPTH = 64, 12


@dataclass(frozen=True)
class Loop:
    source: Source
    node: ast.For | ast.While

    @property
    def head(self) -> str:
        node = self.node
        if isinstance(node, ast.While):
            return f"while {ast.unparse(node.test)}:"
        return f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}:"

    def __str__(self) -> str:
        return f"{self.source.path}:{self.node.lineno}"


Way = tuple[Loop, ...]
"""Outermost first."""


@dataclass(frozen=True)
class Site:
    """A call, or a mention of a function, which is as good as one."""

    source: Source
    node: ast.expr
    statement: ast.stmt
    block: Sequence[ast.stmt]
    """That the statement is in."""
    loops: Way
    function: Function | None

    @property
    def targets(self) -> list[ast.expr]:
        """What its result is assigned to."""
        statement = self.statement
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is not self.node:
            return []
        return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def last_name(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


class Outline:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.script = sources[0]
        self.calls: list[Site] = []
        self.loops: list[tuple[Loop, Site]] = []
        self._mentions: dict[str, list[Site]] = collections.defaultdict(list)
        self._classes: dict[Function, str] = {}
        self._ways: dict[Function, list[Way]] = {}
        for source in sources:
            self._read_block(source, source.tree.body, (), None)

    def ways_to(self, site: Site, through: tuple[Function, ...] = ()) -> list[Way]:
        """From the script's top. There are none to a function that nothing calls."""
        function = site.function
        if function is None:
            return [site.loops] if site.source is self.script else []
        if function in through or len(through) > _MOST_DEPTH:
            return []
        if function not in self._ways:
            ways = (way for caller in self._callers(function) for way in self.ways_to(caller, (*through, function)))
            self._ways[function] = list(dict.fromkeys(ways))[:_MOST_WAYS]
        return [(*way, *site.loops) for way in self._ways[function]]

    def _callers(self, function: Function) -> Iterator[Site]:
        name, is_method = function.name, function in self._classes
        name = self._classes[function] if is_method and name in ("__init__", "__call__") else name
        for site in self._mentions[name]:
            is_attribute = isinstance(site.node, ast.Attribute)
            if is_method and name == function.name and not is_attribute:
                continue
            # `model.train()` and `optimizer.step()` are torch's, though the script may have a function of that name.
            if not (
                is_attribute and name in ("train", "step", "eval", "backward") and self._is_torchs(site, is_method)
            ):
                yield site

    def _is_torchs(self, site: Site, is_method: bool) -> bool:
        assert isinstance(site.node, ast.Attribute)
        owner = last_name(site.node.value).lower()
        is_named_so = any(each in owner for each in ("model", "net", "opt", "sched", "scaler", "env", "loss"))
        is_module = any(
            isinstance(each, ast.alias) and owner == (each.asname or each.name).rpartition(".")[2].lower()
            for each in ast.walk(site.source.tree)
        )
        return is_named_so or not (is_method or is_module)

    def _read_block(self, source: Source, block: Sequence[ast.stmt], loops: Way, function: Function | None) -> None:
        for statement in block:
            self._read_statement(Site(source, ast.Constant(None), statement, block, loops, function))

    def _read_statement(self, at: Site) -> None:
        statement, source = at.statement, at.source
        if isinstance(statement, Function):
            self._read_block(source, statement.body, (), statement)
            return
        if isinstance(statement, ast.ClassDef):
            self._classes |= {each: statement.name for each in statement.body if isinstance(each, ast.FunctionDef)}
        inner = at.loops
        if isinstance(statement, ast.For | ast.While):
            inner = (*at.loops, Loop(source, statement))
            self.loops.append((inner[-1], at))
        for name, value in ast.iter_fields(statement):
            parts = value if isinstance(value, list) else [value]
            if parts and isinstance(parts[0], ast.stmt):
                self._read_block(source, parts, inner if name == "body" else at.loops, at.function)
                continue
            for part in (each for each in parts if isinstance(each, ast.AST)):
                if isinstance(part, ast.ExceptHandler | ast.match_case):
                    self._read_block(source, part.body, at.loops, at.function)
                else:
                    self._read_expression(part, at)

    def _read_expression(self, expression: ast.AST, at: Site) -> None:
        for node in ast.walk(expression):
            if isinstance(node, ast.Call | ast.Name | ast.Attribute):
                site = Site(at.source, node, at.statement, at.block, at.loops, at.function)
                if isinstance(node, ast.Call):
                    self.calls.append(site)
                elif isinstance(node.ctx, ast.Load):
                    self._mentions[last_name(node)].append(site)
