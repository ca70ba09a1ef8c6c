"""Online rescaling: a sum whose terms wait for a row's maximum joins the pass that finds the maximum.

A term is multiplied out into monomials, each a product of
- factors that are constant along the row, which move out of the sum;
- weights, which wait for nothing;
- exp(slope * (y - max y)) for a *pivot* y, and at most one factor y - max y.

One reduction for each pivot finds its maximum and these sums, which it rescales whenever the maximum grows. So the
rewrite does not depend on how softmax, logsumexp, cross-entropy or entropy are spelled.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from flydsl import dtypes
from flydsl.graph.ir.rounding import holds, is_narrow
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import (
    COL,
    FINAL,
    ONLINE,
    Apply,
    Constant,
    Expr,
    Reduced,
    Reduction,
    Rewriter,
    in_order,
    results_of,
)

MOST_MONOMIALS = 8  # of one term
F32 = dtypes.float32


def _number(value: float) -> Expr:
    return Constant(dtype=F32, value=value)


def _apply(function: str, *operands: Expr) -> Expr:
    return Apply(dtype=dtypes.bool_ if function == "eq" else F32, operands=operands, function=function)


def _cast(expr: Expr, dtype: dtypes.DType = F32) -> Expr:
    return expr if expr.dtype == dtype else Apply(dtype=dtype, operands=(expr,), function="cast")


def _function(expr: Expr) -> str | None:
    return expr.function if isinstance(expr, Apply) else None


def _unwidened(expr: Expr) -> Expr:
    while _function(expr) == "cast" and expr.operands[0].dtype.is_float and holds(expr.dtype, expr.operands[0].dtype):
        (expr,) = expr.operands
    return expr


def _builtin(expr: Expr) -> str | None:
    """The function of the float32 reduction along the row that it is the result of."""
    is_row_result = isinstance(expr, Reduced) and expr.dtype == F32 and expr.reduction.over == COL
    return expr.reduction.combiner.builtin if is_row_result else None  # type: ignore[attr-defined]


class _Pivot(NamedTuple):
    """`sign * y` where the `masks` have the truth values beside them, and -inf elsewhere."""

    y: Expr
    sign: int
    masks: tuple[tuple[Expr, bool], ...]


@dataclass(frozen=True)
class _Monomial:
    outside: tuple[Expr, ...] = ()  # constant along the row, once y is replaced by its maximum
    weights: tuple[Expr, ...] = ()
    y: Expr | None = None
    slope: float = 0.0
    is_linear: bool = False  # it has the factor y - max y
    masks: tuple[tuple[Expr, bool], ...] = ()

    def times(self, other: _Monomial) -> _Monomial:
        if (self.y and other.y and self.y is not other.y) or (self.is_linear and other.is_linear):
            raise _Unrescalable
        return _Monomial(
            self.outside + other.outside,
            self.weights + other.weights,
            self.y or other.y,
            self.slope + other.slope,
            self.is_linear or other.is_linear,
            self.masks + other.masks,
        )

    @property
    def pivot(self) -> _Pivot | None:
        return _Pivot(self.y, -1 if self.slope < 0 else 1, self.masks) if self.y else None


class _Unrescalable(Exception):
    pass


class _Expansion:
    """With `narrow`, a rounding to 16 bits between the maximum and the sum is left out."""

    def __init__(self, region: Region, narrow: bool) -> None:
        self.level = region.level
        self.dtypes = (F32, dtypes.float16, dtypes.bfloat16) if narrow else (F32,)
        self.of = functools.cache(self._of)

    def _affine(self, e: Expr) -> tuple[Expr, float] | None:
        """The y that waits for nothing, and the slope, if `e` is slope * y plus a constant of the row."""
        slope = 1.0
        while self.level[e]:
            function, varying = _function(e), [k for k, x in enumerate(e.operands) if COL in x.free]
            if len(varying) != 1 or e.dtype not in self.dtypes:
                return None
            (k,) = varying
            if function == "neg" or (function, k) == ("sub", 1):
                slope = -slope
            elif (function in ("mul", "fma") and k < 2) or (function, k) == ("div", 0):
                if not isinstance(factor := e.operands[1 - k], Constant) or not 0 < abs(factor.value) < math.inf:
                    return None
                slope = slope / factor.value if function == "div" else slope * factor.value
            elif function not in ("add", "sub", "fma", "cast"):
                return None
            e = e.operands[k]
        return (_unwidened(e), slope) if e.dtype.is_float and e.dtype.bits <= 32 else None

    def _shifted(self, e: Expr) -> tuple[Expr, float] | None:
        """Only a maximum or a minimum counts as a shift. Multiplying out x - mean(x) would lose precision."""
        found = self._affine(e)
        return found if found and any(_builtin(x) in ("maximum", "minimum") for x in in_order([e])) else None

    def _of(self, e: Expr) -> list[_Monomial]:
        if COL not in e.free and self.level[e]:
            return [_Monomial(outside=(e,))]
        if not self.level[e]:
            return [_Monomial(weights=(e,))]
        if e.dtype not in self.dtypes:
            raise _Unrescalable
        if shifted := self._shifted(e):
            y, slope = shifted
            return [_Monomial((e,), y=y), _Monomial((_number(slope),), y=y, is_linear=True)]
        function, operands = _function(e), e.operands
        if function in ("exp", "exp2") and (shifted := self._shifted(operands[0])):
            return [_Monomial((e,), y=shifted[0], slope=shifted[1] * (1 if function == "exp" else math.log(2)))]
        if function == "cast" and operands[0].dtype.is_float:
            return self.of(operands[0])
        if function in ("add", "sub"):
            return self.of(operands[0]) + self._scaled(operands[1], -1.0 if function == "sub" else 1.0)
        if function == "neg":
            return self._scaled(operands[0], -1.0)
        if function in ("mul", "fma"):
            return self._product(self.of(operands[0]), self.of(operands[1])) + (
                self.of(operands[2]) if operands[2:] else []
            )
        if function == "div" and (COL not in operands[1].free or not self.level[operands[1]]):
            inverse = (_apply("reciprocal", _cast(operands[1])),)
            factor = _Monomial(weights=inverse) if COL in operands[1].free else _Monomial(outside=inverse)
            return self._product(self.of(operands[0]), [factor])
        if function == "where" and not self.level[operands[0]]:
            branches = ((x, truth) for x, truth in zip(operands[1:], (True, False), strict=True) if not _is_zero(x))
            return [m.times(_Monomial(masks=((operands[0], truth),))) for x, truth in branches for m in self.of(x)]
        raise _Unrescalable

    def _scaled(self, e: Expr, factor: float) -> list[_Monomial]:
        return self.of(e) if factor == 1 else self._product(self.of(e), [_Monomial((_number(factor),))])

    def _product(self, left: list[_Monomial], right: list[_Monomial]) -> list[_Monomial]:
        if len(left) * len(right) > MOST_MONOMIALS:
            raise _Unrescalable
        return [a.times(b) for a in left for b in right]

    def of_term(self, term: Expr) -> list[_Monomial] | None:
        """A factor that keeps the terms in range, as in a scaled norm, has to stay inside the sum."""
        try:
            monomials = self.of(term) if len(in_order([term], lambda e: not self.level[e])) < 200 else []
        except _Unrescalable:
            return None
        for m in monomials:
            is_scaled = not m.y and not all(isinstance(x, Constant) for x in m.outside)
            if is_scaled and not any(_function(x) in ("exp", "exp2") for x in m.weights):
                return None
            if m.y and not m.slope and not all(_is_measured_from_peak(x, m.y) for x in m.outside if COL in x.free):
                return None
        return monomials if 0 < len(monomials) <= MOST_MONOMIALS else None


def _is_measured_from_peak(e: Expr, y: Expr) -> bool:
    """Whether its shift is y's own maximum. The sum of y - min y would be n (max y - min y) less nearly as much."""
    extrema = (x for x in in_order([e]) if _builtin(x) in ("maximum", "minimum"))
    return all(_builtin(x) == "maximum" and _unwidened(x.operands[0].operands[0]) is y for x in extrema)


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Constant) and e.value == 0


def _masked(masks: tuple[tuple[Expr, bool], ...], value: Expr, otherwise: float) -> Expr:
    for condition, truth in masks:
        value = _apply("where", condition, *(value, _number(otherwise))[:: 1 if truth else -1])
    return value


def _weight(m: _Monomial) -> Expr:
    return functools.reduce(functools.partial(_apply, "mul"), list(map(_cast, m.weights)) or [_number(1.0)])


class _Online:
    """The reduction for one pivot. Each sum with the factor y - max y follows the same sum without it."""

    def __init__(self, pivot: _Pivot, monomials: list[_Monomial]) -> None:
        self.pivot = pivot
        signed = _cast(pivot.y) if pivot.sign > 0 else _apply("neg", _cast(pivot.y))
        self.places: dict[tuple[tuple[Expr, ...], float, bool], int] = {}
        operands, terms = [_masked(pivot.masks, signed, -math.inf)], []
        for m in sorted(monomials, key=lambda m: not m.is_linear):
            for is_linear in (False, True)[: 1 + m.is_linear]:
                if self.places.setdefault((m.weights, m.slope, is_linear), len(operands)) == len(operands):
                    # At its own maximum an element has no distance, unless that is -inf - -inf.
                    far = _apply(
                        "where",
                        _apply("eq", signed, _number(-math.inf)),
                        _apply("mul", _weight(m), signed),
                        _number(0.0),
                    )
                    operands.append(_masked(pivot.masks, far if is_linear else _weight(m), 0.0))
                    terms.append(None if is_linear else abs(m.slope))
        combiner = ONLINE if terms == [1.0] else replace(ONLINE, arguments=repr(tuple(terms)))
        self.reduction = Reduction(dtype=F32, operands=tuple(operands), combiner=combiner, over=COL)
        self.results = results_of(self.reduction)

    def total(self, m: _Monomial) -> Expr:
        (y, sign, masks), peak = self.pivot, self.results[0]
        total: Expr = self.results[self.places[m.weights, m.slope, m.is_linear]]
        if m.slope and not (m.weights or m.is_linear):  # the state is NaN after inf - inf, which a guarded shift avoids
            total = _apply("where", _apply("eq", peak, _number(math.inf)), _number(1.0), total)
        fixed = {e: e for e in in_order(m.outside) if COL not in e.free}
        at_peak = Rewriter(fixed | {y: _cast(peak if sign > 0 else _apply("neg", peak), y.dtype)})
        for factor in (*map(at_peak.expr, m.outside), *[_number(-1.0)] * (m.is_linear and sign < 0)):
            total = _apply("mul", _cast(factor), total)
        return _apply("where", _apply("eq", peak, _number(-math.inf)), _number(0.0), total) if masks else total


def _plain_total(m: _Monomial, original: Reduction) -> Expr:
    (total,) = results_of(replace(original, operands=(_masked(m.masks, _weight(m), 0.0),)))
    return functools.reduce(lambda product, factor: _apply("mul", _cast(factor), product), m.outside, total)  # type: ignore[arg-type,return-value]


@functools.lru_cache(maxsize=4)
def online_softmax(region: Region) -> Region:
    """Returns `region` itself if it has no sum to rescale."""
    waiting = [e for e in region.exprs if _builtin(e) == "add" and region.level[e] > 1 and FINAL not in e.free]
    expansion = _Expansion(region, narrow=bool(region.products))
    sums = {e: found for e in waiting if (found := expansion.of_term(e.operands[0].operands[0]))}
    if not sums:
        return region

    monomials = [m for found in sums.values() for m in found]
    pivots = dict.fromkeys(m.pivot for m in monomials if m.pivot)
    online = {pivot: _Online(pivot, [m for m in monomials if m.pivot == pivot]) for pivot in pivots}
    rewriter = Rewriter({e: e for e in region.exprs if not region.level[e]})
    for e in region.exprs:
        if _builtin(e) == "maximum" and (same := online.get(_Pivot(_unwidened(e.operands[0].operands[0]), 1, ()))):
            rewriter.done[e] = rewriter.expr(same.results[0])
        elif e in sums:
            totals = [online[m.pivot].total(m) if m.pivot else _plain_total(m, e.operands[0]) for m in sums[e]]  # type: ignore[arg-type]
            rewriter.done[e] = rewriter.expr(functools.reduce(functools.partial(_apply, "add"), totals))
            _normalize_for_narrow(region, e, rewriter)
    return replace(region, stores=tuple(replace(store, value=rewriter.expr(store.value)) for store in region.stores))


def _normalize_for_narrow(region: Region, total: Expr, rewriter: Rewriter) -> None:
    """Where exp(x - max) / total goes straight into 16 bits or fewer, takes three instructions for it instead of nine.

    The total is at least 1, so its reciprocal is safe. The exponent's rounding moves a result by at most 2^-17 of it.
    """
    (power,) = total.operands[0].operands
    shifted = power.operands[0] if _function(power) == "exp" else power
    x, peak = shifted.operands if _function(shifted) == "sub" else (None, None)
    if not peak or _builtin(peak) != "maximum" or peak.operands[0].operands != (x,):
        return
    for cast in (e for e in region.exprs if _function(e) == "cast" and is_narrow(e.dtype)):
        if _function(cast.operands[0]) == "div" and cast.operands[0].operands == (power, total):
            exponent = _apply("mul", rewriter.expr(shifted), _number(math.log2(math.e)))
            share = _apply("mul", _apply("exp2", exponent), _apply("reciprocal", rewriter.done[total]))
            rewriter.done[cast] = replace(cast, operands=(share,))
