"""Reads a stage's directives as fields of an elementwise plan."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.language.axes import Axis, no_plan
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.pins import Pins, pin_order
from flydsl.schedule.language.roles import divides, merge_warps, pin_roles, roles_of
from flydsl.schedule.plans.records import ElementwiseRank2, ElementwiseVector
from flydsl.targets import Target

_FLAT_ROLES = ("block", "unroll", "warp", "thread", "vector")
_TILE_ROLES = ("block", "unroll", "thread", "vector")


def pin_elementwise(pins: Pins, region: Region, stages: Sequence[Stage], target: Target) -> None:
    for stage in stages:
        pin_order(pins, region, stage)
        if stage.memory:
            memory, location = stage.memory.arguments["memory"], stage.memory.location
            if memory == "shared" and not any(load.offset.step(COL) not in (0, 1) for load in region.loads):
                message = f"store_in: the kernel of {stage.name} has no transposed input and no row to keep"
                raise ScheduleError(message, kind="no plan", location=location)
            pins.set_kind(ElementwiseRank2 if memory == "shared" else ElementwiseVector, location)
        if stage.is_shaped:
            _pin_axes(pins, region, stage, target)


def _pin_axes(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    if stage.value.shape != region.space.shape or any(axis.touched for axis in stage.reduce_axes):
        message = f"{stage.value} does not have its kernel's shape, {list(region.space.shape)}"
        raise ScheduleError(message, kind="no plan", location=stage.location)
    order = [stage.axes[k] for k in region.space.col_axes if stage.axes[k].extent != 1 or stage.axes[k].touched]
    if not order:
        return
    *outer, last = order
    tiled = [axis for axis in outer if axis.touched and [leaf.binding for leaf in axis.leaves()] != ["block"]]
    if len(tiled) > 1:
        raise no_plan(f"a block's tile spans the fastest axis and one other, but {len(tiled) + 1} are split", tiled[0])
    if last.into or not (tiled or _needs_tiles(pins, last, outer)):
        if tiled or not divides(last, outer):
            message = f"a fused fastest axis runs as one loop with all the others, so split only {last.into}"
            raise no_plan(f"{message}, by extents that divide it", last)
        pins.set_kind(ElementwiseVector, last.location)
        names = {"unroll": "unroll", "thread": "threads", "vector": "width"}
        if found := merge_warps(roles_of(last, _FLAT_ROLES), target):
            pin_roles(pins, last, found, _FLAT_ROLES, names)
        return
    if any(axis.into for axis in tiled):
        raise no_plan("no plan tiles a fused axis; split the last of its axes instead", tiled[0])

    pins.set_kind(ElementwiseRank2, stage.location)
    row = tiled[0] if tiled else None
    if row:
        pins.set("axes", (stage.axes.index(row), stage.axes.index(last)), row.location)
    elif any(axis.touched for axis in outer):
        pins.set("rows", 1, stage.location)
    for axis, extent, names in ((row, "rows", {"thread": "threads_y"}), (last, "cols", {"thread": "threads_x"})):
        found = roles_of(axis, _TILE_ROLES if axis is last else _TILE_ROLES[:-1])
        if axis is None or not found:
            continue
        if axis is last:
            names["vector"] = "width"
        if not _is_bare_tile(axis):
            pin_roles(pins, axis, found, _TILE_ROLES, names)
        if axis.leaves()[0].binding or "thread" in found:
            pins.set(extent, math.prod(part.extent for role, part in found.items() if role != "block"), axis.location)


def _needs_tiles(pins: Pins, last: Axis, outer: Sequence[Axis]) -> bool:
    """Whether blocks that walk the elements in one loop would not do what the directives say."""
    straddles = any(axis.touched for axis in outer) and not last.touched
    return straddles or _is_bare_tile(last) or not divides(last, outer) or pins.kind is ElementwiseRank2


def _is_bare_tile(axis: Axis) -> bool:
    """Whether only the tile's extent is given, as `tile` leaves it."""
    return [leaf.binding for leaf in axis.leaves()] == ["block", None]
