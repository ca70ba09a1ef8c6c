"""Finds the values through which captured tensors reach the scores, where a batch or the heads share them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from flydsl.graph.ir.core import Function, Shape, Value
from flydsl.graph.ops.attention_masks import scored
from flydsl.graph.passes.splicing import behind
from flydsl.sizes import is_dynamic, same, upper_bound

_TILE, _BLOCKS = 64 * 64, 512  # the scores of a block, and the blocks that fill a GPU


def spread_over_scores(value: Value) -> list[Value]:
    """It, and all behind it that has an element for each score because it is made for each score."""
    found, stack = dict[Value, None](), [value]
    while stack:
        if (x := stack.pop()) not in found:
            found[x] = None
            stack += {"elementwise": x.node.operands, "gather": x.node.operands[1:]}.get(x.node.op, ())
    return list(found)


def _is_shared(value: Value, axis: int) -> bool:
    def is_steady(x: Value) -> bool:
        if x.node.op == "broadcast":
            return same((x.node.operands[0].shape[axis],), (1,))
        return (
            x.node.attrs["axis"] != axis
            if x.node.op == "iota"
            else x.node.op in ("elementwise", "gather", "constant", "size")
        )

    return all(map(is_steady, spread_over_scores(value)))


def shared_biases(modify: Function, wanted: Collection[Value]) -> dict[Value, Shape] | None:
    """Each with its shape without the shared axes. None unless there are only such values."""
    varying, reached, shape = scored(modify), set(wanted), modify.inputs[0].shape
    for node in modify.nodes:
        reached.update(x for x in node.results if x.dtype.is_float and not reached.isdisjoint(node.operands))
    used = behind([modify.outputs[0].value], varying)
    operands = (x for node in modify.nodes if node.results[0] in used for x in node.operands)
    biases: dict[Value, Shape] = {}
    for bias in (x for x in operands if x in reached and x not in varying):
        if is_dynamic(*shape) or not same(bias.shape, shape):
            return None
        biases[bias] = (*(1 if _is_shared(bias, axis) else shape[axis] for axis in range(2)), *shape[2:])
    is_smaller = all(math.prod(each) < math.prod(shape) for each in biases.values())
    return biases if biases and is_smaller else None


def partial_sums(shape: Sequence[int], batch: int) -> Shape:
    """The shape of a bias's gradient, with some parts of the batch apart if too few blocks would share the work."""
    blocks = upper_bound(math.prod(shape)) / _TILE
    parts = (n for n in range(shape[0], batch // 2 + 1) if batch % n == 0)
    return (min(parts, key=lambda n: (max(_BLOCKS - n * blocks, 0), n), default=shape[0]), *shape[1:])
