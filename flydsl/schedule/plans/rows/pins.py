"""Reads a stage's directives as fields of a plan that sweeps along rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.axes import Axis, no_plan
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.ordering import sort_axes
from flydsl.schedule.language.pins import Pins, check_loop, pin_lanes, pin_order
from flydsl.schedule.language.roles import divides, inner_extent, merge_warps, pin_roles, roles_of
from flydsl.schedule.plans.records import RowPipeline
from flydsl.sizes import upper_bound
from flydsl.targets import Target

_COLUMN_ROLES = ("step", "unroll", "cluster", "warp", "thread", "vector")
_ROW_ROLES = ("block", "warp", "thread", "vector")


def pin_rows(pins: Pins, region: Region, stages: Sequence[Stage], target: Target) -> None:
    pin_lanes(pins, target)
    for stage in stages:
        pin_order(pins, region, stage)
        if stage.memory:
            if len(region.passes) == 1:
                message = f"store_in: the kernel of {stage.name} makes one pass over a row, so it keeps nothing"
                raise ScheduleError(message, kind="no plan", location=stage.memory.location)
            pins.set_kind(RowPipeline, stage.memory.location)
            pins.set("residence", stage.memory.arguments["memory"], stage.memory.location)
        if stage.is_shaped:
            _pin_axes(pins, region, stage, target)
        if stage.reduce_axes and stage.placed and stage.placed.consumer:
            check_loop(stage, sort_axes(region.space, stage.placed.consumer)[1], "rows")


def _pin_axes(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    row_axes, column_axes = sort_axes(region.space, stage)
    for axis in stage.reduce_axes:
        if axis.touched and axis not in column_axes:
            raise no_plan(f"{axis} does not run along its kernel's columns", axis)
    row, column = _innermost(row_axes, "block"), _innermost(column_axes, None)
    across, along = roles_of(row, _ROW_ROLES), merge_warps(roles_of(column, _COLUMN_ROLES), target)
    if (
        blocked := next((axis for axis in row_axes if axis.touched and upper_bound(axis.extent) > 1), None)
    ) and not across:
        pins.set("rows", 1, blocked.location)  # a block with more might straddle the bound axis
    if row and across:
        pins.set("rows", math.prod(axis.extent for role, axis in across.items() if role != "block"), row.location)
        if "warp" in across:
            rows_in_warp = across["thread"].extent if "thread" in across else 1
            if target.wave % rows_in_warp:
                raise no_plan(f"{rows_in_warp} rows do not divide a warp of {target.wave}", across["warp"])
            pins.set("lanes", target.wave // rows_in_warp, across["warp"].location)
    if "vector" in across:
        if "vector" in along:
            raise ScheduleError("only one axis can be vectorized", location=along["vector"].location)
        pins.set("vector_axis", "rows", across["vector"].location)
        pins.set("width", across["vector"].extent, across["vector"].location)
    if column and along:
        names = {"unroll": "unroll", "cluster": "cluster", "thread": "lanes"}
        if "vector" not in across:
            names["vector"] = "width"
            pins.set("vector_axis", "columns", column.location)
        pin_roles(pins, column, along, _COLUMN_ROLES, names)


def _innermost(axes: Sequence[Axis], outer_binding: str | None) -> Axis | None:
    """The last of some axes that run as one, which alone may be split."""
    axes = [axis for axis in axes if axis.extent != 1 or axis.parts] or list(axes)
    for axis in axes[:-1]:
        if axis.touched and [leaf.binding for leaf in axis.leaves()] != [outer_binding]:
            raise no_plan(f"{axis} runs as one loop with {axes[-1].name}, so split only that one, or fuse them", axis)
    if not axes:
        return None
    last = axes[-1]
    if not divides(last, axes[:-1]):
        message = f"{last} runs as one loop with {axes[0].name}, so {inner_extent(last)} must divide its extent"
        raise no_plan(f"{message}; or fuse them first", last)
    return last
