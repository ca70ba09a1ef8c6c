"""The expressions of attention: sums over *other* rows, for each *own* row, whose weights come from products.

The own rows are queries, except in the gradients of k and v, where they are keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.graph.ir.core import Node
from flydsl.schedule.ir.index import Index
from flydsl.schedule.ir.scalar import BATCH, ROW, Contraction, Expr, K
from flydsl.sizes import Extent, upper_bound

HEAD, REPEAT, OWN, OTHER, FEATURE = "head", "repeat", "own", "other", K


@dataclass(frozen=True)
class Space:
    """Each own row meets `repeats` x `others` other rows. `row` is the region's row, from batch, head and own."""

    batches: Extent
    heads: Extent
    rows: Extent
    others: Extent
    repeats: int
    row: Index

    @property
    def shape(self) -> tuple[Extent, ...]:
        return self.batches, self.heads, self.rows, self.others

    @property
    def largest(self) -> Space:
        """For choosing a plan."""
        batches, heads, rows, others = map(upper_bound, self.shape)
        return Space(batches, heads, rows, others, self.repeats, self.row)


@dataclass(eq=False, kw_only=True)
class Score(Expr):
    """The product of an own and an other row, in the pair of matrices at `position`."""

    position: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset({BATCH, HEAD, REPEAT, OWN, OTHER})


@dataclass(eq=False, kw_only=True)
class InSpace(Contraction):
    space: Space
    family: ClassVar[str] = "attention"

    @property
    def extents(self) -> dict[str, int]:
        space = self.space
        return {BATCH: space.batches, HEAD: space.heads, REPEAT: space.repeats, OWN: space.rows, OTHER: space.others}


@dataclass(eq=False, kw_only=True)
class Weighted(InSpace):
    """Its operands are the mask, the weight, the summed matrix, and then an own and an other matrix for each `Score`.

    With a `gain`, the weights are the softmax of `gain` times the weight, times any last operand after those. The
    region's col is the summed feature.
    """

    node: Node
    depths: tuple[int, ...]  # of each pair
    gain: float | None

    @property
    def extents(self) -> dict[str, int]:
        return super().extents | {FEATURE: max(*self.depths, *(value.shape[3] for value in self.node.operands[:3]))}


@dataclass(eq=False, kw_only=True)
class Statistic(Expr):
    """The peak (`position` 0) or the total (1) of its operand's softmax."""

    position: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset({ROW})


@dataclass(eq=False, kw_only=True)
class BlockMask(InSpace):
    """The lists of the tiles, of `tile` own and other rows, that a mask leaves.

    Its operands are the `tile_bounds` of the mask, and then the mask itself if those are not enough.
    """

    tile: tuple[int, int]
