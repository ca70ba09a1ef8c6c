"""The range of an integer value, as far as the operations behind it tell. It spares an index its run-time check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flydsl.graph.ir.core import Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ir.rounding import integer_range
from flydsl.sizes import Extent, lower_bound, provably_le, upper_bound

_DEEPEST = 24  # how many operations the analysis looks back


class Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: Extent


def range_of(value: Value) -> Range:
    known: dict[Value, Range] = {}

    def visit(x: Value, depth: int) -> Range:
        if x not in known:
            whole = Range(*integer_range(x.dtype)) if x.dtype.is_integer else Range(0, 1)
            operands = _data_operands(x) if depth < _DEEPEST else ()
            found = _derived(x, [visit(each, depth + 1) for each in operands])
            # A result that the dtype cannot hold has wrapped.
            known[x] = found if found and whole.low <= found.low and upper_bound(found.high) <= whole.high else whole
        return known[x]

    return visit(value, 0)


def is_in_range(index: Value, extent: Extent) -> bool:
    """Whether every element is known to be an index of such an axis, from its start or from its end."""
    low, high = range_of(index)
    return provably_le(-low, extent) and provably_le(high + 1, extent)


def _data_operands(x: Value) -> Sequence[Value]:
    node = x.node
    if node.op in ("elementwise", "concat", *VIEWS):
        operands = node.operands[1:] if operation(node) == "where" else node.operands
        return () if any(each.dtype.is_float for each in operands) else operands
    return node.operands[:1] if node.op == "gather" else ()


def _larger(a: Extent, b: Extent) -> Extent:
    return b if provably_le(a, b) else a if provably_le(b, a) else max(upper_bound(a), upper_bound(b))


def _smaller(a: Extent, b: Extent) -> Extent:
    """Either is an upper bound of the minimum. A dynamic size is the likelier to be an axis's extent."""
    return a if provably_le(a, b) or (isinstance(b, int) and not provably_le(b, a)) else b


def _derived(x: Value, operands: Sequence[Range]) -> Range | None:
    name, attrs = operation(x.node), x.node.attrs
    if name in ("constant", "size"):
        return Range(lower_bound(attrs["value"] + 0), attrs["value"] + 0)
    if name == "iota":
        return Range(0, x.shape[attrs["axis"]] - 1)
    if name == "sort" and x.position == 1:
        return Range(0, x.node.operands[0].shape[1] - 1)
    if name == "literal" and attrs["array"].size:
        return Range(int(attrs["array"].min()), int(attrs["array"].max()))
    if not operands:
        return None
    if name in ("cast", "where", "gather", "concat", *VIEWS):
        high = operands[0].high
        for each in operands[1:]:
            high = _larger(high, each.high)
        return Range(min(each.low for each in operands), high)
    return _of_two(name, *operands) if len(operands) == 2 else None


def _of_two(name: str, a: Range, b: Range) -> Range | None:
    if name == "maximum":
        return Range(max(a.low, b.low), _larger(a.high, b.high))
    if name == "minimum":
        return Range(min(a.low, b.low), _smaller(a.high, b.high))
    if name == "add":
        return Range(a.low + b.low, a.high + b.high)
    if name == "sub":
        return Range(a.low - upper_bound(b.high), a.high - b.low)
    if name == "mul":
        corners = [p * q for p in (a.low, upper_bound(a.high)) for q in (b.low, upper_bound(b.high))]
        return Range(min(corners), max(corners))
    if name == "mod" and b.low > 0:
        return Range(0, b.high - 1)
    if name == "floordiv" and b.low > 0 and a.low >= 0:
        return Range(0, upper_bound(a.high) // b.low)
    if name == "and" and max(a.low, b.low) >= 0:
        return Range(0, min(upper_bound(each.high) for each in (a, b) if each.low >= 0))
    return None
