"""The lists by which a kernel skips masked tiles, in the form of `blocks.attention.Lists`.

A mask of positions is analysed here, if it meets no dynamic size. Any other gets a kernel that looks at it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Constant, Expr
from flydsl.schedule.plans.attention.exprs import HEAD, OTHER, OWN, REPEAT, BlockMask, Space
from flydsl.schedule.plans.attention.intervals import Bounds, UnboundedError, bounds
from flydsl.schedule.plans.attention.records import MaskSurvey
from flydsl.schedule.plans.attention.tile_bounds import tile_bounds
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

HEADER = 2
_MOST_ANALYSED = 1 << 22  # tiles
_LEAST_STEPS_FOR_BLOCK_MASK = 3  # steps: a shorter walk is not worth a launch
_BLOCK_MASK_THREADS = 512


class TileLists(NamedTuple):
    """`descending` says that the last own tiles have the longest walks."""

    buffer: Buffer
    descending: bool
    survey: Kernel | None = None


def tile_lists(keep: Expr, space: Space, tile: tuple[int, int], target: Target, by_key: bool) -> TileLists | None:
    extents = {BATCH: space.batches, HEAD: space.heads, OWN: ceil_div(space.rows, tile[0])}
    across = ceil_div(space.others, tile[1])
    shape = (*(extent if name in keep.free else 1 for name, extent in extents.items()), HEADER + across)
    if upper_bound(across) == 1:
        return None
    if not is_dynamic(*shape, space.rows, space.others) and math.prod(shape) <= _MOST_ANALYSED:
        try:
            table = _analysed(keep, space, tile, shape)
            buffer = Buffer("tiles", "literal", dtypes.int32, shape, row_major(shape), data=table)
            return TileLists(buffer, bool(table[:, :, -1, 1].sum() > table[:, :, 0, 1].sum()))
        except UnboundedError:
            pass
    if not _LEAST_STEPS_FOR_BLOCK_MASK <= upper_bound(across) <= target.shared_bytes:
        return None
    buffer, iteration_space = (
        Buffer("tiles", "temporary", dtypes.int32, shape, row_major(shape)),
        IterationSpace(shape, (0, 1, 2), (3,)),
    )
    operands: tuple[Expr, ...] = tile_bounds(keep, space, tile)
    operands += (keep,) * any(isinstance(e, Constant) for e in operands)
    survey = BlockMask(dtype=dtypes.int32, operands=operands, space=space, tile=tile)
    store = Store(
        buffer,
        variable(ROW, iteration_space.rows) * iteration_space.cols + variable(COL, iteration_space.cols),
        survey,
        "element",
    )
    kernel = Kernel(
        Region(iteration_space, (store,)), MaskSurvey(_BLOCK_MASK_THREADS), "the mask is not known until it runs"
    )
    return TileLists(buffer, not by_key, kernel)  # most masks are causal too


def _analysed(keep: Expr, space: Space, tile: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    grid = (*shape[:3], shape[3] - HEADER)
    boxes: dict[str, Bounds] = {REPEAT: (np.array(0), np.array(space.repeats - 1))}
    axes = {
        BATCH: (1, shape[0]),
        HEAD: (1, shape[1]),
        OWN: (tile[0], space.rows),
        OTHER: (tile[1], space.others),
    }
    for (name, (size, extent)), numbers in zip(axes.items(), np.indices(grid, sparse=True), strict=True):
        boxes[name] = numbers * size, np.minimum((numbers + 1) * size, extent) - 1
    always, ever = (np.broadcast_to(x != 0, grid) for x in bounds(keep, boxes))
    kinds = np.where(ever, always & (np.arange(grid[3]) < space.others // tile[1]), 2)
    header = np.stack([(kinds == 0).sum(-1), (kinds < 2).sum(-1)], -1)
    return np.concatenate([header, np.argsort(kinds, -1, kind="stable")], -1).astype(np.int32)
