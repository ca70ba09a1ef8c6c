"""Copies a graph node by node, letting rules replace each one, and sharing equal nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.graph.ir.core import Combiner, Function, Node, Number, Output, Shape, Value
from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.graph.ir.nodes import keeps_name, make_node, operation
from flydsl.graph.ir.rounding import round_number
from flydsl.graph.printer import format_function

# A rule sees a node that is not yet in the graph, and returns what to use in its place, or None.
Rule = Callable[["Rewriter", Node], Value | Sequence[Value] | None]


def producer(value: Value, *operations: str) -> Node | None:
    """The node that made `value`, if it is one of `operations`. No rule looks through a value that the user named."""
    return value.node if not value.named and operation(value.node) in operations else None


def constant_of(value: Value) -> Number | None:
    node = producer(value, "constant")
    return node.attrs["value"] if node else None


class Rewriter:
    """`rules` is keyed by op, by scalar function, and by "*" for every node."""

    def __init__(self, source: Function, rules: Mapping[str, Sequence[Rule]]) -> None:
        self.source = source
        self.function = Function(source.name, rewrites=list(source.rewrites))
        self.new: dict[Value, Value] = {}
        self.location: Location | None = None
        self._origin: Node | None = None
        self._rules = rules
        self._known: dict[Hashable, Node] = {}

    def run(self, replace: Callable[[Node], Value | Sequence[Value] | None] | None = None) -> Function:
        """`replace` may stand in for the copying of a node of the source."""
        for node in self.source.nodes:
            self.location, self._origin = node.location, node
            replacement = replace(node) if replace else None
            results = (replacement,) if isinstance(replacement, Value) else replacement or self._copy(node)
            for old, value in zip(node.results, results, strict=True):
                self.new[old] = self._renamed(value, old) if keeps_name(old) else value
        self.function.inputs = [self.new[value] for value in self.source.inputs]
        self.function.outputs = [
            Output(self.new[output.value], output.strides, output.into and self.new[output.into])
            for output in self.source.outputs
        ]
        return self.function

    def note(self, rewrite: str) -> None:
        """Records a rewrite that moves a rounding."""
        if rewrite not in self.function.rewrites:
            self.function.rewrites.append(rewrite)

    def emit(self, op: str, operands: Sequence[Value], shape: Shape, dtype: DType, /, **attrs: Any) -> Value:
        return self._add(make_node(op, operands, attrs, [(shape, dtype)], self.location, self._origin))[0]

    def constant(self, value: Number, like: Value) -> Value:
        return self.emit("constant", (), like.shape, like.dtype, value=round_number(value, like.dtype))

    def apply(self, function: str, *operands: Value, dtype: DType | None = None) -> Value:
        dtype = dtype or FUNCTIONS[function].result_dtype(operands[-1].dtype)
        return self.emit("elementwise", operands, operands[0].shape, dtype, function=function)

    def _copy(self, node: Node) -> Sequence[Value]:
        operands = [self.new[operand] for operand in node.operands]
        types = [(value.shape, value.dtype) for value in node.results]
        return self._add(make_node(node.op, operands, dict(node.attrs), types, node.location, node))

    def _add(self, node: Node) -> Sequence[Value]:
        for selector in dict.fromkeys(("*", node.op, operation(node))):
            for rule in self._rules.get(selector, ()):
                if (replacement := rule(self, node)) is not None:
                    return (replacement,) if isinstance(replacement, Value) else replacement
        known = self._known.setdefault(_key(node), node)
        if known is node:
            self.function.nodes.append(node)
        return known.results

    def _renamed(self, value: Value, old: Value) -> Value:
        if old.node.op != "input" and keeps_name(value):
            # One value cannot have two names, so the second goes on a view of it.
            view = make_node("reshape", (value,), {}, [(value.shape, value.dtype)], self.location)
            self.function.nodes.append(view)
            value = view.results[0]
        value.name, value.named = old.name, old.named
        return value


def _key(node: Node) -> Hashable:
    if node.op in ("kernel_call", "loop"):
        return node  # two launches may differ, through atomics or arguments that only look alike
    commutes = node.op == "elementwise" and FUNCTIONS[operation(node)].commutative
    operands = frozenset(node.operands) if commutes else node.operands
    attrs = tuple((name, _attribute_key(value)) for name, value in sorted(node.attrs.items()))
    return node.op, operands, attrs, node.results[0].shape, node.results[0].dtype


def _attribute_key(value: Any) -> Hashable:
    if callable(value):
        return id(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Function):
        return format_function(value)
    if isinstance(value, Combiner):
        return value.builtin or format_function(value.body), repr(value.identity), value.commutative
    return repr(value)  # which tells -0.0 from 0.0, and finds NaN equal to itself
