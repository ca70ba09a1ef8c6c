"""Where a stage's axes lie in its kernel's iteration space, and what `reorder` and `fuse` ask of that space."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.region import IterationSpace, Region
from flydsl.schedule.language.axes import LEVELS, Axis, no_plan
from flydsl.schedule.language.directives import Stage

_NESTING = (*LEVELS, "vector")


def space_axes(space: IterationSpace, stage: Stage) -> dict[Axis, int]:
    """The space's axis for each of the stage's that is longer than 1. Empty if they do not match one for one."""
    if stage.value.shape == space.shape:
        return {axis: k for k, axis in enumerate(stage.axes) if axis.extent != 1}
    found: dict[Axis, int] = {}
    for axes, numbers in ((stage.axes, space.row_axes), (stage.reduce_axes, space.col_axes)):
        mine, theirs = [a for a in axes if a.extent != 1], [k for k in sorted(numbers) if space.shape[k] != 1]
        if axes and [axis.extent for axis in mine] != [space.shape[k] for k in theirs]:
            return {}
        found.update(zip(mine, theirs, strict=False))
    return found


def sort_axes(space: IterationSpace, stage: Stage) -> tuple[list[Axis], list[Axis]]:
    """The stage's axes that are the iteration space's rows, and those that are its columns, each slowest first."""
    shape = stage.value.shape
    if shape == space.shape:
        return [stage.axes[k] for k in space.row_axes], [stage.axes[k] for k in space.col_axes]
    if math.prod(shape) == space.rows:
        order, numbers = (*space.row_axes, *space.col_axes), space_axes(space, stage)
        places = {axis: order.index(number) for axis, number in numbers.items()}
        rows, columns = (sorted(axes, key=lambda a: places.get(a, -1)) for axes in (stage.axes, stage.reduce_axes))
        return rows, columns
    for count in range(len(shape) + 1):
        if (math.prod(shape[:count]), math.prod(shape[count:])) == (space.rows, space.cols):
            return list(stage.axes[:count]), list(stage.axes[count:])
    message = f"the axes of {stage.value} are not those of its kernel, {space.rows} rows by {space.cols} columns"
    raise ScheduleError(message, kind="no plan", location=stage.location)


def _roots(stage: Stage, loop: Axis) -> list[Axis]:
    """The stage's own axes that a loop runs along."""
    return next((list(axes) for axes in stage.fusions if axes[-1].contains(loop)), None) or [
        axis for axis in stage.axes + stage.reduce_axes if axis.contains(loop)
    ]


def wanted_order(stage: Stage) -> list[Axis]:
    """The stage's own axes as `reorder` lists them. One that was split stands where its last part does."""
    listed = [root for loop in stage.order for root in _roots(stage, loop) if root.extent != 1]
    return list(dict.fromkeys(reversed(listed)))[::-1]


def reordered(space: IterationSpace, stages: Iterable[Stage]) -> IterationSpace:
    """The space with the listed axes permuted among their own places. `check_order` refuses what this cannot do."""
    for stage in stages:
        if wanted := stage.apart and stage.apart.arguments["order"]:
            wanted = list(dict.fromkeys(wanted))
        elif stage.order and not stage.is_dot:
            numbers = space_axes(space, stage)
            wanted = [numbers[axis] for axis in wanted_order(stage) if axis in numbers]
        else:
            continue
        space = replace(space, row_axes=_permuted(space.row_axes, wanted), col_axes=_permuted(space.col_axes, wanted))
    return space


def _permuted(axes: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    moving = (axis for axis in wanted if axis in axes)
    return tuple(next(moving) if axis in wanted else axis for axis in axes)


def check_order(region: Region, stage: Stage) -> str | None:
    """Returns the `vector_axis` that the order asks for, if it lists both rows and columns."""

    def refusal(why: str) -> ScheduleError:
        return ScheduleError(f"reorder: {why}", kind="no plan", location=stage.ordered_at)

    space, roots = region.space, wanted_order(stage)
    if region.contractions:
        raise refusal(f"the loops of a {region.family} kernel have one order; rasterize orders a dot's tiles")
    numbers = space_axes(space, stage)
    if not all(axis in numbers for axis in roots):
        raise refusal(f"these axes of {stage.value} are not axes of its kernel, {list(space.shape)}")
    if reordered(space, [stage]) != space:
        raise refusal("another stage of the same kernel orders these axes differently")
    if not region.commutative and list(space.col_axes) != sorted(space.col_axes):
        raise refusal("the reduction does not commute, so its terms keep their order")

    place = {axis: k for k, axis in enumerate(roots)}
    for outer, inner in itertools.combinations(stage.order, 2):
        first, second = _roots(stage, outer)[-1], _roots(stage, inner)[-1]
        levels = [_NESTING.index(loop.binding) for loop in (outer, inner) if loop.binding in _NESTING]
        if levels != sorted(levels):
            raise refusal(f"no plan has the {outer.binding} axis {outer} outside the {inner.binding} axis {inner}")
        alike = outer.binding == inner.binding and (outer is first.leaves()[0]) == (inner is second.leaves()[0])
        if alike and first.reduced == second.reduced and place.get(first, -1) > place.get(second, len(roots)):
            raise refusal(f"blocks and threads take the axes in one order, so {inner} has to come before {outer}")

    along_rows = [numbers[axis] in space.row_axes for axis in roots]
    return None if len(set(along_rows)) < 2 else "rows" if along_rows[-1] else "columns"


def check_fusions(region: Region, stage: Stage) -> None:
    """Fused axes have to be neighbours among the kernel's rows or among its columns."""
    for fused in stage.fusions:
        axes = [axis for axis in fused if axis.extent != 1]
        if region.contractions:  # its iteration space has a single axis for all that it merges
            neighbours = fused[-1].span in region.space.shape or fused[-1].reduced
            runs = [list(stage.axes), list(stage.reduce_axes)] if neighbours else []
        else:
            runs = list(sort_axes(region.space, stage))
        runs = [[axis for axis in run if axis.extent != 1] for run in runs]
        if not any(run[k : k + len(axes)] == axes for run in runs for k in range(len(run) + 1)):
            nest = " and ".join(f"({', '.join(axis.name for axis in run)})" for run in runs if run)
            hint = f", whose loops are {nest}; reorder can move axes within those" if nest else ""
            raise no_plan(
                f"fuse: {', '.join(a.name for a in fused)} are not neighbours in their kernel{hint}", fused[0]
            )
