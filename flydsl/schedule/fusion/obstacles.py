"""Says what in the graph keeps some values out of one kernel.

Each attempt to build the kernel fails at the first thing that does not suit its own loops, which seldom is the cause.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from flydsl.graph.ir.core import Value
from flydsl.schedule.fusion.builder import MAX_UNROLLED_TERMS
from flydsl.schedule.plans.families import ATTENTION_OPS
from flydsl.sizes import Extent, upper_bound

_PRODUCTS = ("dot", *ATTENTION_OPS)
_MOVES = {"gather": "a gather", "slice": "a slice", "pad": "padding", "concat": "a concatenation", "im2col": "windows"}

IsComputed = Callable[[Value], bool]


def obstacle(stored: Sequence[Value], is_computed: IsComputed) -> str | None:
    """`stored` are the kernel's results. None if nothing of a known kind is in the way."""
    inside = _behind(stored, is_computed)
    found = itertools.chain(
        _operands_of_products(inside, is_computed),
        _moved_results(inside, is_computed),
        _crossing_axes(inside, is_computed),
    )
    return next(found, None)


def _behind(roots: Sequence[Value], is_computed: IsComputed) -> list[Value]:
    """The roots and all that the kernel computes for them, the nearest first."""
    found = list(dict.fromkeys(filter(is_computed, roots)))
    seen = set(found)
    for value in found:
        new = [x for x in dict.fromkeys(value.node.operands) if x not in seen and is_computed(x)]
        seen.update(new)
        found += new
    return found


def _axes(value: Value) -> tuple[int, ...]:
    return (value.node.attrs["axis"],) if value.node.op == "scan" else tuple(value.node.attrs["axes"])


def _walk(value: Value) -> tuple[Extent, Extent, Extent]:
    """Equal for reductions and scans along the same rows: the elements in all, in a row, and between neighbours."""
    shape, axes = value.node.operands[0].shape, _axes(value)
    return math.prod(shape), math.prod(shape[axis] for axis in axes), math.prod(shape[max(axes, default=0) + 1 :])


def _runs_along_rows(value: Value) -> bool:
    return value.node.op == "scan" or (value.node.op == "reduce" and upper_bound(_walk(value)[1]) > MAX_UNROLLED_TERMS)


def _along(value: Value) -> str:
    axes = _axes(value)
    which = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
    return f"{value.name} (along {which} of {list(value.node.operands[0].shape)})"


def _operands_of_products(inside: Sequence[Value], is_computed: IsComputed) -> Iterator[str]:
    for product in (value for value in inside if value.node.op in _PRODUCTS):
        for source in _behind(product.node.operands, is_computed):
            if source.node.op in _PRODUCTS or _runs_along_rows(source):
                yield f"an operand of {product.name} comes from {source.name}, which has to be complete first"


def _moved_results(inside: Sequence[Value], is_computed: IsComputed) -> Iterator[str]:
    for moved in (value for value in inside if value.node.op in _MOVES):
        operands = moved.node.operands if moved.node.op == "concat" else moved.node.operands[:1]
        if moved.node.op == "slice" and moved.shape == operands[0].shape:
            continue  # a flip, as around a reversed scan
        for source in _behind(operands, is_computed):
            if source.node.op in (*_PRODUCTS, "scan"):
                place = f" at {moved.node.location}" if moved.node.location else ""
                how = f"{_MOVES[moved.node.op]}{place}"
                yield f"{source.name} is read through {how}, but a thread has only the elements that it makes"


def _crossing_axes(inside: Sequence[Value], is_computed: IsComputed) -> Iterator[str]:
    walks = list(filter(_runs_along_rows, inside))
    if len(set(map(_walk, walks))) < 2:
        return
    for later in walks:
        for first in filter(_runs_along_rows, _behind(later.node.operands, is_computed)):
            if _walk(first) != _walk(later):
                yield f"{_along(later)} waits for all of {_along(first)}"
    for value in reversed(inside):
        needed = list(filter(_runs_along_rows, _behind([value], is_computed)))
        for other in (each for each in needed if _walk(each) != _walk(needed[0])):
            yield f"{value.name} needs both {_along(needed[0])} and {_along(other)}, and a kernel holds rows one way"
