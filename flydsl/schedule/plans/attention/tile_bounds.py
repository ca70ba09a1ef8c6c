"""Expressions for whether a mask holds in all of a tile, and whether it may hold anywhere in it.

They spare a `MaskSurvey` from looking at each score, where the mask compares positions with values that are the same
all over a tile, such as a sequence's length or an entry in a table of blocks.
"""

from __future__ import annotations

from flydsl import dtypes
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, Holds, IndexValue, Rewriter, in_order
from flydsl.schedule.plans.attention.exprs import OTHER, OWN, REPEAT, Space
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import is_dynamic

Bounds = tuple[Expr, Expr]  # the least and the most; of a condition, `always` and `ever`

_NEVER, _SURELY = (Constant(dtype=dtypes.bool_, value=truth) for truth in (False, True))
_WITHIN = "within"


def _apply(function: str, dtype: dtypes.DType, *operands: Expr) -> Expr:
    if function in ("and", "or"):
        decisive = _NEVER if function == "and" else _SURELY
        rest = [x for x in operands if x not in (_NEVER, _SURELY)]
        if decisive in operands or len(rest) < 2:
            return decisive if decisive in operands else next(iter(rest), operands[0])
    if function == "not" and operands[0] in (_NEVER, _SURELY):
        return _NEVER if operands[0] is _SURELY else _SURELY
    return Apply(dtype=dtype, operands=operands, function=function)


class _Analysis:
    def __init__(self, keep: Expr, space: Space, tile: tuple[int, int]) -> None:
        self.sizes = dict(zip((OWN, OTHER), tile, strict=True))
        extents = {OWN: space.rows, OTHER: space.others}
        corners = {name: variable(name, ceil_div(extents[name], n)) * n for name, n in self.sizes.items()}
        self.corner = Rewriter({}, corners)
        self.anywhere = {name: corners[name] + variable(_WITHIN + name, n) for name, n in self.sizes.items()}
        self.steady: set[Expr] = set()
        self.known: dict[Expr, Bounds | None] = {}
        for e in in_order([keep]):
            self._add(e)

    def _is_steady(self, index: Index) -> bool:
        inside = index.substitute(lambda v: None if v.source else self.anywhere.get(v.name))
        return not any(v.name.startswith(_WITHIN) or v.name == REPEAT for v in inside.variables)

    def _ends(self, index: Index) -> tuple[Index, Index] | None:
        low = high = Index((), index.constant)
        for atom, scale in index.terms:
            term, reach = Index(((atom, scale),)), 0
            if any(v.source and v.source not in self.steady for v in term.variables):
                return None
            if isinstance(atom, Variable) and atom.name in self.sizes and not is_dynamic(scale):
                reach = (self.sizes[atom.name] - 1) * scale
            elif not self._is_steady(term):
                return None
            start = self.corner.index(term)
            low, high = low + start + min(reach, 0), high + start + max(reach, 0)
        return low, high

    def _add(self, e: Expr) -> None:
        if self.steady.issuperset(e.inputs) and all(map(self._is_steady, e.indices)):
            self.steady.add(e)
            self.known[e] = (self.corner.expr(e),) * 2
        else:
            self.known[e] = self._bounds(e) or ((_NEVER, _SURELY) if e.dtype == dtypes.bool_ else None)

    def _bounds(self, e: Expr) -> Bounds | None:
        if isinstance(e, Holds | IndexValue):
            ends = list(filter(None, map(self._ends, e.indices)))
            lows, highs = zip(*ends, strict=True) if len(ends) == len(e.indices) else ((), ())
            fits = isinstance(e, Holds) or (e.dtype.is_integer and e.dtype.bits >= 32)
            return (
                (type(e)(dtype=e.dtype, indices=lows), type(e)(dtype=e.dtype, indices=highs)) if lows and fits else None
            )
        bounds = [each for x in e.operands if (each := self.known[x])]
        if not isinstance(e, Apply) or len(bounds) < len(e.operands):
            return None
        name, kind, (low, high), (other_low, other_high) = e.function, e.operands[0].dtype, bounds[0], bounds[-1]
        is_signed = kind.kind == "int"
        pairs: tuple[tuple[Expr, ...], ...] = ()
        if (name in ("and", "or") and kind == dtypes.bool_) or (name in ("add", "minimum", "maximum") and is_signed):
            pairs = (low, other_low), (high, other_high)
        elif name in ("sub", "ge", "gt") and is_signed:
            pairs = (low, other_high), (high, other_low)
        elif name in ("le", "lt") and is_signed:
            pairs = (high, other_low), (low, other_high)
        elif name == "not" and kind == dtypes.bool_:
            pairs = (high,), (low,)
        elif name == "cast" and is_signed and e.dtype.kind == "int" and e.dtype.bits >= kind.bits:
            pairs = (low,), (high,)
        return (_apply(name, e.dtype, *pairs[0]), _apply(name, e.dtype, *pairs[1])) if pairs else None


def tile_bounds(keep: Expr, space: Space, tile: tuple[int, int]) -> Bounds:
    """(always, ever), in which the own and the other row stand for the numbers of tiles. Unknown ones are constants."""
    return _Analysis(keep, space, tile).known[keep] or (_NEVER, _SURELY)


def in_partial_tiles(keep: Expr, space: Space, tile: tuple[int, int]) -> Expr:
    """The mask without the terms that are the same all over a tile. They would have made it full or empty."""
    analysis = _Analysis(keep, space, tile)
    while isinstance(keep, Apply) and keep.function in ("and", "or") and keep not in analysis.steady:
        rest = [x for x in keep.operands if x not in analysis.steady]
        if len(rest) != 1:
            break
        (keep,) = rest
    return keep
