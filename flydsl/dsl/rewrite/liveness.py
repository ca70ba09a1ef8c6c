"""Which variables are read again. Only those pass through a run-time statement, so scratch names may change type."""

from __future__ import annotations

import ast

from flydsl.dsl.rewrite import syntax

_SIMPLE_BINDINGS = (ast.Assign, ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


class Liveness:
    """`live[statement]` holds the names that may be read after an `if`, or after any iteration of a loop.

    `captured` holds the names that nested functions read, which can happen at any time.
    """

    def __init__(self, function: ast.FunctionDef, stops: dict[ast.AST, str]) -> None:
        self._stops = stops
        self._always = syntax.declared_outside(function)
        self.live: dict[ast.AST, set[str]] = {}
        deferred = [n for n in syntax.own_nodes(function.body) if isinstance(n, (*syntax.SCOPES, ast.GeneratorExp))]
        self.captured: set[str] = set().union(*map(syntax.read, deferred))
        self._exposed: dict[ast.AST, set[str]] = {}
        self._block(function.body, set())

    def _block(self, statements: list[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(statements):
            live = self._statement(statement, live)
        return live

    def _statement(self, node: ast.stmt, live: set[str]) -> set[str]:
        """The names live before `node`, given those live after it."""
        if isinstance(node, ast.If):
            self.live[node] = live | self._always
            return syntax.read(node.test) | self._block(node.body, live) | self._block(node.orelse, live)
        if isinstance(node, syntax.LOOPS):
            return self._loop(node, live)
        if isinstance(node, ast.With):
            targets = syntax.assigned(item.optional_vars for item in node.items if item.optional_vars)
            return (self._block(node.body, live) - targets).union(*map(syntax.read, node.items))
        reads = syntax.read(node)
        for block in syntax.blocks(node):  # `try` and `match` can go many ways
            self._block(block, live | reads)
        if isinstance(node, _SIMPLE_BINDINGS) or (isinstance(node, ast.AnnAssign) and node.value):
            return live - syntax.assigned(getattr(node, "targets", [node])) | reads
        return live | reads

    def _loop(self, node: ast.For | ast.While, live: set[str]) -> set[str]:
        if node not in self._exposed:
            exposed = self._block(node.body, set())
            if isinstance(node, ast.For):
                exposed = exposed - syntax.assigned([node.target]) | syntax.read(node.target)
            else:
                exposed = exposed | syntax.read(node.test)
            self._exposed[node] = exposed | ({self._stops[node]} if node in self._stops else set())
        at_head = live | self._exposed[node]
        self.live[node] = at_head | self._always
        self._block(node.body, at_head)
        return at_head | syntax.read(node.iter) if isinstance(node, ast.For) else at_head
