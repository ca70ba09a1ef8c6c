"""Finds a dot, elementwise changes, a softmax and a second dot, and makes one attention node of them.

The scores are no longer rounded to the operands' dtype, and the weights are rounded before they are normalised.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.graph.ir.attention_nodes import DTYPES, MAX_FEATURES
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ops.attention_scores import Scores, from_positions, with_empty_rows
from flydsl.graph.ops.manipulation import permute_dims, reshape
from flydsl.graph.ops.promotion import astype
from flydsl.graph.passes.rewriter import producer
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import is_dynamic

_MOST_CHANGES = 64


class _NoMatchError(Exception):
    pass


def _is_reshape(node: Node) -> bool:
    """So is a transpose that moves only axes of extent 1, as `torch.einsum` leaves them."""
    if node.op != "transpose":
        return node.op == "reshape"
    moved = [axis for axis in node.attrs["axes"] if node.operands[0].shape[axis] != 1]
    return moved == sorted(moved)


class _Match:
    """Walks back from the second dot. `inside` collects the nodes that the attention node replaces."""

    def __init__(self, second: Node, products: dict[Value, set[Node]]) -> None:
        self.second, self.dtype = second, second.operands[0].dtype
        self.inside: set[Node] = set()
        self.scores = self._softmax(self._bare(second.operands[0]))
        fitting = [dot for dot in products[self.scores] if dot.results[0].shape == second.operands[0].shape]
        if len(fitting) != 1 or self.scores.shape[-1] != second.operands[0].shape[2]:
            raise _NoMatchError
        (self.first,) = fitting
        self.changes = self._changes(products)
        sizes = self.first.operands[0].shape[2], second.operands[1].shape[1]
        if self.first.operands[0].dtype != self.dtype or self.dtype not in DTYPES:
            raise _NoMatchError
        if is_dynamic(*sizes) or max(sizes) > MAX_FEATURES:
            raise _NoMatchError

    def _take(self, value: Value, *operations: str) -> Sequence[Value]:
        if (node := producer(value, *operations)) is None:
            raise _NoMatchError
        self.inside.add(node)
        return node.operands

    def _is_rounding(self, value: Value) -> bool:
        cast = producer(value, "cast")
        return cast is not None and {value.dtype, cast.operands[0].dtype} == {self.dtype, dtypes.float32}

    def _bare(self, value: Value) -> Value:
        while _is_reshape(value.node) or self._is_rounding(value):
            (value,) = self._take(value, "reshape", "transpose", "cast")
        return value

    def _of_rows(self, value: Value, function: str) -> Value:
        """What `value` reduces along the last axis with `function`, and then spreads along it again."""
        (kept,) = self._take(self._bare(value), "broadcast")
        reduced = self._bare(kept)
        (x, *_), attrs = self._take(reduced, "reduce"), reduced.node.attrs
        along_rows = tuple(attrs["axes"]) == (len(x.shape) - 1,) and kept.shape == (*x.shape[:-1], 1)
        if not along_rows or attrs["combiner"].builtin != function or x.shape != value.shape:
            raise _NoMatchError
        return x

    def _softmax(self, value: Value) -> Value:
        powers, total = self._take(value, "div")
        if self._bare(self._of_rows(total, "add")) is not self._bare(powers):
            raise _NoMatchError
        (shifted,) = self._take(self._bare(powers), "exp")
        scores, row_max = self._take(self._bare(shifted), "sub")
        if self._bare(self._of_rows(row_max, "maximum")) is not self._bare(scores) or scores.shape != value.shape:
            raise _NoMatchError
        return scores

    def _changes(self, products: dict[Value, set[Node]]) -> set[Node]:
        changes, stack = set[Node](), [self.scores]
        while stack:
            value = stack.pop()
            if value.node is self.first or value.node in changes:
                continue
            if operation(value.node) == "bitcast" or len(changes) >= _MOST_CHANGES:
                raise _NoMatchError
            stack += [x for x in self._take(value, operation(value.node)) if self.first in products[x]]
            changes.add(value.node)
        self._take(self.first.results[0], "dot")
        return changes

    def _shape(self) -> tuple[Shape, int]:
        """(batch, heads, queries, keys) as the user's scores suggest it, and the heads of the keys."""
        (layers, rows, keys), written = self.first.results[0].shape, self.scores.shape
        queries = (
            written[-2]
            if len(written) > 1 and rows % written[-2] == 0 and not is_dynamic(rows // written[-2])
            else rows
        )
        batch = written[0] if len(written) > 2 and layers % written[0] == 0 else 1
        return (batch, layers // batch * (rows // queries), queries, keys), layers // batch

    def build(self, graph: Graph, nodes: Sequence[Node], positional: set[Value]) -> Tensor:
        shape, key_heads = self._shape()
        scores = Scores(shape, positional, takes_floats=True)

        def widened(x: Tensor) -> Tensor:
            return astype(x, dtypes.float32) if x.dtype == self.dtype else x

        known = {self.first.results[0]: reshape(scores.product, self.first.results[0].shape)}
        for node in (node for node in nodes if node in self.changes):
            (result,) = node.results
            operands = [known[x] if x in known else widened(scores.inner(x)) for x in node.operands]
            dtype = dtypes.float32 if result.dtype == self.dtype else result.dtype
            op, attrs = ("reshape", {}) if _is_reshape(node) else (node.op, node.attrs)
            known[result] = scores.graph.emit(op, operands, result.shape, dtype, **attrs)

        q, k = (Tensor(graph, x) for x in self.first.operands)
        v = permute_dims(Tensor(graph, self.second.operands[1]), (0, 2, 1))
        k, v = (reshape(x, (shape[0], key_heads, *x.shape[1:])) for x in (k, v))
        outputs = [
            reshape(astype(known[self.scores], dtypes.float32), shape),
            scores.graph.constant(True, (), dtypes.bool_),
            scores.graph.constant(math.nan, (), dtypes.float32),  # gradients are taken before graphs are simplified
        ]
        # The softmax of a row of -inf is NaN, and stays so.
        return with_empty_rows(scores.attend(reshape(q, (*shape[:3], -1)), k, v, outputs), math.nan)


def recognise_attention(function: Function) -> bool:
    """Changes the function in place, leaving dead nodes in it, and says whether it found any attention."""
    products: dict[Value, set[Node]] = defaultdict(set)  # the dots that a value is an elementwise function of
    users: dict[Node, set[Node | None]] = defaultdict(set)
    for node in function.nodes:
        for x in node.operands:
            users[x.node].add(node)
        if node.op == "dot":
            products[node.results[0]] = {node}
        elif node.op == "elementwise" or _is_reshape(node):
            products[node.results[0]] = set().union(*(products[x] for x in node.operands))
    for output in function.outputs:
        users[output.value.node].add(None)

    positional, nodes, replaced = from_positions(function.nodes), [], set[Node]()
    for node in function.nodes:
        try:
            match = _Match(node, products) if node.op == "dot" else None
        except _NoMatchError:
            match = None
        # Scores that something else reads are in memory anyway.
        if match and match.first not in replaced and all(users[each] <= {node, *match.inside} for each in match.inside):
            graph = Graph()
            graph.location = node.location
            result = match.build(graph, function.nodes, positional)
            nodes += graph.nodes_since(0)
            node.op, node.operands, node.attrs = "reshape", (result.value,), {}
            replaced.add(node)
        nodes.append(node)
    function.nodes = nodes
    if replaced:
        function.rewrites.append("attention")
    return bool(replaced)
