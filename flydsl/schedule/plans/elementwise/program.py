"""The tile programs of `ElementwiseVector`, `ElementwisePack` and `ElementwiseRank2`, with their layouts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from flydsl.schedule.ir.buffers import dense
from flydsl.schedule.ir.index import Index, dot, unflatten, variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.tile_ops import Compute, Distribute, Keep, Privatize, TileLoop
from flydsl.schedule.ir.tiles import Statement, TileProgram
from flydsl.schedule.plans.elementwise.bins import on_chip
from flydsl.schedule.plans.elementwise.transposes import run_of, staged_loads
from flydsl.schedule.plans.generic import generic_program
from flydsl.schedule.plans.records import ElementwiseRank2, Generic
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent
from flydsl.targets import Target


@dataclass(frozen=True)
class Flat:
    """A block takes one run of the flattened space, and each thread `unroll` vectors that lie `threads` apart."""

    PRINTER: ClassVar[str] = "elementwise_vector.FlatPrinter"

    threads: int
    width: int
    unroll: int

    def describe(self) -> str:
        return f"{self.unroll} x {self.width} elements for each thread, in memory order"


@dataclass(frozen=True)
class Rank2:
    """The space is `shape` (batches, i, j), in which `flat` is the column. A block takes a `tile` over (i, j)."""

    PRINTER: ClassVar[str] = "elementwise_rank2.Rank2Printer"

    flat: Index
    shape: tuple[Extent, Extent, Extent]
    tile: tuple[int, int]
    threads: tuple[int, int]
    width: int

    @property
    def grid(self) -> tuple[Extent, Extent, Extent]:
        return self.shape[0], ceil_div(self.shape[1], self.tile[0]), ceil_div(self.shape[2], self.tile[1])

    def describe(self) -> str:
        return f"{list(self.tile)} on {list(self.threads)} threads, in vectors of {self.width}"


def elementwise_program(kernel: Kernel, target: Target) -> TileProgram:
    if isinstance(kernel.plan, Generic):
        return generic_program(kernel)
    if isinstance(kernel.plan, ElementwiseRank2):
        return _rank2(kernel)
    threads = kernel.plan.pinned()["threads"]
    parts = [_flat(part, threads) for part in kernel.parts or [kernel]]
    if bins := on_chip(kernel, target):
        runs = TileLoop("persistent", ceil_div(parts[0].blocks, bins.blocks), [*parts])
        return TileProgram(bins.blocks, threads, body=[Privatize(kernel.stores[0], bins.size, bins.copies, [runs])])
    return TileProgram(sum(part.blocks for part in parts), threads, body=[*parts])


def _flat(kernel: Kernel, threads: int) -> Distribute:
    width, unroll = (kernel.plan.pinned()[name] for name in ("width", "unroll"))
    blocks = ceil_div(ceil_div(kernel.region.cols, width), threads * unroll)
    return Distribute(kernel.region, Flat(threads, width, unroll), blocks, [Compute(tuple(kernel.stores))])


def _rank2(kernel: Kernel) -> TileProgram:
    fields, region = kernel.plan.pinned(), kernel.region
    tile, threads = (fields["rows"], fields["cols"]), (fields["threads_y"], fields["threads_x"])
    layout = Rank2(*_matrices(region, fields.get("axes"), fields.get("spans", (1, 1))), tile, threads, fields["width"])
    body: list[Statement] = [Compute(tuple(kernel.stores))]
    if staged := staged_loads(region, fields.get("axes"), tile[0]):
        body.insert(0, Keep(tuple(staged), "shared"))
    blocks = math.prod(layout.grid)
    return TileProgram(blocks, math.prod(threads), body=[Distribute(region, layout, blocks, body)])


def _matrices(
    region: Region, axes: tuple[int, int] | None, spans: tuple[int, int]
) -> tuple[Index, tuple[Extent, Extent, Extent]]:
    space = region.space
    if axes is None:
        return variable("j", space.cols), (1, 1, space.cols)
    down, across = (run_of(region, axis, count) for axis, count in zip(axes, spans, strict=True))
    runs = [axis for axis in space.col_axes if axis not in down + across], down, across
    batches, height, length = extents = [math.prod(space.shape[axis] for axis in run) for run in runs]
    parts = (
        unflatten(variable(name, n), space.shape, run)
        for name, n, run in zip(("batch", "i", "j"), extents, runs, strict=True)
    )
    coordinates = [a + b + c for a, b, c in zip(*parts, strict=True)]
    return dot(coordinates, dense(space.shape, space.col_axes)), (batches, height, length)
