"""`ElementwiseRank2`: each block takes a tile over two axes, and the other axes count batches of tiles."""

from __future__ import annotations

import math

from flydsl.lower.module import Module
from flydsl.lower.passes import Passes
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.lower.spelling import type_name
from flydsl.schedule.ir.buffers import dense
from flydsl.schedule.ir.index import Index, dot, unflatten, variable
from flydsl.schedule.ir.region import IterationSpace
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.plans.elementwise.planning import staged_loads
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import gcd


def _matrices(space: IterationSpace, axes: tuple[int, int] | None) -> tuple[Index, int, int, int]:
    """The iteration space's flat position in terms of (batch, i, j), and the extents of those."""
    if axes is None:
        return variable("j", space.cols), 1, 1, space.cols
    others = [axis for axis in space.col_axes if axis not in axes]
    batches, (height, length) = math.prod(space.shape[axis] for axis in others), (space.shape[axis] for axis in axes)
    coordinates = list(unflatten(variable("batch", batches), space.shape, others))
    coordinates[axes[0]], coordinates[axes[1]] = variable("i", height), variable("j", length)
    return dot(coordinates, dense(space.shape, space.col_axes)), batches, height, length


def expand(module: Module) -> str:
    kernel, fields = module.kernel, module.kernel.plan.pinned()
    rows, cols, width = fields["rows"], fields["cols"], fields["width"]
    threads = (fields["threads_y"], fields["threads_x"])
    flat, batches, height, length = _matrices(kernel.region.space, fields.get("axes"))
    down, across = ceil_div(height, rows), ceil_div(length, cols)
    module.reach(batches * down * rows * across * cols)

    module.line(f"layout = fx.make_layout(({batches}, {down}, {across}), ({down * across}, {across}, 1))")
    module.line("batch, row, col = map(Index, fx.idx2crd(block_number, layout).unpack())")
    module.line(f"tile = blocks.Tile({module.extent(height, length)}, {(rows, cols)}, (row, col), {threads}, {width})")
    outer = Scope(module, [], 1, "blocks.Live()")

    def scope(row_width: int, col_width: int) -> Scope:
        i = variable("at.row", ceil_div(height, row_width)) * row_width + variable(ELEMENT, row_width)
        j = variable("at.col", ceil_div(length, col_width)) * col_width + variable(ELEMENT, col_width)
        return Scope(module, [{COL: flat}, {"i": i, "j": j}], row_width * col_width, "at.live", outer)

    passes = Passes(outer, lambda: scope(1, width))
    if staged := staged_loads(kernel.region, fields.get("axes"), rows):
        module.line("shared = fx.SharedAllocator()")
    for load in staged:
        row_width = gcd(module.target.access_bytes // load.dtype.itemsize, rows, height)
        source = passes.source(load, scope(row_width, 1))
        passes.sources[load] = source._replace(is_vector=True)
        module.line(f"{source.name} = tile.transposed(shared, {type_name(load.dtype)}, {row_width}, {source.name})")
    module.line(f"tile.run({passes.body(kernel.stores)})")
    return module.text(batches * down * across, math.prod(threads))
