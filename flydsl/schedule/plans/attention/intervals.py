"""Bounds of an expression of positions, over many boxes of positions at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flydsl.graph.ir.rounding import Array, integer_range
from flydsl.schedule.ir.index import Index, Ramp, Variable
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, Holds, IndexValue, in_order
from flydsl.sizes import is_dynamic

Bounds = tuple[Array, Array]  # the least and the greatest value; bools count as 0 and 1
_EXACT = 2.0**53
_FLOATS = np.array([-np.inf, np.inf])


class UnboundedError(Exception):
    """The expression depends on data or on a dynamic size, or on a function whose bounds are not known here."""


def _index(index: Index, boxes: dict[str, Bounds]) -> Bounds:
    if is_dynamic(index.constant, *(scale for _, scale in index.terms)):
        raise UnboundedError
    low = high = np.array(index.constant)
    for atom, scale in index.terms:
        if isinstance(atom, Variable):
            part = boxes[atom.name]
        elif isinstance(atom, Ramp) or is_dynamic(atom.divisor):
            raise UnboundedError
        else:
            part = (_remainder if atom.remainder else _quotient)(_index(atom.operand, boxes), (atom.divisor,) * 2)
        low, high = low + scale * part[scale < 0], high + scale * part[scale > 0]
    return low, high


def _corners(function: Callable[..., Array], a: Bounds, b: Bounds | tuple[int, int]) -> Bounds:
    corners = np.broadcast_arrays(*(function(x, y) for x in a for y in b))
    return np.min(corners, axis=0), np.max(corners, axis=0)


def _quotient(a: Bounds, b: Bounds | tuple[int, int]) -> Bounds:
    if np.min(b[0]) <= 0:
        raise UnboundedError
    return _corners(np.floor_divide, a, b)


def _remainder(a: Bounds, b: Bounds | tuple[int, int]) -> Bounds:
    first, last = _quotient(a, b)
    is_exact = (first == last) & (b[0] == b[1])
    return np.where(is_exact, a[0] % b[0], 0), np.where(is_exact, a[1] % b[0], b[1] - 1)


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _not(a: Bounds) -> Bounds:
    return a[1] == 0, a[0] == 0


def _where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    either = np.minimum(a[0], b[0]), np.maximum(a[1], b[1])
    low, high = (np.where(condition[0], x, np.where(condition[1], z, y)) for x, y, z in zip(a, b, either, strict=True))
    return low, high


def _monotonic(function: Callable[..., Array]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda a, b: (function(a[0], b[0]), function(a[1], b[1]))


_ANY: dict[str, Callable[..., Bounds]] = {
    "lt": lambda a, b: (a[1] < b[0], a[0] < b[1]),
    "le": lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    "gt": lambda a, b: (a[0] > b[1], a[1] > b[0]),
    "ge": lambda a, b: (a[0] >= b[1], a[1] >= b[0]),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "where": _where,
    "minimum": _monotonic(np.minimum),
    "maximum": _monotonic(np.maximum),
}
_BOOLS: dict[str, Callable[..., Bounds]] = {"and": _ANY["minimum"], "or": _ANY["maximum"], "not": _not}
_INTEGERS: dict[str, Callable[..., Bounds]] = {
    "add": _monotonic(np.add),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _corners(np.multiply, a, b),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])),
    "floordiv": _quotient,
    "mod": _remainder,
}


def _apply(e: Apply, operands: list[Bounds]) -> Bounds:
    source = e.operands[-1].dtype
    if e.function == "cast" and e.dtype.kind == "bool":
        return _not(_equal(operands[0], (np.array(0), np.array(0))))
    if e.function == "cast" and (e.dtype.is_float or not source.is_float):
        low, high = (x.astype(e.dtype.numpy) if e.dtype.is_float else x for x in operands[0])
        return low, high
    table = _ANY | (_BOOLS if source.kind == "bool" else _INTEGERS if source.is_integer else {})
    if e.function not in table:
        raise UnboundedError
    return table[e.function](*operands)


def bounds(root: Expr, boxes: dict[str, Bounds]) -> Bounds:
    """`boxes` has each variable's bounds, as arrays that broadcast together. Raises UnboundedError."""
    known: dict[Expr, Bounds] = {}
    for e in in_order([root]):
        if isinstance(e, Constant):
            low = high = np.array(e.value)
        elif isinstance(e, IndexValue):
            low, high = _index(e.indices[0], boxes)
        elif isinstance(e, Holds):
            low = high = np.array(True)
            for least, most in (_index(guard, boxes) for guard in e.indices):
                low, high = low & (least >= 0), high & (most >= 0)
        elif isinstance(e, Apply):
            with np.errstate(all="ignore"):
                low, high = _apply(e, [known[x] for x in e.operands])
        else:
            raise UnboundedError
        low, high = known[e] = np.asarray(low, np.float64), np.asarray(high, np.float64)
        limits = np.clip(np.array(integer_range(e.dtype), float), -_EXACT, _EXACT) if e.dtype.is_integer else _FLOATS
        if not (low.min() >= limits[0] and high.max() <= limits[1]):  # it may wrap, or be NaN
            raise UnboundedError
    return known[root]
