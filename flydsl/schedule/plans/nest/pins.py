"""Reads the directives of a pipeline's stages as fields of `LoopNest`.

The parts of an axis of the results are, outermost first: blocks, a block's turns, threads, a thread's steps, and its
box. `compute_at` a loop outside the threads puts a stage in shared memory, and inside them in registers. `store_at` a
loop outside the serial one makes the stage slide along that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.language.axes import Axis, Tile, no_plan
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

_ROLES = ("block", "turn", "tile", "thread", "step", "box")  # "tile" is a part of one that heuristics divide
_BOUND = {"block": "block", "warp": "thread", "thread": "thread", "unroll": "box", "vector": "box"}


class Part(NamedTuple):
    axis: int
    role: str | None  # None for an outermost part that is left open


def pin_nest(pins: Pins, pipeline: Pipeline, stages: Sequence[Stage], target: Target) -> None:
    placed = [stage for stage in stages if stage.placed and stage.placed.consumer]
    consumers = [stage.placed.consumer for stage in placed if stage.placed and stage.placed.consumer]
    shaped = [stage for stage in stages if stage.order or any(axis.touched for axis in stage.axes)]
    last = next((stage for stage in [*shaped, *consumers] if _is_result(stage, pipeline)), None)
    for stage in stages:
        if stage.fusions or stage.settings or (stage in shaped and stage is not last):
            message = f"{stage.name} runs in the loops of its kernel's results, which take only split, bind and reorder"
            raise ScheduleError(message, kind="no plan", location=stage.location)
        if stage.memory and stage not in placed:
            message = f"store_in: compute_at has to say in which loop {stage.name} is computed"
            raise ScheduleError(message, kind="no plan", location=stage.memory.location)
        _pin_terms(pins, stage)
    if last is None:
        return
    pins.set_kind(LoopNest, last.location or placed[0].location)
    order = _order(last, pipeline)
    if last.order:
        pins.set("order", order, last.ordered_at)
    parts = _parts(last, order, [stage for stage in placed if stage.placed and stage.placed.consumer is last])
    _pin_loops(pins, last, order, parts)
    shared: list[Stage] = []
    for stage in reversed(sorted(placed, key=lambda stage: _position(stage, pipeline))):
        if _is_shared(stage, last, parts, shared):
            shared.append(stage)
    if placed:
        pins.set("shared", tuple(stage.name for stage in reversed(shared)), placed[0].location)
        sliding = sorted((stage for stage in placed if _slides(stage, parts)), key=lambda s: _position(s, pipeline))
        pins.set("sliding", tuple(stage.name for stage in sliding), next(iter(sliding), placed[0]).location)


def _is_result(stage: Stage, pipeline: Pipeline) -> bool:
    return stage.shape == pipeline.root.shape and not (stage.placed and stage.placed.consumer)


def _position(stage: Stage, pipeline: Pipeline) -> int:
    for k, func in enumerate(pipeline.funcs):
        if func.name == stage.name:
            return k
    raise ScheduleError(
        f"{stage.name} is an index or is not used, so it has no loops", kind="no plan", location=stage.location
    )


def _order(stage: Stage, pipeline: Pipeline) -> tuple[int, ...]:
    """`reorder` deals the axes that it names among their own places, by where their innermost parts are."""
    named = [
        next(k for k, axis in enumerate(stage.axes) if axis.contains(part)) for part in stage.order if not part.reduced
    ]
    wanted = iter(reversed(dict.fromkeys(reversed(named))))
    return tuple(next(wanted) if axis in named else axis for axis in pipeline.space.col_axes)


def _loops(loop: Axis | Tile | None) -> tuple[Axis, ...]:
    return loop.outer if isinstance(loop, Tile) else (loop.leaves()[-1],) if loop else ()


def _parts(last: Stage, order: Sequence[int], placed: Sequence[Stage]) -> dict[Axis, Part]:
    """The role of each part of each axis."""
    named = {loop: stage for stage in placed if stage.placed for loop in _loops(stage.placed.loop)}
    between = {leaf for axis in last.axes for leaf in axis.leaves()[1:-1]}
    serial = {loop: stage for loop, stage in named.items() if stage.stored_at or loop in between}
    parts: dict[Axis, Part] = {}
    for axis in order:
        leaves = last.axes[axis].leaves()
        threaded = [k for k, leaf in enumerate(leaves) if _BOUND.get(leaf.binding or "") == "thread"]
        roles: list[str | None] = []
        for k, leaf in enumerate(leaves):
            if leaf.binding:
                if leaf.binding not in _BOUND:
                    raise no_plan(f"no plan spreads a window's {leaf} over a cluster", leaf)
                if leaf.binding == "vector" and upper_bound(leaf.extent).bit_count() > 1:
                    raise no_plan(f"no access moves {leaf.extent} elements; use a power of two, or unroll", leaf)
                roles.append(_BOUND[leaf.binding])
            elif threaded and (k or leaf in serial):
                roles.append("turn" if k < threaded[0] else "step")
            elif leaf in serial:
                roles.append("turn" if _memory(serial[leaf]) == "shared" else "step")
            elif k == 0:
                is_inner = axis == order[-1] and len(leaves) == 1
                roles.append(
                    "block" if leaf in named and not is_inner and _memory(named[leaf]) != "registers" else None
                )
            else:
                roles.append("box" if "step" in roles else "tile")
        ranks = [_ROLES.index(role) for role in roles if role]
        if ranks != sorted(ranks) or any(roles.count(role) > 1 for role in ("turn", "step")):
            message = f"no plan runs {last.axes[axis]} as ({', '.join(role or 'unbound' for role in roles)})"
            raise no_plan(
                f"{message}: its parts can be block, serial, thread, serial, unroll and vector", last.axes[axis]
            )
        parts |= {leaf: Part(axis, role) for leaf, role in zip(leaves, roles, strict=True)}
    return parts


def _memory(stage: Stage) -> str | None:
    return stage.memory.arguments["memory"] if stage.memory else None


def _pin_loops(pins: Pins, last: Stage, order: Sequence[int], parts: dict[Axis, Part]) -> None:
    def extent(axis: int | None, *roles: str) -> int:
        chosen = [leaf for leaf, part in parts.items() if part.role in roles and axis in (None, part.axis)]
        for leaf in (leaf for leaf in chosen if is_dynamic(leaf.extent)):
            raise no_plan(f"{leaf} is dynamic; split it, and use an inner part", leaf)
        return math.prod(leaf.extent for leaf in chosen)

    used, line, axes = {part.role for part in parts.values()}, last.location, range(len(order))
    for leaf, part in parts.items():
        if part.role in ("turn", "step"):
            pins.set("axis", part.axis, leaf.location or line)
    pins.set("steps", extent(None, "step"), line)
    pins.set("turns", extent(None, "turn"), line)
    if used & {"thread", "step", "box"}:
        pins.set("box", tuple(extent(axis, "box") for axis in axes), line)
    if "thread" in used:
        pins.set("threads", extent(None, "thread"), line)
    if used & {"block", "turn", "tile", "thread"}:
        # An axis that no directive touches is a loop of its own: inside the tile if it lies inside a tiled axis.
        outermost = next(k for k, axis in enumerate(order) if any(p.axis == axis and p.role for p in parts.values()))
        inside = [a for a in order[outermost:] if all(p.role in (None, "box") for p in parts.values() if p.axis == a)]
        tile = [extent(axis, "tile", "thread", "step", "box") for axis in axes]
        for axis in inside if "thread" not in used else ():
            tile[axis] *= -(-upper_bound(last.shape[axis]) // tile[axis])
        pins.set("tile", tuple(tile), line)


def _is_shared(stage: Stage, last: Stage, parts: dict[Axis, Part], shared: Sequence[Stage]) -> bool:
    assert stage.placed and stage.placed.consumer
    consumer, loops = stage.placed.consumer, _loops(stage.placed.loop)
    if consumer is last:
        is_outer = all(loop in parts and parts[loop].role in ("block", "turn") for loop in loops)
    else:  # a stage's own loops are those over its tile
        is_outer = consumer in shared and loops[-1] not in (consumer.axes[-1], *consumer.reduce_axes)
    if _memory(stage) not in (None, "shared" if is_outer else "registers"):
        where = "by all of a block's threads, so it is in shared memory" if is_outer else "by each thread, in registers"
        message = f"store_in: at {loops[-1]}, {stage.name} is computed {where}"
        raise ScheduleError(message, kind="no plan", location=stage.memory and stage.memory.location)
    return is_outer


def _slides(stage: Stage, parts: dict[Axis, Part]) -> bool:
    if not (stage.stored_at and stage.placed):
        return False
    (inner, *_), outer = _loops(stage.placed.loop), _loops(stage.stored_at.arguments["loop"])
    if outer == _loops(stage.placed.loop):
        return False
    if inner not in parts or parts[inner].role not in ("turn", "step"):
        message = f"store_at: {stage.name} can only slide along a serial loop of the kernel's results, not {inner}"
        raise ScheduleError(message, kind="no plan", location=stage.stored_at.location)
    rank = _ROLES.index(parts[inner].role)
    if any(loop not in parts or _ROLES.index(parts[loop].role or "block") >= rank for loop in outer):
        message = f"store_at: {outer[-1]} is not outside {inner}, where {stage.name} is computed"
        raise ScheduleError(message, location=stage.stored_at.location)
    return True


def _pin_terms(pins: Pins, stage: Stage) -> None:
    if not (touched := [axis for axis in stage.reduce_axes if axis.touched]):
        return
    leaves = [leaf for axis in stage.reduce_axes for leaf in axis.leaves()]
    unrolled = [leaf for leaf in leaves if leaf.binding]
    if leaves[len(leaves) - len(unrolled) :] != unrolled or any(leaf.binding != "unroll" for leaf in unrolled):
        raise no_plan(
            "one thread makes each reduction of a window, and can only unroll its innermost loops", touched[0]
        )
    pins.set("terms", math.prod(leaf.extent for leaf in unrolled), touched[0].location)
