"""Reads the directives of a kernel's stages as pinned fields of its plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flydsl.errors import Location, Refusal, ScheduleError
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.language.axes import Axis, Tile, no_plan
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.ordering import check_fusions, check_order, sort_axes
from flydsl.schedule.plans.families import hook
from flydsl.schedule.plans.records import ElementwiseRank2, ElementwiseVector, Plan, RowPipeline
from flydsl.sizes import Size, most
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
    transposed: bool = False  # the fields are for a dot that runs with its operands exchanged

    def set(self, name: str, value: Any, location: Location | None) -> None:
        if isinstance(value, Size):
            message = f"{name} would be {value}, which is dynamic; split the axis, and bind an inner part"
            raise ScheduleError(message, kind="no plan", location=location)
        if self.values.setdefault(name, value) != value:
            message = f"{name}={value} contradicts {name}={self.values[name]} from {self.lines.get(name)}"
            raise ScheduleError(f"{message}, which is for the same kernel; drop one of them", location=location)
        self.lines.setdefault(name, location)

    def set_kind(self, kind: type[Plan], location: Location | None) -> None:
        if self.kind not in (None, kind):
            message = f"{kind.__name__} contradicts {self.kind.__name__} from {self.lines.get('plan')}"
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
    pins = Pins(transposed=_check_apart(region, [stage for stage in stages if stage.apart]))
    for stage in stages:
        for record, location in stage.records:
            pins.set_kind(type(record), location)
            for name, value in record.pinned().items():
                pins.set(name, value, location)
    if region.family == "nest":
        hook("nest", "pin_{}")(pins, region, stages, target)
        return pins
    pin_lanes(pins, target)
    for stage in stages:
        check_fusions(region, stage)
        if stage.order and (vector_axis := check_order(region, stage)):
            pins.set("vector_axis", vector_axis, stage.ordered_at)
        if stage.memory:
            _pin_memory(pins, region, stage, stage.memory.arguments["memory"], stage.memory.location)
        if region.family:
            hook(region.family, "pin_{}")(pins, region, stage, target)
        elif stage.fusions or any(axis.touched for axis in stage.axes + stage.reduce_axes):
            (_pin_elementwise if region.is_elementwise else _pin_rows)(pins, region, stage, target)
        if stage.reduce_axes and stage.placed and stage.placed.consumer and not region.is_elementwise:
            _check_loop(region, stage, stage.placed.consumer)
    return pins


def pin_lanes(pins: Pins, target: Target) -> None:
    """A complete `RowPipeline` rounds its warps up, so the threads on a row follow from its other fields."""
    if pins.kind is RowPipeline and {"threads", "rows", "warps"} <= pins.values.keys():
        each = pins.get("width", 1) if pins.get("vector_axis") == "rows" else 1
        lanes = pins.get("threads") * each // pins.get("rows")
        if -(-lanes // target.wave) == pins.get("warps"):
            pins.set("lanes", lanes, pins.lines.get("threads"))


def _check_apart(region: Region, leaders: Sequence[Stage]) -> bool:
    """Holds a region to what `Schedule.kernel` said of it. Returns whether its dot is transposed."""
    if not leaders or not leaders[-1].apart:
        return False
    given, location = leaders[-1].apart
    if len(leaders) > 1:
        raise ScheduleError(f"the kernel at {leaders[0].location} is apart from this one", location=location)
    order, transposed = (*region.frame.row_axes, *region.frame.col_axes), given["transposed"]
    if given["order"] and (given["order"] != order or region.family):
        message = f"kernel: no plan takes the axes of {list(region.frame.shape)} in the order {given['order']}"
        raise ScheduleError(message, kind="no plan", location=location)
    if transposed and not (region.products and order == (0, 2, 1)):
        message = "kernel: transposed is for a dot, and no plan runs this kernel as a transposed one"
        raise ScheduleError(message, kind="no plan", location=location)
    return transposed


def _pin_memory(pins: Pins, region: Region, stage: Stage, memory: str, location: Location | None) -> None:
    if region.family:
        if memory != "registers" or not stage.is_dot:
            message = "store_in: a dot's sums stay in registers, and cache_read places its operands"
            raise ScheduleError(message, kind="no plan", location=location)
    elif region.is_elementwise:
        if memory == "shared" and not any(load.offset.step(COL) not in (0, 1) for load in region.loads):
            message = f"store_in: the kernel of {stage.name} has no transposed input and no row to keep"
            raise ScheduleError(message, kind="no plan", location=location)
        pins.set_kind(ElementwiseRank2 if memory == "shared" else ElementwiseVector, location)
    elif len(region.passes) == 1:
        message = f"store_in: the kernel of {stage.name} makes one pass over a row, so it keeps nothing"
        raise ScheduleError(message, kind="no plan", location=location)
    else:
        pins.set_kind(RowPipeline, location)
        pins.set("residence", memory, location)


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
        raise no_plan(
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
        elif roles.index(role) >= first:
            pins.set(name, 1, axis.location)


def _merge_warps(found: dict[str, Axis], target: Target) -> dict[str, Axis]:
    """Turns (warp, thread) into one thread part."""
    if "warp" not in found:
        return found
    warp, lanes = found["warp"], found["thread"].extent if "thread" in found else 1
    if lanes != target.wave:
        raise no_plan(f"a warp axis needs a thread axis of {target.wave} inside it on {target}, not {lanes}", warp)
    merged = Axis(warp.stage, warp.name, warp.extent * lanes, warp.reduced, location=warp.location)
    return {role: axis for role, axis in found.items() if role != "warp"} | {"thread": merged}


def _innermost(axes: Sequence[Axis], outer_binding: str | None) -> Axis | None:
    """The last of some axes that run as one, which alone may be split."""
    axes = [axis for axis in axes if axis.extent != 1 or axis.parts] or list(axes)
    for axis in axes[:-1]:
        if axis.touched and [leaf.binding for leaf in axis.leaves()] != [outer_binding]:
            raise no_plan(f"{axis} runs as one loop with {axes[-1].name}, so split only that one, or fuse them", axis)
    if not axes:
        return None
    last = axes[-1]
    if not _divides(last, axes[:-1]):
        message = f"{last} runs as one loop with {axes[0].name}, so {_inner(last)} must divide its extent"
        raise no_plan(f"{message}; or fuse them first", last)
    return last


def _inner(axis: Axis) -> int:
    return math.prod(leaf.extent for leaf in axis.leaves()[1:])


def _divides(last: Axis, outer: Sequence[Axis]) -> bool:
    """Whether the parts of `last` never reach into the next step of an axis outside it."""
    return last.span % _inner(last) == 0 or all(last.into and axis.into is last.into for axis in outer)


def _pin_rows(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    row_axes, column_axes = sort_axes(region.frame, stage)
    for axis in stage.reduce_axes:
        if axis.touched and axis not in column_axes:
            raise no_plan(f"{axis} does not run along its kernel's columns", axis)
    row, column = _innermost(row_axes, "block"), _innermost(column_axes, None)
    across, along = _roles(row, _ROW_ROLES), _merge_warps(_roles(column, _COLUMN_ROLES), target)
    if (blocked := next((axis for axis in row_axes if axis.touched and most(axis.extent) > 1), None)) and not across:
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
        _pin_roles(pins, column, along, _COLUMN_ROLES, names)


def _pin_elementwise(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    if stage.value.shape != region.frame.shape or any(axis.touched for axis in stage.reduce_axes):
        message = f"{stage.value} does not have its kernel's shape, {list(region.frame.shape)}"
        raise ScheduleError(message, kind="no plan", location=stage.location)
    order = [stage.axes[k] for k in region.frame.col_axes if stage.axes[k].extent != 1 or stage.axes[k].touched]
    if not order:
        return
    *outer, last = order
    tiled = [axis for axis in outer if axis.touched and [leaf.binding for leaf in axis.leaves()] != ["block"]]
    if len(tiled) > 1:
        raise no_plan(f"a block's tile spans the fastest axis and one other, but {len(tiled) + 1} are split", tiled[0])
    if last.into or not (tiled or _needs_tiles(pins, last, outer)):
        if tiled or not _divides(last, outer):
            message = f"a fused fastest axis runs as one loop with all the others, so split only {last.into}"
            raise no_plan(f"{message}, by extents that divide it", last)
        pins.set_kind(ElementwiseVector, last.location)
        names = {"unroll": "unroll", "thread": "threads", "vector": "width"}
        if found := _merge_warps(_roles(last, _FLAT_ROLES), target):
            _pin_roles(pins, last, found, _FLAT_ROLES, names)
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
        found = _roles(axis, _TILE_ROLES if axis is last else _TILE_ROLES[:-1])
        if axis is None or not found:
            continue
        if axis is last:
            names["vector"] = "width"
        if not _is_bare_tile(axis):
            _pin_roles(pins, axis, found, _TILE_ROLES, names)
        if axis.leaves()[0].binding or "thread" in found:
            pins.set(extent, math.prod(part.extent for role, part in found.items() if role != "block"), axis.location)


def _needs_tiles(pins: Pins, last: Axis, outer: Sequence[Axis]) -> bool:
    """Whether blocks that walk the elements in one loop would not do what the directives say."""
    straddles = any(axis.touched for axis in outer) and not last.touched
    return straddles or _is_bare_tile(last) or not _divides(last, outer) or pins.kind is ElementwiseRank2


def _is_bare_tile(axis: Axis) -> bool:
    """Whether only the tile's extent is given, as `tile` leaves it."""
    return [leaf.binding for leaf in axis.leaves()] == ["block", None]


def _check_loop(region: Region, stage: Stage, consumer: Stage) -> None:
    """A reduction is computed once for each row, so that is the loop that `compute_at` must name."""
    loop = stage.placed.loop if stage.placed else None
    if region.family:  # and a dot once for each tile
        inside, wanted = [leaf for axis in consumer.axes for leaf in axis.leaves()[1:]], "tiles"
    else:
        inside, wanted = sort_axes(region.frame, consumer)[1], "rows"
    for axis in loop.outer if isinstance(loop, Tile) else filter(None, [loop]):
        if most(axis.extent) > 1 and any(column.contains(axis) for column in inside):
            message = f"no plan repeats the reduction of {stage.name} at each step of {axis}; name a loop over {wanted}"
            raise ScheduleError(message, kind="no plan", location=stage.placed.location if stage.placed else None)
