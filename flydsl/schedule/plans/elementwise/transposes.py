"""Finds the loads that run across an elementwise kernel's output, and the axes that a tile for them covers."""

from __future__ import annotations

import math

from flydsl.schedule.ir.buffers import dense
from flydsl.schedule.ir.index import Index
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, Load
from flydsl.sizes import Extent, is_dynamic, magnitude, upper_bound

TILE = 64
LEAST_TILED_EXTENT = 8


def _axis_step(region: Region, offset: Index, axis: int) -> Extent:
    space = region.space
    return offset.step(COL, dense(space.shape, space.col_axes)[axis]) if upper_bound(space.shape[axis]) > 1 else 0


def fastest_axis(region: Region) -> int | None:
    return next((axis for axis in reversed(region.space.col_axes) if upper_bound(region.space.shape[axis]) > 1), None)


def _crosses(region: Region, load: Load, row_axis: int, col_axis: int) -> bool:
    direct = not any(v.source for index in load.indices for v in index.variables)
    down, across = (_axis_step(region, load.offset, axis) for axis in (row_axis, col_axis))
    return direct and down == 1 and magnitude(across) > 1


def run_of(region: Region, axis: int, count: int) -> tuple[int, ...]:
    """The axis and the next slower ones, `count` in all, slowest first. Axes of one element do not count."""
    order = [each for each in region.space.col_axes if each == axis or region.space.shape[each] != 1]
    return tuple(order[: order.index(axis) + 1][-count:])


def joined(region: Region, axis: int, other: int) -> int:
    """How many axes, from this one on, a tile takes as one, as it does the height and width of a small image."""
    shape, count = region.space.shape, 1
    offsets = [load.offset for load in region.loads] + [store.offset for store in region.stores]
    if is_dynamic(*shape) or any(load.guards for load in region.loads):
        return 1
    while len(run := run_of(region, axis, count + 1)) > count and run[0] != other:
        length = math.prod(shape[each] for each in run[1:])
        steps = ((_axis_step(region, offset, run[0]), _axis_step(region, offset, axis)) for offset in offsets)
        if length % TILE == 0 or not all(outer == inner * length for outer, inner in steps):
            break
        count += 1
    return count


def crossing_axis(region: Region) -> int | None:
    """The axis along which the most bytes of transposed input are contiguous."""
    if (fastest := fastest_axis(region)) is None:
        return None

    def is_long(axis: int, other: int) -> bool:
        run = run_of(region, axis, joined(region, axis, other))
        return upper_bound(math.prod(region.space.shape[each] for each in run)) >= LEAST_TILED_EXTENT

    crossing = {
        axis: sum(load.buffer.nbytes for load in region.loads if _crosses(region, load, axis, fastest))
        for axis, extent in enumerate(region.space.shape)
        if upper_bound(extent) > 1 and axis != fastest
    }
    tiled = (axis for axis in crossing if crossing[axis] and is_long(axis, fastest) and is_long(fastest, axis))
    return max(tiled, key=crossing.__getitem__, default=None)


def staged_loads(region: Region, axes: tuple[int, int] | None, rows: int) -> list[Load]:
    """The loads that go through shared memory, for tiles of `rows` rows over `axes`."""
    return [load for load in region.loads if axes and rows > 1 and _crosses(region, load, *axes)]
