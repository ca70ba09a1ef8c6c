"""Folds integer arithmetic on iotas into indices, so that a gather by computed positions is as good as a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from flydsl.dtypes import DType
from flydsl.schedule.ir.index import ZERO, Index, ramp, recombine
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, IndexValue, in_order

_LARGEST = 1 << 31  # beyond this an index would make the whole kernel's indices 64 bits wide
_HEAVIEST = 64  # an index shares no subexpressions, so one that is used twice at each step doubles in size


def _fits(index: Index, dtype: DType) -> bool:
    limit = min(1 << (dtype.bits - 1), _LARGEST)
    return dtype.is_integer and (0 if dtype.kind == "uint" else -limit) <= index.least and index.most < limit


def _has_one_sign(index: Index) -> bool:
    return index.least >= 0 or index.most <= 0


def as_index(expr: Expr) -> Index | None:
    """The index that an integer expression equals, if it is one that never wraps."""
    if isinstance(expr, Constant) and expr.dtype.is_integer:
        return ZERO + int(expr.value)
    if isinstance(expr, IndexValue) and expr.dtype.is_integer:
        (index,) = expr.indices
        return index if index.most < 1 << (expr.dtype.bits - 1) else None
    return None


def fold_index(function: str, operands: Sequence[Expr], dtype: DType, ramps: bool = False) -> Index | None:
    """The index that an elementwise function of such expressions equals, or None. `ramps` allows clamps too."""
    indices = [index for index in map(as_index, operands) if index is not None and _fits(index, operands[0].dtype)]
    if len(indices) != len(operands):
        return None
    a, b = indices[0], indices[-1]
    divisor = b.constant if not b.terms and b.least > 0 else None
    if function == "cast":
        result = a
    elif function == "neg":
        result = a * -1
    elif function in ("add", "sub"):
        result = recombine(a + b if function == "add" else a - b)
    elif function == "mul" and not (a.terms and b.terms) and _has_one_sign(a if b.terms else b):
        result = b * a.constant if b.terms else a * b.constant
    elif function in ("floordiv", "mod") and divisor:
        result = a // divisor if function == "floordiv" else a % divisor
    elif function in ("truncdiv", "truncrem") and divisor and a.least >= 0:
        result = a // divisor if function == "truncdiv" else a % divisor
    elif ramps and function == "abs":
        result = ramp(a, mirrored=True)
    elif ramps and function in ("maximum", "minimum") and not (a.terms and b.terms):
        a, b = (a, b) if b.terms else (b, a)  # the constant first
        result = a + (ramp(b - a) if function == "maximum" else ramp(a - b) * -1)
    else:
        return None
    return result if _fits(result, dtype) and result.weight <= _HEAVIEST else None


def as_clamped_index(root: Expr) -> Index | None:
    """Like `as_index`, for arithmetic that also clamps or reflects positions."""
    known: dict[Expr, Expr] = {}
    for expr in in_order([root]):
        if as_index(expr) is not None:
            known[expr] = expr
            continue
        operands = [known[operand] for operand in expr.operands] if isinstance(expr, Apply) else []
        if not operands or (index := fold_index(cast(Apply, expr).function, operands, expr.dtype, ramps=True)) is None:
            return None
        known[expr] = IndexValue(dtype=expr.dtype, indices=(index,))
    return as_index(known[root])


def fold_comparison(function: str, operands: Sequence[Expr]) -> bool | None:
    """The outcome of a comparison of such expressions, if their ranges settle it."""
    if function in ("eq", "ne"):
        differ = fold_comparison("lt", operands) or fold_comparison("gt", operands)
        return function == "ne" if differ else None
    if function not in ("lt", "le", "gt", "ge"):
        return None
    a, b = (as_index(operand) for operand in (operands if function in ("lt", "le") else operands[::-1]))
    if a is None or b is None or not (_fits(a, operands[0].dtype) and _fits(b, operands[0].dtype)):
        return None
    room = b - a - (function in ("lt", "gt"))
    return True if room.least >= 0 else False if room.most < 0 else None
