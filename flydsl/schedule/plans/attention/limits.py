"""Reads a mask as linear conditions on positions, from which a block finds its tiles at any length."""

from __future__ import annotations

from typing import NamedTuple

from flydsl.schedule.ir.index import Index, Variable
from flydsl.schedule.ir.scalar import BATCH, Apply, Expr, Holds
from flydsl.schedule.plans.attention.exprs import HEAD, OTHER, OWN
from flydsl.sizes import is_dynamic

FIRST, LAST = "first", "last"  # of a tile's own rows


class Limit(NamedTuple):
    """As `blocks.attention.Limit`, in the batch, the head, FIRST and LAST. `slope` is the own row's scale."""

    scale: int
    slope: int
    least: Index
    most: Index


def limits_of(keep: Expr) -> tuple[Limit, ...] | None:
    """None unless the mask is a conjunction of such conditions."""
    limits: list[Limit | None] = []
    stack = [keep]
    while stack:
        e = stack.pop()
        if isinstance(e, Apply) and e.function == "and":
            stack += e.operands
        elif isinstance(e, Holds):
            limits += map(_limit, e.indices)
        else:
            return None
    return None if None in limits else tuple(dict.fromkeys(filter(None, limits)))


def _limit(guard: Index) -> Limit | None:
    scales, ends = {OWN: 0, OTHER: 0}, [Index((), guard.constant)] * 2
    for atom, scale in guard.terms:
        term = Index(((atom, scale),))
        names = {v.name for v in term.variables}
        if any(v.source for v in term.variables):
            return None
        if isinstance(atom, Variable) and atom.name in scales and not is_dynamic(scale):
            scales[atom.name] = scale
            rows = (Variable(name, atom.extent) for name in ((FIRST, LAST) if scale > 0 else (LAST, FIRST)))
            parts = [Index(((row, scale),) if atom.name == OWN else ()) for row in rows]
        elif OTHER in names:
            return None
        else:
            parts = [term] * 2 if names <= {BATCH, HEAD} else [Index((), bound) for bound in term.bounds]
        ends = [end + part for end, part in zip(ends, parts, strict=True)]
    return Limit(scales[OTHER], scales[OWN], *ends)


def descends(limits: tuple[Limit, ...]) -> bool:
    """Whether the last own tiles have the longest walks."""
    return sum(limit.slope for limit in limits) > 0
