"""The shape of tile program that dots and attention share. Their tuned engines print it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.ir.tile_ops import Accumulate, Compute, Distribute, Keep, Level, TileLoop
from flydsl.schedule.ir.tiles import Statement
from flydsl.sizes import Extent


@dataclass(frozen=True)
class Accumulators:
    """A tile of sums, laid out as the instruction that adds to them wants."""

    PRINTER: ClassVar[str] = ""

    tile: tuple[int, Extent]
    units: str

    def describe(self) -> str:
        return f"{list(self.tile)} sums on {self.units}"


def accumulating(
    kernel: Kernel, layout: Accumulators, tiles: Extent, steps: Extent, staged: dict[Expr, Level], *held: Statement
) -> Distribute:
    """After the statements `held`, a loop stages operands and accumulates. One pass then finishes the tile."""
    region = kernel.region
    sums = tuple(region.contractions)
    levels = dict.fromkeys(staged.values())
    step: list[Statement] = [Keep(tuple(x for x in staged if staged[x] == level), level) for level in levels]
    loop = TileLoop("pipelined", steps, [*step, Accumulate(sums)], (sums,))
    reductions = (*region.reductions, *region.column_reductions)
    passes: list[Statement] = [Compute((), reductions, "block")] * bool(reductions)
    passes += [Compute(tuple(kernel.stores))] * bool(kernel.stores)
    return Distribute(region, layout, tiles, [*held, loop, *passes])
