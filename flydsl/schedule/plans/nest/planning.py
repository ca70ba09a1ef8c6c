"""Turns a pipeline and its pins into a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from flydsl.schedule.fusion import cost
from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.limits import check_threads
from flydsl.schedule.plans.memo import remembered
from flydsl.schedule.plans.nest.footprints import footprints
from flydsl.schedule.plans.nest.layout import Layout
from flydsl.schedule.plans.nest.search import Search, Trial
from flydsl.targets import Target

_times: WeakKeyDictionary[Pipeline, float] = WeakKeyDictionary()


def plan_nest(pipeline: Pipeline, target: Target, pins: Pins) -> list[Kernel]:
    _check_fields(pipeline, target, pins)
    best = Search(pipeline, target, pins.values).best() if pins.values else _default(pipeline, target)
    if best.problem:
        if best.time == float("inf"):
            raise pins.refusal(str(best.problem), "no plan", *best.problem.fields)
        advice = _smaller(pipeline, target, pins.values, best)
        raise pins.refusal(f"{best.problem}{advice}", "too big", *best.problem.fields)
    _times[pipeline] = best.time
    plan = best.plan
    if plan.sliding:
        layout = Layout(pipeline, plan, target)
        rings = (func for func, tile in layout.tiles.items() if tile.ring is not None)
        sliding = {func.name for func in (*rings, *layout.phases[-1].slides)}
        if "sliding" not in pins.values:
            plan = replace(plan, sliding=tuple(name for name in plan.sliding if name in sliding))
        for name in footprints(pipeline).overlapping(plan.axis or 0) & {*pins.get("sliding", ())} - sliding:
            message = f"{name} cannot slide: the results must move forwards through it in plain steps, along one axis"
            raise pins.refusal(message, "no plan", "sliding")
    return [
        Kernel(pipeline, plan, "its stages are read through windows or reductions, and stay on the chip", pins.lines)
    ]


def _default(pipeline: Pipeline, target: Target) -> Trial:
    names = [func.name for func in pipeline.funcs]
    best, theirs = remembered(lambda: (Search(pipeline, target, {}).best(), names), pipeline, target)
    mine = dict(zip(theirs, names, strict=True))
    shared, sliding = (tuple(mine[name] for name in each or ()) for each in (best.plan.shared, best.plan.sliding))
    return best._replace(plan=replace(best.plan, shared=shared, sliding=sliding))


def nest_cost(pipeline: Pipeline, target: Target) -> float:
    """Of the plan that was last made for it."""
    return cost.LAUNCH_BYTES + _times[pipeline]


def _check_fields(pipeline: Pipeline, target: Target, pins: Pins) -> None:
    shape, names = list(pipeline.root.shape), [func.name for func in pipeline.funcs[:-1]]
    for name in ("box", "tile"):
        if len(pins.get(name, shape)) != len(shape):
            raise pins.refusal(f"{name}={pins.get(name)} needs an extent for each axis of {shape}", "illegal", name)
    if sorted(pins.get("order", range(len(shape)))) != list(range(len(shape))):
        raise pins.refusal(f"order={pins.get('order')} must list each axis of {shape} once", "illegal", "order")
    if pins.get("axis", -1) >= len(shape):
        raise pins.refusal(f"axis={pins.get('axis')} is not an axis of {shape}", "illegal", "axis")
    for field in ("shared", "sliding"):
        for name in (name for name in pins.get(field, ()) if name not in names):
            raise pins.refusal(f"{field}: this kernel has no stage {name}; it has {', '.join(names)}", "no plan", field)
    check_threads(pins.get("threads", 1), target, pins)


def _smaller(pipeline: Pipeline, target: Target, pinned: Mapping[str, Any], refused: Trial) -> str:
    """Sizes that do fit: those of the refused plan, with the longest side of a tile or a box halved until they do."""
    fields = refused.plan.pinned()
    while (
        refused.problem
        and refused.problem.fields
        and max(fields.get(name := refused.problem.fields[0], (1,)), default=1) > 1
    ):
        sides = list(fields[name])
        longest = sides.index(max(sides))
        sides[longest] //= 2
        fields[name] = tuple(sides)
        if "tile" in fields:
            fields["box"] = tuple(
                n if side % n == 0 else 1 for n, side in zip(fields["box"], fields["tile"], strict=True)
            )
            fields["steps"] = fields["steps"] if name == "box" else 1
        refused = Search(pipeline, target, {**pinned, **fields}).trial(fields)
    if refused.problem:
        return "; store a stage with compute_root"
    tile = f"a tile of {fields['tile']} and " if "tile" in fields else ""
    return f". Instead, {tile}a box of {fields['box']} for each thread would fit"
