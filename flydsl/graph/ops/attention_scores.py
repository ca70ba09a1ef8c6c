"""Builds the function that an attention node applies to its scores, and tells its masks from its arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flydsl import dtypes
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ops.attention_masks import LARGE_FILL, Condition, fills, leaves_every_row, scored
from flydsl.graph.ops.elementwise import apply
from flydsl.graph.ops.manipulation import broadcast_to, reshape
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.passes.rewriter import constant_of
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import upper_bound

_RECOMPUTABLE = ("constant", "size", "iota", "elementwise", "gather", *VIEWS)
_DEEPEST = 48  # of the nodes that are taken in behind one value
_COSTLY = 64  # nodes
_GAINS = (1e-20, 1e20)


def copy_node(graph: Graph, node: Node, operands: Sequence[Tensor]) -> Tensor:
    (result,) = node.results
    copy = graph.emit(node.op, operands, result.shape, result.dtype, **node.attrs)
    copy.value.node.location = node.location
    return copy


def replay(function: Function, inputs: Sequence[Tensor], given: Mapping[Value, Tensor] = {}) -> list[Tensor]:
    """Adds a nested function's nodes to the graph of `inputs`, but for the values that are `given`."""
    known = _replayed(function, inputs, given)
    return [known[output.value] for output in function.outputs]


def _replayed(function: Function, inputs: Sequence[Tensor], given: Mapping[Value, Tensor] = {}) -> dict[Value, Tensor]:
    known = {**dict(zip(function.inputs, inputs, strict=True)), **given}
    for node in function.nodes:
        if node.results[0] not in known:
            known[node.results[0]] = copy_node(inputs[0].graph, node, [known[x] for x in node.operands])
    return known


def _rebuilt(function: Function, build: Callable[[list[Tensor]], Iterable[Tensor]]) -> Function:
    """A function of the same inputs."""
    with Graph(function.name) as graph:
        for output in build([graph.input(x.name, x.shape, x.dtype) for x in function.inputs]):
            graph.output(output)
    return simplify_nested(graph.function)


def from_positions(nodes: Iterable[Node]) -> set[Value]:
    """The values that are computed from positions and numbers alone."""
    found: set[Value] = set()
    for node in nodes:
        if node.op in _RECOMPUTABLE and found.issuperset(node.operands):
            found.add(node.results[0])
    return found


def has_custom_rules(graph: Graph, nodes: Sequence[Node], is_captured: Callable[[Value], bool]) -> bool:
    """Whether a custom gradient lies between a captured float and the score that the nodes make."""
    reached: set[Value] = set()
    for node in nodes:
        call = graph.custom_calls.get(node)
        sources = [*node.operands, *(x.value for x in (call.inputs if call else ()) if isinstance(x, Tensor))]
        if any(x.dtype.is_float and (x in reached or is_captured(x)) for x in sources):
            if call:
                return True
            reached.update(node.results)
    return False


def _is_costly(value: Value) -> bool:
    """Whether many elementwise nodes lie behind it, as behind a random number."""
    seen, stack = set[Value](), [value]
    while stack and len(seen) < _COSTLY:
        if (x := stack.pop()) not in seen and x.node.op in ("elementwise", *VIEWS):
            seen.add(x)
            stack += x.node.operands
    return len(seen) >= _COSTLY


class Scores:
    """A nested graph over `shape`, whose first input is `product` and whose others stand for `captured` values.

    Masks and what comes from positions are computed inside it, so that they need no memory and tiles can be skipped.
    Another float is too only if it `takes_float`, which would hide it from a later gradient. With `inside`, only
    those nodes are.
    """

    def __init__(
        self,
        shape: Shape,
        positional: set[Value],
        takes_float: Callable[[Value], bool] = lambda value: False,
        inside: Container[Node] | None = None,
    ) -> None:
        self.shape, self.graph = shape, Graph("modify")
        self.product = self.graph.input("product", shape, dtypes.float32)
        self.captured: list[Value] = []
        self._positional, self._takes_float, self._inside = positional, takes_float, inside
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
        node = value.node
        if value.named or node.op not in _RECOMPUTABLE or (self._inside is not None and node not in self._inside):
            return False
        is_line = sum(upper_bound(extent) > 1 for extent in value.shape[-2:]) < 2  # of a row, or of a column
        if is_line and node.op not in VIEWS and _is_costly(value):
            return False
        size, plane = (upper_bound(math.prod(shape)) for shape in (value.shape, self.shape[2:]))
        is_large = node.op in VIEWS or size >= plane
        return value in self._positional or (is_large and (not value.dtype.is_float or self._takes_float(value)))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        outputs: Sequence[Tensor],
        *,
        softmax: bool = True,
        biases_mask: bool = False,
        **attrs: Any,
    ) -> list[Tensor]:
        """Adds the node, for `outputs` (score, keep, slope, and perhaps a factor) of the nested graph.

        With `biases_mask`, the -inf in a captured matrix that is added to the scores is a mask too.
        """
        for output in outputs:
            self.graph.output(broadcast_to(output, self.shape))
        modify, gain = _with_masks(simplify_nested(self.graph.function), softmax), None
        if softmax:
            modify, gain = _with_gain(modify, biases_mask)
        attrs = {"modify": modify, "gain": gain, "custom_rules": False, **attrs}
        rows = self.shape[:3]
        types = [(shape, dtypes.float32) for shape in ((*rows, v.shape[3]), rows, rows)[: 3 if softmax else 1]]
        node = q.graph.emit_node("attention", [q, k, v, *(Tensor(q.graph, x) for x in self.captured)], types, attrs)
        return [Tensor(q.graph, result) for result in node.results]


def _with_masks(modify: Function, softmax: bool) -> Function:
    """Moves the conditions under which a score has no weight into `keep`."""
    found = fills(modify)

    def moving(conditions: Sequence[Condition]) -> Function:
        def build(inputs: list[Tensor]) -> list[Tensor]:
            truths = {x: inputs[0].graph.constant(keeps, x.shape, x.dtype) for x, keeps, _ in conditions}
            known, assuming = _replayed(modify, inputs), _replayed(modify, inputs, truths)
            score, _, slope, *_ = (assuming[output.value] for output in modify.outputs)
            _, keep, _, *factors = (known[output.value] for output in modify.outputs)
            for value, keeps, views in conditions:
                mask = known[value] if keeps else ~known[value]
                for view in views:
                    mask = mask.graph.emit(view.op, [mask], view.results[0].shape, mask.dtype, **view.attrs)
                keep &= mask
            return [score, keep, slope, *factors]

        return _rebuilt(modify, build) if conditions else modify

    def sole(conditions: Iterable[Condition]) -> list[Condition]:
        """A value that is read in two ways, as it is and transposed, does not hold in both just because in one."""
        return [each for each in conditions if len(_ways(modify, each.value)) == 1]

    exact = sole(each for each, number in found.items() if number == (-math.inf if softmax else 0))
    large = sole(each for each, number in found.items() if softmax and -math.inf < number <= LARGE_FILL)
    if large and len(modify.inputs) == 1:  # a bias could be as low as the fill
        masked = moving(exact + large)
        if leaves_every_row(replace(masked, outputs=masked.outputs[1:2])):
            return masked
    return moving(exact)


def _ways(function: Function, value: Value) -> set[tuple[Any, ...]]:
    """The sequences of views, but for reshapes, through which the first output reads a value."""
    ways: dict[Value, set[tuple[Any, ...]]] = {value: {()}}
    for node in function.nodes:
        found = {way for x in node.operands for way in ways.get(x, ())}
        if node.op not in ("elementwise", "reshape"):
            step = node.op, repr(node.attrs), *(x.shape for x in (*node.operands[:1], *node.results))
            found = {(*way, step) for way in found}
        ways.setdefault(node.results[0], found)
    return ways[function.outputs[0].value]


def _with_gain(modify: Function, biases_mask: bool) -> tuple[Function, float]:
    """Takes the constant factor out of the score, so that the softmax's own multiplication applies it."""
    gains, varying = [], scored(modify)

    def build(inputs: list[Tensor]) -> list[Tensor]:
        known = _replayed(modify, inputs)
        score, keep, *rest = (output.value for output in modify.outputs)
        masks = [known[keep]]

        def split(x: Value, is_plain: bool = True) -> tuple[Tensor, float]:
            node, name = x.node, operation(x.node)
            others = [each for each in node.operands if each not in varying]
            if len(node.operands) - len(others) != 1:
                return known[x], 1.0
            (inner,) = varying.intersection(node.operands)
            number = constant_of(others[-1]) if others else None
            if name in ("reshape", "transpose"):
                score, gain = split(inner, is_plain and name == "reshape")
                return copy_node(score.graph, node, [score]), gain
            if number and (name == "mul" or (name == "div" and inner is node.operands[0])):
                score, gain = split(inner, is_plain)
                gain = gain * number if name == "mul" else gain / number
                if _GAINS[0] < gain < _GAINS[1]:
                    return score, gain
            if name == "add":
                (score, gain), bias = split(inner, is_plain), known[others[0]]
                if biases_mask and is_plain and _is_matrix(others[0]):
                    masks.append(reshape(bias != -math.inf, keep.shape))
                if number != 0:
                    return score + bias if gain == 1 else apply("fma", score, gain, bias), 1.0
                return score, gain
            return known[x], 1.0

        changed, gain = split(score)
        gains.append(gain)
        return [changed, functools.reduce(Tensor.__and__, masks), *(known[x] for x in rest)]

    return _rebuilt(modify, build), gains[0]


def _is_matrix(value: Value) -> bool:
    """Whether it is a captured tensor that changes along both the queries and the keys."""
    while operation(value.node) in (*VIEWS, "cast"):
        (value,) = value.node.operands
    return value.node.op == "input" and len(value.shape) > 1 and min(map(upper_bound, value.shape[-2:])) > 1


def log_sum_exp(attended: Sequence[Tensor]) -> Tensor:
    _, row_max, total = attended
    return row_max * row_max.value.node.attrs["gain"] + apply("log", total)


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
