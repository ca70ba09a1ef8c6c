"""Replaces `return`, `break` and `continue` with flags, since a traced region has only one way out.

A jump sets flags, and what follows it runs under a `Guard`. While the flags are Python bools the guards are
decided while tracing, so code whose conditions are all static behaves exactly as Python.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from flydsl.dsl.rewrite import syntax
from flydsl.dsl.rewrite.syntax import FLAG, LOOPS, RESULT, Guard

_RETURNED = f"{FLAG}returned"


class _Flags(NamedTuple):
    skip: str  # the rest of this iteration is skipped
    stop: str  # there is no further iteration


def _reaches(statements: Iterable[ast.stmt], kinds: tuple[type, ...]) -> bool:
    """Whether a jump of these kinds can leave these statements."""
    for statement in statements:
        if isinstance(statement, kinds):
            return True
        if isinstance(statement, LOOPS):
            if _reaches(statement.orelse, kinds) or (ast.Return in kinds and _reaches(statement.body, (ast.Return,))):
                return True
        elif any(_reaches(block, kinds) for block in syntax.blocks(statement)):
            return True
    return False


def _returns_from_region(statements: Iterable[ast.stmt]) -> bool:
    for statement in statements:
        if isinstance(statement, LOOPS) or (
            isinstance(statement, ast.If) and not syntax.is_constant_test(statement.test)
        ):
            if _reaches([statement], (ast.Return,)):
                return True
        elif any(map(_returns_from_region, syntax.blocks(statement))):
            return True
    return False


def _never_ends(statement: ast.stmt) -> bool:
    if not (isinstance(statement, ast.While) and isinstance(statement.test, ast.Constant) and statement.test.value):
        return False
    return not _reaches(statement.body, (ast.Break,))


def _set(names: Iterable[str], value: bool, like: ast.AST) -> list[ast.stmt]:
    return [syntax.assign(name, ast.Constant(value), like) for name in names]


def _guard(flag: str, body: list[ast.stmt]) -> ast.stmt:
    return syntax.placed(Guard(syntax.load(flag), body, []), body[0])


class _Lowering:
    def __init__(self, lowers_returns: bool) -> None:
        self.returns: tuple[type, ...] = (ast.Return,) if lowers_returns else ()
        self.loops: list[_Flags] = []
        self.stops: dict[ast.AST, str] = {}
        self.numbers = itertools.count()

    def _skip(self) -> str:
        return self.loops[-1].skip if self.loops else _RETURNED

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            jumps = _reaches([statement], (ast.Break, ast.Continue, *self.returns))
            lowered += self.statement(statement)
            if jumps and position + 1 < len(statements):
                return [*lowered, _guard(self._skip(), self.block(statements[position + 1 :]))]
        return lowered

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Continue):
            return _set([self.loops[-1].skip], True, node)
        if isinstance(node, ast.Break):
            return _set(self.loops[-1], True, node)
        if isinstance(node, ast.Return) and self.returns:
            flags = [_RETURNED, *itertools.chain(*self.loops)]
            return [syntax.assign(RESULT, node.value or ast.Constant(None), node), *_set(flags, True, node)]
        if isinstance(node, LOOPS):
            return self.loop(node)
        body_jumps = isinstance(node, ast.Try) and _reaches(node.body, (ast.Break, ast.Continue, *self.returns))
        for block in syntax.blocks(node):
            block[:] = self.block(block)
        if body_jumps and isinstance(node, ast.Try) and node.orelse:
            node.orelse = [_guard(self._skip(), node.orelse)]
        return [node]

    def loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        if isinstance(node, ast.While) and any(isinstance(part, ast.NamedExpr) for part in ast.walk(node.test)):
            # What the test binds must be visible in the body, so the test moves there.
            leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [*node.orelse, syntax.placed(ast.Break(), node)], [])
            if not syntax.is_constant_test(node.test):
                node.test, node.body, node.orelse = ast.Constant(True), [syntax.placed(leave, node), *node.body], []
        number = next(self.numbers)
        flags = _Flags(f"{FLAG}skip{number}", f"{FLAG}stop{number}")
        stops = _reaches(node.body, (ast.Break, *self.returns))
        skips = stops or _reaches(node.body, (ast.Continue,))
        self.loops.append(flags)
        node.body = _set([flags.skip] * skips, False, node) + self.block(node.body)
        self.loops.pop()
        after, node.orelse = self.block(node.orelse), []
        if not stops:
            return [node, *after]
        self.stops[node] = flags.stop
        return [*_set([flags.stop], False, node), node, *([_guard(flags.stop, after)] if after else [])]


def lower_jumps(function: ast.FunctionDef) -> dict[ast.AST, str]:
    """Rewrites `function` in place. Returns the flag that stops each loop that can be left early."""
    lowering, last = _Lowering(_returns_from_region(function.body)), function.body[-1]
    if not lowering.returns:
        function.body = lowering.block(function.body)
        return lowering.stops
    if not (isinstance(last, ast.Return) or _never_ends(last)):
        function.body.append(syntax.placed(ast.Return(None), last))
    start, end = _set([_RETURNED], False, function), syntax.placed(ast.Return(syntax.load(RESULT)), last)
    function.body = [*start, *lowering.block(function.body), end]
    return lowering.stops
