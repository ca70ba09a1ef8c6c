"""Reads the directives of a kernel's stages as pinned fields of its plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flydsl.errors import Location, Refusal, ScheduleError
from flydsl.schedule.directives import Axis, Stage, Tile
from flydsl.schedule.families import hook
from flydsl.schedule.plans import ElementwiseRank2, ElementwiseVector, Plan
from flydsl.schedule.region import Region
from flydsl.targets import Target

# The roles that the parts of one axis can take, outermost first. "step" is a serial loop.
_COLUMN_ROLES = ("step", "unroll", "cluster", "warp", "thread", "vector")
_ROW_ROLES = ("block", "warp", "thread", "vector")
_FLAT_ROLES = ("block", "unroll", "warp", "thread", "vector")
_TILE_ROLES = ("block", "unroll", "thread", "vector")
_PREFERENCE = ("thread", "vector", "unroll", "warp", "cluster", "step", "block")  # for an inner part left unbound


@dataclass
class Pins:
    """Plan fields, each with the line that set it. "lanes" is the threads of one block on one row."""

    kind: type[Plan] | None = None
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, Location | None] = field(default_factory=dict)

    def set(self, name: str, value: Any, location: Location | None) -> None:
        if self.values.setdefault(name, value) != value:
            message = f"{name}={value} contradicts {name}={self.values[name]} from {self.lines[name]}"
            raise ScheduleError(f"{message}, which is for the same kernel; drop one of them", location=location)
        self.lines.setdefault(name, location)

    def set_kind(self, kind: type[Plan], location: Location | None) -> None:
        if self.kind not in (None, kind):
            message = f"{kind.__name__} contradicts {self.kind.__name__} from {self.lines['plan']}"
            raise ScheduleError(f"{message}, which is for the same kernel; drop one of them", location=location)
        self.kind = kind
        self.lines.setdefault("plan", location)

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def refusal(self, message: str, kind: Refusal, *names: str) -> ScheduleError:
        """An error at the line that pinned the first of `names`, or else anything."""
        lines = [self.lines.get(name) for name in (*names, *self.lines)]
        return ScheduleError(message, kind=kind, location=next(filter(None, lines), None))


def read_pins(region: Region, stages: Sequence[Stage], target: Target) -> Pins:
    pins = Pins()
    for stage in stages:
        for record, location in stage.records:
            pins.set_kind(type(record), location)
            for name, value in record.pinned().items():
                pins.set(name, value, location)
    for stage in stages:
        if region.family:
            hook(region.family, "pin_{}")(pins, region, stage, target)
            continue
        if any(axis.touched for axis in stage.axes + stage.reduce_axes):
            (_pin_elementwise if region.is_elementwise else _pin_rows)(pins, region, stage, target)
        if stage.reduce_axes and stage.placed and stage.placed.consumer and not region.is_elementwise:
            _check_loop(region, stage, stage.placed.consumer)
    return pins


def _no_plan(message: str, axis: Axis) -> ScheduleError:
    return ScheduleError(message, kind="no plan", location=axis.leaves()[-1].location or axis.location)


def _roles(axis: Axis | None, roles: Sequence[str]) -> dict[str, Axis]:
    """Gives each part of the axis a role, in order. An unbound outermost part gets none: heuristics divide it."""
    if axis is None or not axis.touched:
        return {}
    leaves = axis.leaves()
    if leaves[0].binding is None:
        leaves, roles = leaves[1:], roles[1:]
    fitting = [
        chosen
        for chosen in itertools.combinations(roles, len(leaves))
        if all(leaf.binding in (None, role) for leaf, role in zip(leaves, chosen, strict=True))
    ]
    if not fitting:
        nest = ", ".join(leaf.binding or "unbound" for leaf in axis.leaves())
        hint = "; rfactor spreads a reduction over blocks" if "block" not in roles and "block" in nest else ""
        raise _no_plan(
            f"no plan runs {axis} as ({nest}): its parts can be {', '.join(roles)}, in that order{hint}", axis
        )
    best = min(fitting, key=lambda chosen: sorted(map(_PREFERENCE.index, chosen)))
    return dict(zip(best, leaves, strict=True))


def _pin_roles(pins: Pins, axis: Axis, found: dict[str, Axis], roles: Sequence[str], names: dict[str, str]) -> None:
    """Pins `names[role]` for each role: to its part's extent, or to 1 if the parts leave no room for it."""
    first = 0 if axis.leaves()[0].binding not in (None, "block") else min(map(roles.index, found))
    for role, name in names.items():
        if role in found:
            pins.set(name, found[role].extent, found[role].location)
        elif roles.index(role) >= first and set(found) != {"block"}:
            pins.set(name, 1, axis.location)


def _merge_warps(found: dict[str, Axis], target: Target) -> dict[str, Axis]:
    """Turns (warp, thread) into one thread part."""
    if "warp" not in found:
        return found
    warp, lanes = found["warp"], found["thread"].extent if "thread" in found else 1
    if lanes != target.wave:
        raise _no_plan(f"a warp axis needs a thread axis of {target.wave} inside it on {target}, not {lanes}", warp)
    merged = Axis(warp.stage, warp.name, warp.extent * lanes, warp.reduced, location=warp.location)
    return {role: axis for role, axis in found.items() if role != "warp"} | {"thread": merged}


def _innermost(axes: Sequence[Axis], outer_binding: str | None) -> Axis | None:
    """The last of some axes that run as one, which alone may be split."""
    axes = [axis for axis in axes if axis.extent != 1 or axis.parts] or list(axes)
    for axis in axes[:-1]:
        if axis.parts or axis.binding not in (None, outer_binding):
            raise _no_plan(f"{axis} runs as one loop with {axes[-1].name}, so split and bind only that one", axis)
    if not axes:
        return None
    last = axes[-1]
    inner = math.prod(leaf.extent for leaf in last.leaves()[1:])
    if len(axes) > 1 and last.extent % inner:
        raise _no_plan(f"{last} runs as one loop with {axes[-2].name}, so {inner} must divide its extent", last)
    return last


def _sort_axes(region: Region, stage: Stage) -> tuple[list[Axis], list[Axis]]:
    """The stage's axes that are the region's rows, and those that are its columns."""
    frame, shape = region.frame, stage.value.shape
    if shape == frame.shape:
        return [stage.axes[k] for k in frame.row_axes], [stage.axes[k] for k in frame.col_axes]
    if math.prod(shape) == frame.rows:
        return list(stage.axes), list(stage.reduce_axes)
    for count in range(len(shape) + 1):
        if (math.prod(shape[:count]), math.prod(shape[count:])) == (frame.rows, frame.cols):
            return list(stage.axes[:count]), list(stage.axes[count:])
    message = f"the axes of {stage.value} are not those of its kernel, {frame.rows} rows by {frame.cols} columns"
    raise ScheduleError(message, kind="no plan", location=stage.location)


def _pin_rows(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    row_axes, column_axes = _sort_axes(region, stage)
    for axis in stage.reduce_axes:
        if axis.touched and axis not in column_axes:
            raise _no_plan(f"{axis} does not run along its kernel's columns", axis)
    row, column = _innermost(row_axes, "block"), _innermost(column_axes, None)
    across, along = _roles(row, _ROW_ROLES), _merge_warps(_roles(column, _COLUMN_ROLES), target)
    if row and across:
        pins.set("rows", math.prod(axis.extent for role, axis in across.items() if role != "block"), row.location)
        if "warp" in across:
            rows_in_warp = across["thread"].extent if "thread" in across else 1
            if target.wave % rows_in_warp:
                raise _no_plan(f"{rows_in_warp} rows do not divide a warp of {target.wave}", across["warp"])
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
        _pin_roles(pins, column, along, _COLUMN_ROLES, names)


def _pin_elementwise(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    if stage.value.shape != region.frame.shape or any(axis.touched for axis in stage.reduce_axes):
        message = f"{stage.value} does not have its kernel's shape, {list(region.frame.shape)}"
        raise ScheduleError(message, kind="no plan", location=stage.location)
    order = [stage.axes[k] for k in region.frame.col_axes if stage.axes[k].extent != 1 or stage.axes[k].touched]
    *outer, last = order
    tiled = [axis for axis in outer if axis.parts or axis.binding not in (None, "block")]
    if len(tiled) > 1:
        raise _no_plan(f"a block's tile spans the fastest axis and one other, but {len(tiled) + 1} are split", tiled[0])
    whole_vectors = not outer or last.extent % math.prod(leaf.extent for leaf in last.leaves()[1:]) == 0
    if not tiled and whole_vectors and not _is_bare_tile(last) and pins.kind is not ElementwiseRank2:
        if found := _merge_warps(_roles(last, _FLAT_ROLES), target):
            pins.set_kind(ElementwiseVector, last.location)
            _pin_roles(pins, last, found, _FLAT_ROLES, {"unroll": "unroll", "thread": "threads", "vector": "width"})
        return

    pins.set_kind(ElementwiseRank2, stage.location)
    row = tiled[0] if tiled else None
    if row:
        pins.set("axes", (stage.axes.index(row), stage.axes.index(last)), row.location)
    elif any(axis.touched for axis in outer):
        pins.set("rows", 1, stage.location)
    for axis, extent, names in ((row, "rows", {"thread": "threads_y"}), (last, "cols", {"thread": "threads_x"})):
        found = _roles(axis, _TILE_ROLES if axis is last else _TILE_ROLES[:-1])
        if axis is None or not found:
            continue
        if axis is last:
            names["vector"] = "width"
        if not _is_bare_tile(axis):
            _pin_roles(pins, axis, found, _TILE_ROLES, names)
        if axis.leaves()[0].binding or "thread" in found:
            pins.set(extent, math.prod(part.extent for role, part in found.items() if role != "block"), axis.location)


def _is_bare_tile(axis: Axis) -> bool:
    """Whether only the tile's extent is given, as `tile` leaves it."""
    return [leaf.binding for leaf in axis.leaves()] == ["block", None]


def _check_loop(region: Region, stage: Stage, consumer: Stage) -> None:
    """A reduction is computed once for each row, so that is the loop that `compute_at` must name."""
    loop = stage.placed.loop if stage.placed else None
    columns = _sort_axes(region, consumer)[1]
    for axis in loop.outer if isinstance(loop, Tile) else filter(None, [loop]):
        if axis.extent > 1 and any(column.contains(axis) for column in columns):
            message = f"no plan repeats the reduction of {stage.name} at each step of {axis}; name a loop over rows"
            raise ScheduleError(message, kind="no plan", location=stage.placed.location if stage.placed else None)
