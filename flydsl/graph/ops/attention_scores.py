"""Builds the function that an attention node applies to its scores, and tells its masks from its arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from flydsl import dtypes
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ops.elementwise import apply, where
from flydsl.graph.ops.manipulation import broadcast_to, reshape
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.passes.rewriter import constant_of
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import upper_bound

_RECOMPUTABLE = ("constant", "size", "iota", "elementwise", "gather", *VIEWS)
_DEEPEST = 48  # of the nodes that are taken in behind one value
_GAINS = (1e-20, 1e20)


def copy_node(graph: Graph, node: Node, operands: Sequence[Tensor]) -> Tensor:
    (result,) = node.results
    copy = graph.emit(node.op, operands, result.shape, result.dtype, **node.attrs)
    copy.value.node.location = node.location
    return copy


def replay(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Adds a nested function's nodes to the graph of `inputs`."""
    known = dict(zip(function.inputs, inputs, strict=True))
    for node in function.nodes:
        if node.op != "input":
            known[node.results[0]] = copy_node(inputs[0].graph, node, [known[x] for x in node.operands])
    return [known[output.value] for output in function.outputs]


def from_positions(nodes: Iterable[Node]) -> set[Value]:
    """The values that are computed from positions and numbers alone."""
    found: set[Value] = set()
    for node in nodes:
        if node.op in _RECOMPUTABLE and found.issuperset(node.operands):
            found.add(node.results[0])
    return found


class Scores:
    """A nested graph over `shape`, whose first input is `product` and whose others stand for `captured` values.

    Masks and what comes from positions are computed inside it, so that they need no memory and tiles can be skipped.
    Other floats are too only if `takes_floats`, which would hide them from a later gradient.
    """

    def __init__(self, shape: Shape, positional: set[Value], *, takes_floats: bool = False) -> None:
        self.shape, self.graph = shape, Graph("modify")
        self.product = self.graph.input("product", shape, dtypes.float32)
        self.captured: list[Value] = []
        self._positional, self._takes_floats = positional, takes_floats
        self._inner: dict[Value, Tensor] = {}

    def inner(self, value: Value, depth: int = 0) -> Tensor:
        """What stands for a value of the outer graph."""
        if value not in self._inner:
            if depth < _DEEPEST and self._is_recomputed(value):
                operands = [self.inner(x, depth + 1) for x in value.node.operands]
                self._inner[value] = copy_node(self.graph, value.node, operands)
            else:
                self._inner[value] = self.graph.input(f"captured{len(self.captured)}", value.shape, value.dtype)
                self.captured.append(value)
        return self._inner[value]

    def _is_recomputed(self, value: Value) -> bool:
        if value.named or value.node.op not in _RECOMPUTABLE:
            return False
        is_large = value.node.op in VIEWS or upper_bound(math.prod(value.shape)) >= upper_bound(
            math.prod(self.shape[2:])
        )
        return value in self._positional or (is_large and (self._takes_floats or not value.dtype.is_float))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, outputs: Sequence[Tensor], *, custom_rules: bool = False
    ) -> list[Tensor]:
        """Adds the node, for `outputs` (score, keep, slope) of the nested graph."""
        for output in outputs:
            self.graph.output(broadcast_to(output, self.shape))
        plain = simplify_nested(self.graph.function)
        with Graph("modify") as graph:
            inputs = [graph.input(x.name, x.shape, x.dtype) for x in plain.inputs]
            score, keep, slope = replay(plain, inputs)
            score, gain, masks = _Splitter(graph, inputs[0]).split(score)
            for output in (score, functools.reduce(Tensor.__and__, masks, keep), slope):
                graph.output(output)
        attrs = {"modify": simplify_nested(graph.function), "gain": gain, "custom_rules": custom_rules}
        rows = self.shape[:3]
        types = [(shape, dtypes.float32) for shape in ((*rows, v.shape[3]), rows, rows)]
        node = q.graph.emit_node("attention", [q, k, v, *(Tensor(q.graph, x) for x in self.captured)], types, attrs)
        return [Tensor(q.graph, result) for result in node.results]


class _Splitter:
    def __init__(self, graph: Graph, product: Tensor) -> None:
        self.graph, self.scored = graph, {product.value}
        for node in graph.nodes_since(0):
            if self.scored.intersection(node.operands):
                self.scored.update(node.results)

    def split(self, x: Tensor) -> tuple[Tensor, float, list[Tensor]]:
        """(score, gain, masks), where x is gain * score if all the masks hold, and else -inf."""
        name, operands = operation(x.value.node), [Tensor(self.graph, each) for each in x.value.node.operands]
        scored = [each for each in operands if each.value in self.scored]
        if len(scored) != 1:
            return x, 1.0, []
        (inner,), others = scored, [each for each in operands if each.value not in self.scored]
        number = constant_of(others[-1].value) if others else None
        if name == "reshape":
            score, gain, masks = self.split(inner)
            return reshape(score, x.shape), gain, [reshape(mask, x.shape) for mask in masks]
        if name == "where" and number == -math.inf and inner is not operands[0]:
            score, gain, masks = self.split(inner)
            return score, gain, [*masks, operands[0] if inner is operands[1] else ~operands[0]]
        if number and (name == "mul" or (name == "div" and inner is operands[0])):
            score, gain, masks = self.split(inner)
            gain = gain * number if name == "mul" else gain / number
            if _GAINS[0] < gain < _GAINS[1]:
                return score, gain, masks
        if name == "add":
            score, gain, masks = self.split(inner)
            masks += [others[0] != -math.inf] if _selects_infinity(others[0].value) else []
            return (score + others[0] if gain == 1 else apply("fma", score, gain, others[0])), 1.0, masks
        return x, 1.0, []


def _selects_infinity(value: Value) -> bool:
    while operation(value.node) in (*VIEWS, "cast"):
        (value,) = value.node.operands
    return operation(value.node) == "where" and -math.inf in map(constant_of, value.node.operands[1:])


def log_sum_exp(attended: Sequence[Tensor]) -> Tensor:
    _, row_max, total = attended
    return row_max * row_max.value.node.attrs["gain"] + apply("log", total)


def with_empty_rows(attended: Sequence[Tensor], number: float) -> Tensor:
    """The result, with `number` in the rows that have no weight."""
    mean, _, total = attended
    return where(broadcast_to(reshape(total, (*total.shape, 1)), mean.shape) == 0, number, mean)


def is_plain(modify: Function) -> bool:
    """Whether the score is the product itself."""
    return modify.outputs[0].value is modify.inputs[0]


def is_causal(modify: Function) -> bool:
    """Whether the mask is `query >= key` and nothing else."""
    node = modify.outputs[1].value.node
    axes = [x.node.attrs["axis"] for x in node.operands if x.node.op == "iota"]
    return operation(node) == "ge" and axes == [2, 3]


def is_masked(modify: Function) -> bool:
    return constant_of(modify.outputs[1].value) is not True
