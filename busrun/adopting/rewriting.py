"""Making the edits with LibCST, which keeps every other byte of a file."""

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from busrun.adopting.loops import Wrapper
from busrun.adopting.sources import Source
from busrun.protocol.errors import UsageError

Statements = list[cst.BaseStatement]


@dataclass
class Edits:
    """Of one file. Places are nodes of its tree."""

    imports: list[str] = field(default_factory=list)
    loops: dict[ast.AST, Wrapper] = field(default_factory=dict)
    after: dict[ast.AST, str] = field(default_factory=dict)
    """A line of code to follow a statement."""
    callbacks: dict[ast.AST, str] = field(default_factory=dict)
    """The code of one to add to a call."""
    listed: list[ast.AST] = field(default_factory=list)
    """Calls of generators, whose items are to go into a list comprehension."""


def rewrite(source: Source, edits: Edits) -> bytes:
    try:
        module = cst.parse_module(source.content)
    except (cst.ParserSyntaxError, RecursionError) as error:
        raise UsageError(f"LibCST cannot rewrite {source.path}: {error}. Make the edits by hand.") from None
    changed = MetadataWrapper(module).visit(_Rewriter(source, edits, module))
    needs_count = any(isinstance(node, ast.While) and each == "epochs" for node, each in edits.loops.items())
    places = (*edits.loops, *edits.after, *edits.callbacks, *edits.listed)
    first_line = min(getattr(each, "lineno", 0) for each in places)
    return _with_imports(changed, source, first_line, [*["itertools"] * needs_count, *edits.imports]).bytes


class _Rewriter(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, source: Source, edits: Edits, module: cst.Module) -> None:
        self._edits, self._module, self._lines = edits, module, module.code.encode().splitlines()
        is_read = any(
            isinstance(each, ast.Name) and each.id == "_" and isinstance(each.ctx, ast.Load)
            for each in ast.walk(source.tree)
        )
        self._unused = "_pass" if is_read else "_"

    def leave_For(self, original_node: cst.For, updated_node: cst.For) -> cst.For:
        if (wrapper := self._wrapper_of(original_node)) is None:
            return updated_node
        iterable = updated_node.iter
        if isinstance(iterable, cst.Tuple) and not iterable.lpar:
            iterable = iterable.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        call = cst.Call(cst.parse_expression(f"busrun.{wrapper}"), [cst.Arg(iterable)])
        # As in `for x in(items)`.
        space = (
            updated_node.whitespace_after_in
            if not updated_node.whitespace_after_in.empty
            else cst.SimpleWhitespace(" ")
        )
        return updated_node.with_changes(iter=call, whitespace_after_in=space)

    def leave_While(self, original_node: cst.While, updated_node: cst.While) -> cst.BaseStatement:
        if (wrapper := self._wrapper_of(original_node)) is None:
            return updated_node
        test, body = updated_node.test, updated_node.body
        if self._module.code_for_node(test).strip("() ") not in ("True", "1"):
            body = body if isinstance(body, cst.IndentedBlock) else _as_block(body)
            stop = cst.If(_negated(test), cst.IndentedBlock([cst.SimpleStatementLine([cst.Break()])]))
            body = body.with_changes(body=[stop, *body.body])
        iterable = cst.parse_expression("busrun.steps()" if wrapper == "steps" else "busrun.epochs(itertools.count())")
        return cst.For(cst.Name(self._unused), iterable, body, leading_lines=updated_node.leading_lines)

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        if any(self._is_at(original_node, place, to_its_end=True) for place in self._edits.listed):
            return cst.ListComp(cst.Name("each"), cst.CompFor(cst.Name("each"), updated_node))
        for place, code in self._edits.callbacks.items():
            if self._is_at(original_node, place, to_its_end=True):
                return _with_callback(updated_node, code)
        return updated_node

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        return updated_node.with_changes(body=self._with_lines(original_node.body, updated_node.body))

    def leave_Module(self, original_node: cst.Module, updated_node: cst.Module) -> cst.Module:
        return updated_node.with_changes(body=self._with_lines(original_node.body, updated_node.body))

    def leave_SimpleStatementSuite(
        self, original_node: cst.SimpleStatementSuite, updated_node: cst.SimpleStatementSuite
    ) -> cst.BaseSuite:
        """A body on the line of its `for` or `if`."""
        body = self._with_added(original_node.body, updated_node.body, len(original_node.body))
        return updated_node.with_changes(body=body)

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine:
        """What follows a semicolon may delete the loss, or run the trainer. Only the last gets a new line after it."""
        body = self._with_added(original_node.body, updated_node.body, len(original_node.body) - 1)
        return updated_node.with_changes(body=body)

    def _with_added(
        self, originals: Sequence[cst.CSTNode], parts: Sequence[cst.BaseSmallStatement], count: int
    ) -> list[cst.BaseSmallStatement]:
        """After the first `count` of a line's parts."""
        body: list[cst.BaseSmallStatement] = []
        for original, part in zip(originals[:count], parts, strict=False):
            body += [part, *(line.body[0] for line in self._added(original))]
        return [*body, *parts[count:]]

    def _with_lines(self, originals: Sequence[cst.CSTNode], statements: Sequence[cst.BaseStatement]) -> Statements:
        lines: Statements = []
        for original, statement in zip(originals, statements, strict=True):
            last = original.body[-1] if isinstance(original, cst.SimpleStatementLine) else original
            lines += [statement, *self._added(last)]
        return lines

    def _added(self, statement: cst.CSTNode) -> list[cst.SimpleStatementLine]:
        codes = [code for place, code in self._edits.after.items() if self._is_at(statement, place)]
        return [cst.ensure_type(cst.parse_statement(each), cst.SimpleStatementLine) for each in codes]

    def _wrapper_of(self, loop: cst.CSTNode) -> Wrapper | None:
        return next((each for place, each in self._edits.loops.items() if self._is_at(loop, place)), None)

    def _is_at(self, node: cst.CSTNode, place: ast.AST, to_its_end: bool = False) -> bool:
        where = self.get_metadata(PositionProvider, node)
        line, offset = (getattr(place, f"{'end_' * to_its_end}{each}") for each in ("lineno", "col_offset"))
        own = where.end if to_its_end else where.start
        # Python counts a line's bytes, and LibCST its characters.
        return bool(own.line == line and own.column == len(self._lines[line - 1][:offset].decode()))


def _as_block(suite: cst.BaseSuite) -> cst.IndentedBlock:
    suite = cst.ensure_type(suite, cst.SimpleStatementSuite)
    return cst.IndentedBlock([cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)])


def _negated(test: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not) and not test.lpar:
        return test.expression
    needs_brackets = isinstance(test, cst.BooleanOperation | cst.IfExp | cst.NamedExpr | cst.Lambda) and not test.lpar
    test = test.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if needs_brackets else test
    return cst.UnaryOperation(cst.Not(cst.SimpleWhitespace(" ")), test)


def _with_imports(module: cst.Module, source: Source, first_line: int, names: list[str]) -> cst.Module:
    earlier = [each for each in source.tree.body if each.lineno < first_line]
    imports = [each for node in earlier if isinstance(node, ast.Import) for each in node.names]
    missing = [each for each in names if not any(one.name == each and one.asname is None for one in imports)]

    def is_import(statement: cst.CSTNode) -> bool:
        is_line = isinstance(statement, cst.SimpleStatementLine)
        return is_line and all(isinstance(each, cst.Import | cst.ImportFrom) for each in statement.body)  # type: ignore[attr-defined]

    # After the first run of them. What comes before that may set the path or the environment.
    body, place = list(module.body), int(module.get_docstring() is not None)
    first = next((index for index, each in enumerate(body) if is_import(each)), None)
    if first is not None and not any("busrun" in module.code_for_node(each) for each in body[:first]):
        place = next((index for index in range(first, len(body)) if not is_import(body[index])), len(body))
    body[place:place] = [cst.parse_statement(f"import {each}") for each in missing]
    return module.with_changes(body=body)


def _with_callback(call: cst.Call, code: str) -> cst.Call:
    """For a call whose callbacks are spelled out, if it has any."""
    added = cst.Element(cst.parse_expression(code))
    given = next((each for each in call.args if each.keyword and each.keyword.value == "callbacks"), None)
    if given is None:
        equal = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        argument = cst.Arg(cst.List([added]), cst.Name("callbacks"), equal)
        return call.with_changes(args=_appended(call.args, argument, call.whitespace_before_args))
    if isinstance(value := given.value, cst.List | cst.Tuple):
        opening = value.lbracket if isinstance(value, cst.List) else value.lpar[-1]
        more = value.with_changes(elements=_appended(value.elements, added, opening.whitespace_after))
    else:
        more = cst.List([added])
    return call.with_changes(args=[each.with_changes(value=more) if each is given else each for each in call.args])


def _appended(items: Sequence[cst.CSTNode], added: cst.CSTNode, opening: cst.CSTNode) -> list[cst.CSTNode]:
    """On a line of its own, if each has one."""
    if not items:
        return [added]
    *others, last = items
    comma, closing = getattr(last, "comma", None), getattr(last, "whitespace_after_arg", None)
    if not isinstance(comma, cst.Comma):
        # What follows the last argument then follows the new one.
        if isinstance(last, cst.Arg):
            last, added = (
                last.with_changes(whitespace_after_arg=cst.SimpleWhitespace("")),
                added.with_changes(whitespace_after_arg=closing),
            )
        return [*others, last, added]
    after = comma.whitespace_after
    if not isinstance(opening, cst.ParenthesizedWhitespace):
        return [*others, last.with_changes(comma=cst.MaybeSentinel.DEFAULT), added.with_changes(comma=comma)]
    own_line = dataclasses.replace(
        opening, first_line=getattr(after, "first_line", cst.TrailingWhitespace()), empty_lines=()
    )
    tail = (
        dataclasses.replace(after, first_line=cst.TrailingWhitespace())
        if isinstance(after, cst.ParenthesizedWhitespace)
        else after
    )
    return [
        *others,
        last.with_changes(comma=cst.Comma(whitespace_after=own_line)),
        added.with_changes(comma=cst.Comma(whitespace_after=tail)),
    ]
