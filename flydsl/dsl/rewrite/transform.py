"""Wraps control flow in calls to `statements`. Bodies stay where they are, so scoping and tracebacks are Python's.

if c: A                 s = If(c, variables)
else: B         ->      if s.then(): A
                        if s.otherwise(): B
                        s.end()

for x in xs: A  ->      for x in For(xs, variables): A

while c: A      ->      s = While(variables)
                        while s.begin() and s.test(c): A
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from flydsl.dsl.rewrite import syntax
from flydsl.dsl.rewrite.jumps import lower_jumps
from flydsl.dsl.rewrite.liveness import Liveness
from flydsl.dsl.rewrite.state import ANY_KEY
from flydsl.dsl.rewrite.syntax import PREFIX, RUNTIME, Guard, load, placed
from flydsl.errors import Location, TraceError

_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update", "setdefault"}


def _call(owner: str, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), list(arguments), [])


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def _constant(value: Any) -> ast.Constant:
    return ast.Constant(value)


def _path(node: ast.expr) -> tuple[Any, ...] | None:
    """`a.b[0][i]` as ("a", "b", 0, ANY_KEY)."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if not isinstance(node, ast.Attribute | ast.Subscript) or (base := _path(node.value)) is None:
        return None
    if isinstance(node, ast.Attribute):
        return (*base, node.attr)
    return (*base, node.slice.value if isinstance(node.slice, ast.Constant) else ANY_KEY)


def _written_paths(statement: ast.stmt) -> Iterator[tuple[Any, ...]]:
    for node in syntax.own_nodes([statement]):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if path := _path(node):
                yield path
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS and (path := _path(node.value)):
            yield (*path, ANY_KEY)


def _can_defer(*nodes: ast.expr) -> bool:
    """Whether these expressions mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr | ast.Yield | ast.Await) or syntax.last_name(node) in ("super", "locals")
        for node in syntax.own_nodes(nodes)
    )


def _explicit_yield(loop: ast.For) -> ast.Assign | ast.Expr | None:
    last = loop.body[-1]
    return last if isinstance(last, ast.Assign | ast.Expr) and isinstance(last.value, ast.Yield) else None


def _is_generator(function: ast.FunctionDef) -> bool:
    nodes = list(syntax.own_nodes(function.body))
    carrying = [n for loop in nodes if syntax.has_init(loop) for n in syntax.own_nodes([loop])]
    return any(isinstance(node, ast.Yield | ast.YieldFrom) and node not in carrying for node in nodes)


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.In | ast.NotIn):
        found = _call(RUNTIME, "membership", left, right)
    elif isinstance(op, ast.Is | ast.IsNot) and isinstance(right, ast.Constant) and isinstance(right.value, bool):
        found = _call(RUNTIME, "is_truth_value", left, right)
    else:
        return ast.Compare(left, [op], [right])
    return found if isinstance(op, ast.In | ast.Is) else _call(RUNTIME, "negation", found)


class _Expressions(ast.NodeTransformer):
    """The operators that Python would decide by calling `bool`."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        can_defer = _can_defer(*node.values[1:])
        self.generic_visit(node)
        if not can_defer:
            return node
        method = "both" if isinstance(node.op, ast.And) else "either"
        return ast.copy_location(_call(RUNTIME, method, node.values[0], *map(_lambda, node.values[1:])), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return (
            ast.copy_location(_call(RUNTIME, "negation", node.operand), node) if isinstance(node.op, ast.Not) else node
        )

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        can_defer = _can_defer(node.body, node.orelse)
        self.generic_visit(node)
        if not can_defer:
            return node
        return ast.copy_location(_call(RUNTIME, "branch", node.test, _lambda(node.body), _lambda(node.orelse)), node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        can_defer = _can_defer(*node.comparators[1:])
        self.generic_visit(node)
        if len(node.ops) == 1:
            return ast.copy_location(_comparison(node.left, node.ops[0], node.comparators[0]), node)
        if not can_defer:
            return node
        tests = ast.Tuple([_lambda(_comparison(load("a"), op, load("b")), "a", "b") for op in node.ops], ast.Load())
        right, *later = node.comparators
        return ast.copy_location(_call(RUNTIME, "chain", tests, node.left, right, *map(_lambda, later)), node)

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = _constant(f"assert {ast.unparse(node.test)}")
        self.generic_visit(node)
        node.test = ast.copy_location(_call(RUNTIME, "assertion", node.test, text), node.test)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        # A lambda in a class body could not see the class's own names.
        node.body = [self.visit(part) if isinstance(part, ast.FunctionDef) else part for part in node.body]
        return node


class _Statements:
    def __init__(self, function: ast.FunctionDef, file: str) -> None:
        self.file = file
        self.stops = lower_jumps(function)
        self.liveness = Liveness(function, self.stops)
        self.numbers = itertools.count()

    def block(self, statements: list[ast.stmt], unrolled: bool) -> list[ast.stmt]:
        """`unrolled` says whether a loop over a Python iterable encloses these statements."""
        return [new for statement in statements for new in self.statement(statement, unrolled)]

    def statement(self, node: ast.stmt, unrolled: bool) -> list[ast.stmt]:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            for function in [node] if isinstance(node, ast.FunctionDef) else node.body:
                if isinstance(function, ast.FunctionDef):
                    _rewrite_statements(function, self.file)
            return [node]
        if isinstance(node, ast.If) and (isinstance(node, Guard) or not syntax.is_constant_test(node.test)):
            return self.branch(node, unrolled)
        if isinstance(node, ast.For):
            return self.for_loop(node, unrolled)
        if isinstance(node, ast.While):
            return self.while_loop(node, unrolled)
        for block in syntax.blocks(node):
            block[:] = self.block(block, unrolled)
        return [node]

    def variables(self, node: ast.If | ast.For | ast.While) -> ast.expr:
        """The lambda is never called: its closure is how the statement reaches the function's variables."""
        inside: list[ast.AST] = [*node.body, *node.orelse]
        inside += [node.target] if isinstance(node, ast.For) else [node.test] if isinstance(node, ast.While) else []
        assigned = syntax.assigned(inside)
        mentioned = sorted(assigned.union(*map(syntax.read, inside)))
        facts = (
            tuple(sorted(assigned)),
            tuple(sorted(assigned & self.liveness.live[node])),
            tuple(sorted(assigned & self.liveness.captured)),
            tuple(_written_paths(node)),
        )
        cells = _lambda(ast.Tuple([load(name) for name in mentioned], ast.Load()))
        return _call(RUNTIME, "Variables", cells, *map(_constant, facts))

    def _name(self) -> str:
        return f"{PREFIX}statement{next(self.numbers)}"

    def branch(self, node: ast.If, unrolled: bool) -> list[ast.stmt]:
        name, kind = self._name(), "Guard" if isinstance(node, Guard) else "If"
        start = syntax.assign(name, _call(RUNTIME, kind, node.test, self.variables(node)), node)
        then = ast.If(_call(name, "then"), self.block(node.body, unrolled), [])
        otherwise = ast.If(_call(name, "otherwise"), self.block(node.orelse, unrolled) or [ast.Pass()], [])
        return [start, *(placed(part, node) for part in (then, otherwise, ast.Expr(_call(name, "end"))))]

    def for_loop(self, node: ast.For, unrolled: bool) -> list[ast.stmt]:
        marker, stop = syntax.last_name(node.iter), self.stops.get(node)
        if marker != "range" and stop is None:
            node.body = self.block(node.body, unrolled or marker != "range_constexpr")
            return [node]
        name, variables, after = self._name(), self.variables(node), []
        if syntax.has_init(node):
            after = self._explicit_carry(node, name)
        iterable = node.iter
        if marker == "range" and isinstance(iterable, ast.Call):
            arguments = [iterable.func, _constant(unrolled), *iterable.args]
            iterable = ast.Call(ast.Attribute(load(RUNTIME), "range_of", ast.Load()), arguments, iterable.keywords)
        target = _constant(getattr(node.target, "id", None))
        start = syntax.assign(name, _call(RUNTIME, "For", iterable, variables, _constant(stop), target), node)
        node.iter = load(name)
        node.body = self.block(node.body, unrolled or marker not in ("range", "range_constexpr"))
        return [start, placed(node, node), *after]

    def _explicit_carry(self, loop: ast.For, name: str) -> list[ast.stmt]:
        """Turns `out = yield values` into a call in the body and an assignment after the loop."""
        last = _explicit_yield(loop)
        if last is None or not isinstance(last.value, ast.Yield):
            message = "a loop with init= must end in `out = yield [...]`, and cannot use break, continue or return"
            raise TraceError(message, location=Location(self.file, loop.lineno))
        loop.body[-1] = placed(ast.Expr(_call(name, "give", last.value.value or ast.List([], ast.Load()))), last)
        return [placed(ast.Assign(last.targets, _call(name, "given")), last)] if isinstance(last, ast.Assign) else []

    def while_loop(self, node: ast.While, unrolled: bool) -> list[ast.stmt]:
        stop, is_constant = self.stops.get(node), syntax.is_constant_test(node.test)
        if is_constant and stop is None:
            node.body = self.block(node.body, unrolled)
            return [node]
        name, variables = self._name(), self.variables(node)
        arguments = ("Unrolling", variables, _constant(stop)) if is_constant else ("While", variables)
        start = syntax.assign(name, _call(RUNTIME, *arguments), node)
        test = node.test
        if stop is not None and not is_constant:
            test = ast.BoolOp(ast.And(), [ast.UnaryOp(ast.Not(), load(stop)), test])
        node.test = ast.BoolOp(ast.And(), [_call(name, "begin"), _call(name, "test", test)])
        node.body = self.block(node.body, unrolled)
        return [start, placed(node, node)]


def _has_control_flow(statements: list[ast.stmt]) -> bool:
    """Most generated functions have none, and finding their live variables would be most of their rewriting."""
    for node in statements:
        blocks = [node.body] if isinstance(node, ast.FunctionDef | ast.ClassDef) else syntax.blocks(node)
        if isinstance(node, (ast.If, *syntax.LOOPS)) or any(map(_has_control_flow, blocks)):
            return True
    return False


def _rewrite_statements(function: ast.FunctionDef, file: str) -> None:
    if _has_control_flow(function.body) and not _is_generator(function):
        function.body = _Statements(function, file).block(function.body, unrolled=False)


def transform(function: ast.FunctionDef, file: str) -> None:
    """Rewrites `function`, with the functions defined in it, in place."""
    _rewrite_statements(function, file)
    _Expressions().visit(function)
