"""Moves pooling into the convolution before it, so that the full picture is never stored.

Each pixel of a pooling window becomes a convolution of its own, with the filters of a `PixelBlock`. Those read the same
windows of the images, so they are the products of one kernel, and the pooling is elementwise work in its epilogue.
A larger window is finished by a second pooling.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.nodes import keeps_name, operation
from flydsl.graph.ops.manipulation import sliced
from flydsl.graph.ops.patches import patches
from flydsl.graph.ops.promotion import astype
from flydsl.graph.passes.block_choice import Layer
from flydsl.graph.passes.cleanup import with_rules_applied, without_dead_code
from flydsl.graph.passes.emitting import emitted
from flydsl.graph.passes.patches import is_for_matrix_units
from flydsl.graph.passes.pixel_blocks import PixelBlock, with_negative_zeros
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import is_dynamic
from flydsl.targets import Target

MAX_STEPS = 32  # between the convolution and the pooling


class _Pooled(NamedTuple):
    """`steps` lead from the convolution's result to the terms of the pooling, whose windows tile the picture."""

    convolution: Node
    steps: list[Node]
    taps: tuple[int, ...]
    block: PixelBlock


def with_pooling_in_epilogues(function: Function, target: Target) -> Function:
    """`function` itself, if no pooling gains by it."""
    ops = {node.op for node in function.nodes}
    if not {"convolution", "gather", "reduce"} <= ops:
        return function
    plain = with_rules_applied(function)
    readers: dict[Value, list[Node | None]] = defaultdict(list, {y.value: [None] for y in plain.outputs})
    for node in plain.nodes:
        for operand in node.operands:
            readers[operand].append(node)
    found = {node: match for node in plain.nodes if node.op == "reduce" and (match := _match(node, readers, target))}
    if not found:
        return function
    rewriter = Rewriter(plain, {})
    return without_dead_code(rewriter.run(lambda node: _fused(rewriter, node, found[node]) if node in found else None))


def _match(pooling: Node, readers: Mapping[Value, Sequence[Node | None]], target: Target) -> _Pooled | None:
    x, *others = pooling.operands
    casts: list[Node] = []
    while operation(x.node) == "cast":
        casts.insert(0, x.node)
        (x,) = x.node.operands
    gather, combiner = x.node, pooling.attrs["combiner"]
    if others or combiner.builtin not in ("add", "maximum", "minimum") or gather.attrs.get("side") != "patches":
        return None
    window = gather.attrs["window"]
    rank = len(window.taps)
    tiling = replace(Window.pointwise(rank), taps=window.taps, stride=window.taps)
    if is_dynamic(*window.taps) or window != tiling or pooling.attrs["axes"] != tuple(range(2 + rank, 2 + 2 * rank)):
        return None
    chain = _chain_behind(gather.operands[0])
    inside = {*chain, gather, *casts}
    results = [node.results[0] for node in inside]
    if (
        not chain
        or len(x.shape) != 2 + 2 * rank
        or any(keeps_name(y) or not inside.issuperset({*readers[y]} - {pooling}) for y in results)
    ):
        return None
    convolution, *steps = chain
    block = _layer(convolution, target).pooling_block(window.taps)
    return _Pooled(convolution, [*steps, gather, *casts], window.taps, block) if block else None


def _layer(convolution: Node, target: Target) -> Layer:
    (batch, filters, *places), groups = convolution.results[0].shape, convolution.attrs["groups"]
    weight = convolution.operands[1]
    sizes = batch, tuple(places), groups, int(filters) // groups, int(weight.shape[1]), weight.dtype.itemsize
    return Layer(convolution.attrs["window"], *sizes, is_for_matrix_units(convolution), target)


def _chain_behind(value: Value) -> list[Node]:
    """One convolution, and then the elementwise steps from it to `value`. All else that they read is a broadcast."""
    order: dict[Node, None] = {}
    stack = [value.node]
    while stack and len(order) + len(stack) <= MAX_STEPS:
        node = stack[-1]
        if node.op not in ("elementwise", "convolution"):
            return []
        varying = (x.node for x in node.operands if x.node.op not in ("broadcast", "constant"))
        if node.op == "elementwise" and (waiting := [each for each in varying if each not in order]):
            stack += waiting[:1]
        else:
            order[stack.pop()] = None
    convolutions = [node for node in order if node.op == "convolution"]
    if stack or len(convolutions) != 1 or convolutions[0].attrs["gives"] != "y":
        return []
    return [*convolutions, *(node for node in order if node.op == "elementwise")]


def _fused(rewriter: Rewriter, pooling: Node, found: _Pooled) -> Value:
    convolution, steps, taps, block = found
    made = {node.results[0] for node in (convolution, *steps)}
    given = list(dict.fromkeys(x for node in steps if node.op == "elementwise" for x in node.operands if x not in made))
    (result,), (sums,), function = pooling.results, convolution.results, pooling.attrs["combiner"].builtin
    shape = (*sums.shape[:2], *(n // count for n, count in zip(sums.shape[2:], block.shape, strict=True)))

    def build(images: Tensor, weight: Tensor, *others: Tensor) -> Tensor:
        emit, marked = images.graph.emit, with_negative_zeros(weight)

        def term(pixel: Sequence[int]) -> Tensor:
            axes = enumerate(zip(pixel, shape[2:], block.shape, strict=True), 2)
            places = {axis: slice(first, n * count, count) for axis, (first, n, count) in axes}
            values = {old: sliced(new, places) for old, new in zip(given, others, strict=True)}
            attrs = convolution.attrs | {"window": block.window, "holes": True}
            values[sums] = emit("convolution", (images, block.filters(marked, 2, pixel)), shape, sums.dtype, **attrs)
            for node in steps:
                (y,), operands = node.results, [values[x] for x in node.operands if x in values]
                values[y] = (
                    operands[0] if node.op == "gather" else emit(node.op, operands, shape, y.dtype, **node.attrs)
                )
            return values[pooling.operands[0]]

        def combined(a: Tensor, b: Tensor) -> Tensor:
            return emit("elementwise", (a, b), shape, result.dtype, function=function)

        pooled = functools.reduce(combined, map(term, block.pixels))
        rest = tuple(n // count for n, count in zip(taps, block.shape, strict=True))
        if math.prod(rest) == 1:
            return pooled
        if function != "add" and len(steps) > 1 and steps[-2].op == "gather":  # an extreme is one of the elements
            pooled = astype(pooled, steps[-2].results[0].dtype)
        window = replace(Window.pointwise(len(rest)), taps=rest, stride=rest)
        terms = patches(pooled, window, result.shape[2:], 0)
        return emit("reduce", (astype(terms, result.dtype),), result.shape, result.dtype, **pooling.attrs)

    return emitted(rewriter, build, [*convolution.operands, *given])
