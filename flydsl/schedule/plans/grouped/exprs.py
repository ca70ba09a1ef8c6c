"""The expression of a grouped product, and how a `grouped_dot` node becomes one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from flydsl.errors import Location
from flydsl.graph.ir.core import Value
from flydsl.schedule.ir.index import recombine, variable
from flydsl.schedule.ir.region import IterationSpace
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Contraction, K, M, N, Prefix, Product, Reduction, in_order

if TYPE_CHECKING:
    from flydsl.schedule.fusion.builder import Builder, Building, Coordinates


@dataclass(eq=False, kw_only=True)
class GroupedProduct(Product):
    """Its third operand is where the group `batch` ends, along the rows or the terms, whichever it `cuts`.

    Where rows are cut, its shape has a batch of 1, and only B and the ends depend on the group.
    """

    cuts: str
    groups: int
    origin: Location | None
    family: ClassVar[str] = "grouped"

    @property
    def extents(self) -> dict[str, int]:
        return super().extents | {BATCH: self.groups}


def spaces(value: Value, stored: Sequence[Value]) -> list[IterationSpace]:
    """The product's own, and one of half its columns if a result has that, as a gated activation does."""
    *others, n = value.shape
    is_halved = n % 2 == 0 and any(each.shape == (*others, n // 2) for each in stored)
    widths = (n, n // 2) if is_halved else (n,)
    return [IterationSpace((1, *others, width)[-3:], (0, 1), (2,)) for width in widths]


def build(builder: Builder, value: Value, at: Coordinates) -> Building:
    """A run of the product's columns is a product too."""
    from flydsl.schedule.fusion.builder import Unfusable

    (a, b, ends), space, cuts = value.node.operands, builder.space, value.node.attrs["cuts"]
    (m, k), (groups,) = a.shape, ends.shape
    batches, row = (1, at[0]) if cuts == "rows" else (groups, recombine(at[0] * m + at[1]))
    first = at[-1] - variable(COL, space.cols)
    is_run = not first.variables and first.constant in (0, value.shape[-1] - space.cols)
    if batches * m != space.rows or row != variable(ROW, space.rows) or not is_run:
        raise Unfusable(f"{value.name} is not read once, element for element, by the kernel's results")
    group, depth = variable(BATCH, groups), variable(K, k)
    operands = (
        (yield a, (variable(M, m), depth), ()),
        (yield b, (group,) * (cuts == "rows") + (variable(N, space.cols) + first, depth), ()),
        (yield ends, (group,), ()),
    )
    if any(isinstance(e, Reduction | Contraction | Prefix) for e in in_order(operands)):
        raise Unfusable(f"an operand of {value.name} has to be complete before the product starts")
    fields = {"shape": (batches, m, space.cols, k), "tf32": value.node.attrs["tf32"], "origin": value.node.location}
    return builder.make(GroupedProduct, dtype=value.dtype, operands=operands, cuts=cuts, groups=groups, **fields)
