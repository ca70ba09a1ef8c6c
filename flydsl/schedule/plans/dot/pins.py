"""Reads a stage's directives as fields of a dot's plan."""

from __future__ import annotations

import math

from flydsl.errors import ScheduleError
from flydsl.graph.ir.core import Value
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.directives import Axis, Setting, Stage
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.records import BlockTile, MmaTile
from flydsl.targets import Target

_BATCH, _M, _N = range(3)  # the axes of a dot


def pin_dot(pins: Pins, region: Region, stage: Stage, target: Target) -> None:
    for position, axis in enumerate(stage.axes):
        if axis.touched:
            _pin_tile(pins, axis, _dot_axis(stage.value, position))
    for axis in stage.reduce_axes:
        if axis.touched:
            _pin_depth(pins, stage, axis)
    for directive, setting in stage.settings.items():
        _pin_setting(pins, directive, setting, target)


def _refusal(axis: Axis, rule: str) -> ScheduleError:
    nest = ", ".join(leaf.binding or "unbound" for leaf in axis.leaves())
    return ScheduleError(f"no plan runs {axis} as ({nest}): {rule}", kind="no plan", location=axis.location)


def _dot_axis(value: Value, axis: int) -> int | None:
    """The axis of a dot that this axis of a later value runs along, as its fastest part."""
    stack, seen = [(value, axis)], set()
    while stack:
        value, axis = place = stack.pop()
        node = value.node
        if node.op == "dot":
            return axis
        if place in seen:
            continue
        seen.add(place)
        if node.op in ("elementwise", "iterate", "custom", "slice", "concat", "broadcast"):
            stack += [(x, axis) for x in node.operands]
        elif node.op == "transpose":
            stack.append((node.operands[0], node.attrs["axes"][axis]))
        elif node.op == "reduce":
            kept = [k for k in range(len(node.operands[0].shape)) if k not in node.attrs["axes"]]
            stack += [(x, kept[axis]) for x in node.operands]
        elif node.op == "reshape":
            (x,), inner, is_one = node.operands, math.prod(value.shape[axis + 1 :]), value.shape[axis] == 1
            found = [k for k, n in enumerate(x.shape) if math.prod(x.shape[k + 1 :]) == inner and (n == 1) == is_one]
            stack += [(x, k) for k in found[-1:]]
    return None


def _pin_tile(pins: Pins, axis: Axis, along: int | None) -> None:
    outer, *inner = axis.leaves()
    if outer.binding == "block" and not inner and along in (_BATCH, None):
        return
    if along not in (_M, _N):
        raise _refusal(axis, "a tile spans the fastest axis of each operand that is neither batched nor contracted")
    side, roles = "m" if along == _M else "n", [leaf.binding for leaf in inner]
    if outer.binding not in (None, "block") or roles not in ([], [None], ["warp", None], ["thread", None]):
        raise _refusal(axis, "its parts can be (block, tile), (block, warp, rest) or (block, thread, rest)")
    pins.set(f"b{side}", math.prod(leaf.extent for leaf in inner), axis.location)
    if "warp" in roles:
        pins.set_kind(MmaTile, inner[0].location)
        pins.set(f"warps_{side}", inner[0].extent, inner[0].location)
    elif "thread" in roles:
        pins.set_kind(BlockTile, inner[0].location)
        pins.set(f"t{side}", inner[1].extent, inner[1].location)


def _pin_depth(pins: Pins, stage: Stage, axis: Axis) -> None:
    if not stage.is_dot:
        raise _refusal(axis, "a reduction in a dot's kernel follows the dot's tiles")
    if [leaf.binding for leaf in axis.leaves()] not in ([None, None], [None, "unroll"]):
        raise _refusal(axis, "split it once, into steps and the terms of a step; rfactor spreads it over blocks")
    pins.set("bk", axis.leaves()[1].extent, axis.location)


def _pin_setting(pins: Pins, directive: str, setting: Setting, target: Target) -> None:
    arguments, location = setting
    fields = {}
    if directive == "tensorize":
        pins.set_kind(MmaTile, location)
        fields = dict(zip(("warps_m", "warps_n"), arguments["warps"] or (), strict=False))
        if (atom := arguments["atom"]) is not None:
            shape = tuple(atom) if isinstance(atom, tuple | list) else tuple(getattr(atom, n, None) for n in "mnk")
            if len(shape) != 3 or not all(type(n) is int and n > 0 for n in shape):
                message = f"tensorize: atom must be a matrix operation or its (m, n, k), not {atom!r}"
                raise ScheduleError(message, location=location)
            fields["atom"] = shape
    elif directive == "rfactor":
        if arguments["combine"] != "tree":
            message = "rfactor: a dot's parts meet in a second kernel, so that its bits repeat; use combine='tree'"
            raise ScheduleError(message, kind="no plan", location=location)
        fields["splits"] = arguments["parts"]
    elif directive == "persistent":
        fields["blocks"] = arguments["blocks"] or target.units
    elif directive.startswith("cache_read"):
        swizzled = arguments["scope"] == "shared" and arguments["swizzle"]
        fields[f"cache_{'ab'[arguments['operand']]}"] = "swizzled" if swizzled else arguments["scope"]
    else:
        fields = arguments
    for name, value in fields.items():
        pins.set(name, value, location)
