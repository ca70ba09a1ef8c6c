"""Gathers and scatters of one element in each row, as selections by position, which fuse with work on whole rows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.combiners import builtin_combiner
from flydsl.graph.ops.promotion import index_dtype
from flydsl.graph.passes.cleanup import finished, without_dead_code
from flydsl.graph.passes.partition import passed_axis
from flydsl.graph.passes.rewriter import Rewriter, constant_of
from flydsl.graph.passes.rules import RULES
from flydsl.sizes import same, upper_bound

PREFIX = "pick_"  # of the new values' names, so that the others keep theirs
_ALONG_ROWS = ("elementwise", *VIEWS)


def picked_axis(shape: Shape, indices: Sequence[Value]) -> int | None:
    """The one axis that has a computed index, if the others pass through in order and each row is met once."""
    passed = [
        axis if axis is not None and same(n, x.shape[axis]) else None
        for n, x in zip(shape, indices, strict=True)
        for axis in [passed_axis(x)]
    ]
    open_axes = [
        k for k, axis in enumerate(passed) if axis is None and not (same(shape[k], 1) and constant_of(indices[k]) == 0)
    ]
    order = [axis for k, axis in enumerate(passed) if axis is not None and not same(shape[k], 1)]
    if len(open_axes) != 1 or order != sorted(set(order)):
        return None
    rows = math.prod(n for k, n in enumerate(shape) if k != open_axes[0])
    return open_axes[0] if same(rows, math.prod(indices[0].shape)) else None


def picks_as_selections(function: Function) -> Function:
    """Returns `function` itself if it has neither of these.

    - A scatter into a constant, as the gradient of such a gather is, becomes a `where`.
    - A gather from logits that otherwise only go into a softmax becomes a masked sum. They then need not be stored,
      or their gradient can overwrite them.
    """
    scatters = {node: axis for node in function.nodes if (axis := _scattered_axis(node)) is not None}
    gathers = _gathers_from_logits(function)
    if not scatters and not gathers:
        return function
    picks = _Picks(function)

    def replaced(node: Node) -> Value | None:
        first = len(picks.function.nodes)
        value = (
            picks.scatter(node, scatters[node])
            if node in scatters
            else picks.gather(node, gathers[node])
            if node in gathers
            else None
        )
        for new in picks.function.nodes[first:]:
            new.prefix = PREFIX
        return value

    return finished(without_dead_code(picks.run(replaced)))


def _scattered_axis(node: Node) -> int | None:
    is_fresh = node.op == "scatter" and constant_of(node.operands[0]) is not None and not node.attrs["drops"]
    return picked_axis(node.results[0].shape, node.operands[2:]) if is_fresh else None


def _gathers_from_logits(function: Function) -> dict[Node, int]:
    candidates = (node for node in function.nodes if node.op == "gather" and node.results[0].dtype.is_float)
    axes = {
        node: axis
        for node in candidates
        if (axis := picked_axis(node.operands[0].shape, node.operands[1:])) is not None
    }
    if not axes:
        return {}
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in function.nodes:
        for operand in node.operands:
            users[operand].append(node)
    outputs, found = {output.value for output in function.outputs}, dict[Node, int]()
    for dot in (node for node in function.nodes if node.op == "dot"):
        values, ends = {*dot.results}, set[Node]()
        stack = [*dot.results]
        while stack:
            for user in users[stack.pop()]:
                if user.op not in _ALONG_ROWS:
                    ends.add(user)
                elif user.results[0] not in values:
                    values.add(user.results[0])
                    stack.append(user.results[0])
        gathers = [node for node in ends if node in axes and values.isdisjoint(node.operands[1:])]
        reductions = [node for node in ends if node.op == "reduce"]
        gradients = [node for node in ends if node.op == "dot"] if len(reductions) > 1 else []
        if reductions and len(reductions) + len(gathers) + len(gradients) == len(ends) and outputs.isdisjoint(values):
            found |= {node: axes[node] for node in gathers}
    return found


class _Picks(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function, RULES)

    def _hits(self, node: Node, shape: Shape, axis: int, index: Value) -> tuple[Value, Shape]:
        """Where in each row its index points, and the shape of one element for each row. The index is still checked."""
        column = (*shape[:axis], 1, *shape[axis + 1 :])
        positions = self.emit("iota", (), (shape[axis],), dtype := index_dtype(upper_bound(shape[axis])), axis=0)
        attrs = {name: value for name, value in node.attrs.items() if name == "message"}
        checked = self.emit("gather", (positions, self.new[index]), index.shape, dtype, **attrs)
        return self.apply(
            "eq", self.emit("iota", (), shape, dtype, axis=axis), self._stretched(checked, column, shape)
        ), column

    def _stretched(self, value: Value, column: Shape, shape: Shape) -> Value:
        return self.emit("broadcast", (self.emit("reshape", (value,), column, value.dtype),), shape, value.dtype)

    def scatter(self, node: Node, axis: int) -> Value:
        base, updates, *indices = node.operands
        hits, column = self._hits(node, base.shape, axis, indices[axis])
        chosen = self._stretched(self.new[updates], column, base.shape)
        chosen = self.apply(node.attrs["combine"], self.new[base], chosen) if node.attrs["combine"] else chosen
        return self.apply("where", hits, chosen, self.new[base])

    def gather(self, node: Node, axis: int) -> Value:
        """What follows a reduction of the row, as a log-softmax does, is computed after the pick instead."""
        x, *indices = node.operands
        hits, column = self._hits(node, x.shape, axis, indices[axis])

        @cache
        def waits(value: Value) -> bool:
            return value.node.op == "reduce" or (value.node.op in _ALONG_ROWS and any(map(waits, value.node.operands)))

        @cache
        def pick(value: Value) -> Value:
            source, shape, dtype = value.node, value.shape, value.dtype
            if source.op == "constant":
                return self.emit("constant", (), column, dtype, **source.attrs)
            if source.op == "broadcast" and same(source.operands[0].shape[axis], 1):
                return self.emit("broadcast", source.operands, column, dtype)
            if source.op == "elementwise" and waits(value) and all(x.dtype.is_float for x in source.operands):
                return self.apply(operation(source), *map(pick, source.operands), dtype=dtype)
            wide = self.apply("cast", value, dtype=widened(dtype))
            terms = self.apply("where", hits, wide, self.constant(-0.0, wide))
            kept, adding = (*shape[:axis], *shape[axis + 1 :]), builtin_combiner("add", wide.dtype, 0)
            total = self.emit("reduce", (terms,), kept, wide.dtype, axes=(axis,), combiner=adding)
            return self.emit("reshape", (self.apply("cast", total, dtype=dtype),), column, dtype)

        return self.emit("reshape", (pick(self.new[x]),), node.results[0].shape, x.dtype)
