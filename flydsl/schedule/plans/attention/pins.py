"""Reads a stage's directives as fields of `FlashAttention`."""

from __future__ import annotations

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.directives import Axis, Stage
from flydsl.schedule.language.pins import Pins
from flydsl.targets import Target


def pin_attention(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    for position, axis in enumerate(stage.axes):
        is_queries = position == 2 and stage.value.shape[:3] == region.space.shape[:3]
        if is_queries and axis.parts:
            _pin_queries(pins, axis)
        elif axis.parts or axis.binding not in (None, "block") or (axis.binding and position > 1):
            raise _refusal(axis, "blocks take tiles of the queries, which are axis 2, with all of their features")
    for axis in stage.reduce_axes:
        if axis.touched:
            if [leaf.binding for leaf in axis.leaves()] not in ([None, None], [None, "unroll"]):
                raise _refusal(axis, "split it once, into steps and the keys of a step; rfactor spreads it over blocks")
            pins.set("bc", axis.leaves()[1].extent, axis.location)
    for directive, (arguments, location) in stage.settings.items():
        if directive == "pipeline":
            pins.set("stages", arguments["stages"], location)
        elif directive == "rfactor" and arguments["combine"] == "tree":
            pins.set("splits", arguments["parts"], location)
        elif directive == "persistent":
            pins.set("blocks", arguments["blocks"] or target.units, location)
        else:
            message = (
                f"attention takes split, pipeline, persistent, plan and rfactor(combine='tree'), not this {directive}"
            )
            raise ScheduleError(message, kind="no plan", location=location)


def _pin_queries(pins: Pins, axis: Axis) -> None:
    outer, *inner = axis.leaves()
    if outer.binding not in (None, "block") or [leaf.binding for leaf in inner] not in ([None], ["warp", None]):
        raise _refusal(axis, "its parts can be (block, tile) or (block, warp, rest)")
    pins.set("br", inner[0].extent * (inner[1].extent if inner[1:] else 1), axis.location)
    if inner[1:]:
        pins.set("warps", inner[0].extent, inner[0].location)


def _refusal(axis: Axis, rule: str) -> ScheduleError:
    nest = ", ".join(leaf.binding or "unbound" for leaf in axis.leaves())
    return ScheduleError(f"no plan runs {axis} as ({nest}): {rule}", kind="no plan", location=axis.location)
