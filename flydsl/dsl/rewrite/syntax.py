"""Questions about syntax trees that several passes ask."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

PREFIX = "_fly_"  # of every name that the rewriter adds
RUNTIME = f"{PREFIX}runtime"
RESULT = f"{PREFIX}result"
FLAG = f"{PREFIX}flag_"

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
SCOPES = (*FUNCTIONS, ast.ClassDef)
LOOPS = (ast.For, ast.While)


class Guard(ast.If):
    """An `if` that runs its body unless the flag in `test` is set."""


def last_name(node: ast.AST) -> str | None:
    """For a call, the last name of what is called: `const_expr` for `fx.const_expr(x)`."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def is_constant_test(node: ast.expr) -> bool:
    return last_name(node) == "const_expr"


def has_init(loop: ast.AST) -> bool:
    """Whether this is `for i, state in range(..., init=[...])`."""
    if not (isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) and last_name(loop.iter) == "range"):
        return False
    return any(keyword.arg == "init" for keyword in loop.iter.keywords)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, except the insides of functions and classes, and comprehensions' targets."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements directly inside a compound statement of this function."""
    if isinstance(statement, SCOPES):
        return
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for field in ("body", "orelse", "finalbody"):
            if block := getattr(owner, field, None):
                yield block


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
    return names


def read(node: ast.AST) -> set[str]:
    """The names whose values `node`, or a function defined in it, may read."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names: set[str] = set().union(*map(read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    elif isinstance(node, ast.Nonlocal):
        names.update(node.names)
    elif isinstance(node, FUNCTIONS):
        names -= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        if not isinstance(node, ast.Lambda):
            names -= assigned(node.body) - declared_outside(node)
        names |= read(node.args)
    elif generators := getattr(node, "generators", None):
        names = names - assigned(generator.target for generator in generators) | read(generators[0].iter)
    return names


def declared_outside(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    statements = [node for node in own_nodes(function.body) if isinstance(node, ast.Nonlocal | ast.Global)]
    return {name for statement in statements for name in statement.names}


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr, like: ast.AST) -> ast.stmt:
    return placed(ast.Assign([ast.Name(name, ast.Store())], value), like)


def placed(statement: ast.stmt, like: ast.AST) -> ast.stmt:
    """Puts a new statement on the first line of `like`, which is the line that its errors will name."""
    statement.lineno = statement.end_lineno = like.lineno  # type: ignore[attr-defined]
    statement.col_offset = statement.end_col_offset = like.col_offset  # type: ignore[attr-defined]
    return statement
