"""When a group of stages becomes a pipeline for a `LoopNest`, rather than one expression over rows and columns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from flydsl.graph.ir.core import Value
from flydsl.schedule.fusion.builder import BufferView, Unfusable
from flydsl.schedule.fusion.func_builder import build_pipeline, computed_values
from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.plans.nest.bounds import Unbounded
from flydsl.schedule.plans.nest.footprints import footprints
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.sizes import upper_bound

SHORT_WINDOW = 64  # terms; a longer window that overlaps no other is a row to reduce
SHORT_REDUCTION = 128  # terms; so many along each of two axes still make a matrix that shared memory holds


class Preference(Enum):
    ONLY = "the schedule asks for what only a nest does"
    FIRST = "it has windows, which no other plan runs well"
    CHEAPER = "its results need whole rows, which other plans may reduce faster"
    LAST = "it may honour a schedule that the other plans refuse"


class Offer(NamedTuple):
    pipeline: Pipeline
    preference: Preference


def offer_nest(
    stored: Sequence[tuple[Value, BufferView]], view_of: Callable[[Value], BufferView | None], stages: Sequence[Stage]
) -> Offer | None:
    """Raises `Unfusable` only where the schedule asks for a nest."""
    records = [record for stage in stages for record, _ in stage.records]
    if not all(isinstance(record, LoopNest) for record in records):
        return None
    placed = [stage for stage in stages if stage.placed and stage.placed.consumer]
    is_asked = bool(records) or any(stage.stored_at for stage in placed)
    is_shaped = any(stage.pins_plan or (stage.apart and stage.apart.arguments["order"]) for stage in stages)
    try:
        values = computed_values([value for value, _ in stored], view_of)
        if not (is_shaped or placed or _may_have_windows(values) or crosses_axes(values)):
            return None
        named = (name for record in records for field in ("shared", "sliding") for name in getattr(record, field) or ())
        pipeline = build_pipeline(stored, view_of, values, {*named, *(stage.name for stage in placed)})
        facts = footprints(pipeline)
    except (Unfusable, Unbounded) as error:
        if is_asked:
            raise Unfusable(str(error) or "a stage is read at too many places") from None
        return None
    windowed = {func.name for func in facts.windowed}
    if is_asked or any(stage.name in windowed for stage in placed):
        return Offer(pipeline, Preference.ONLY)
    has_windows = facts.has_windows or any(map(_is_short_window, values))
    if has_windows or crosses_axes(values):
        by_default = Preference.FIRST if has_windows and not facts.spanned else Preference.CHEAPER
        return Offer(pipeline, Preference.LAST if is_shaped else by_default)
    return None if pipeline.folds or not (is_shaped or placed) else Offer(pipeline, Preference.LAST)


def _is_short_window(value: Value) -> bool:
    """Whether it is one of several windows that are not each worth a team of threads."""
    if value.node.op != "gather" or not (window := value.node.attrs.get("window")):
        return False
    return upper_bound(math.prod(window.taps)) <= SHORT_WINDOW and any(
        n != 1 for n in value.shape[-2 * len(window.taps) : -len(window.taps)]
    )


def _may_have_windows(values: Sequence[Value]) -> bool:
    ops = Counter(value.node.op for value in values)
    return bool(ops["reduce"] and ops["gather"] + ops["reshape"]) or ops["slice"] + ops["gather"] > 1


def shape_of_short_reduction(value: Value) -> tuple[int, ...] | None:
    """The shape of the tensor that it reduces."""
    if value.node.op != "reduce":
        return None
    shape = value.node.operands[0].shape
    return (
        shape if math.prod(upper_bound(shape[axis]) for axis in value.node.attrs["axes"]) <= SHORT_REDUCTION else None
    )


def continues_chain(value: Value, shape: tuple[int, ...]) -> bool:
    """Whether it is a short reduction of a tensor of this shape, or pointwise work on one or on its reductions."""
    if value.node.op == "reduce":
        return shape_of_short_reduction(value) == shape
    return value.node.op == "elementwise" and upper_bound(math.prod(value.shape)) <= upper_bound(math.prod(shape))


def crosses_axes(values: Sequence[Value], least: int = 2) -> bool:
    """Whether `least` reductions or more, all short, go along different axes of one shape."""
    reductions = [value for value in values if value.node.op == "reduce"]
    shapes = set(map(shape_of_short_reduction, reductions))
    axes = {value.node.attrs["axes"] for value in reductions}
    return len(reductions) >= least and len(shapes) == 1 and None not in shapes and len(axes) > 1
