"""Reads the directives of a kernel's stages as pinned fields of its plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flydsl.errors import Location, Refusal, ScheduleError
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.axes import Axis, Tile
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.ordering import check_fusions, check_order
from flydsl.schedule.plans.families import Constrain, family_of
from flydsl.schedule.plans.records import Plan, RowPipeline
from flydsl.sizes import Size, upper_bound
from flydsl.targets import Target

# The roles that the parts of one axis can take, outermost first. "step" is a serial loop.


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
    family_of(region).constrain(pins, region, stages, target)
    return pins


def pin_order(pins: Pins, region: Region, stage: Stage) -> None:
    """Holds the region's iteration space to the stage's `fuse` and `reorder`."""
    check_fusions(region, stage)
    if stage.order and (vector_axis := check_order(region, stage)):
        pins.set("vector_axis", vector_axis, stage.ordered_at)


def pin_contraction(pin_stage: Callable[[Pins, Region, Stage, Target], None]) -> Constrain:
    """What the families of dots and of attention have in common, around their own reading of a stage."""

    def constrain(pins: Pins, region: Region, stages: Sequence[Stage], target: Target) -> None:
        for stage in stages:
            pin_order(pins, region, stage)
            if stage.memory and (stage.memory.arguments["memory"] != "registers" or not stage.is_dot):
                message = "store_in: a dot's sums stay in registers, and cache_read places its operands"
                raise ScheduleError(message, kind="no plan", location=stage.memory.location)
            pin_stage(pins, region, stage, target)
            if stage.reduce_axes and stage.placed and stage.placed.consumer:
                check_loop(stage, [leaf for axis in stage.placed.consumer.axes for leaf in axis.leaves()[1:]], "tiles")

    return constrain


def check_loop(stage: Stage, inside: Sequence[Axis], wanted: str) -> None:
    """A reduction is computed once for each row and a dot once for each tile, so `compute_at` must name such a loop."""
    loop = stage.placed.loop if stage.placed else None
    for axis in loop.outer if isinstance(loop, Tile) else filter(None, [loop]):
        if upper_bound(axis.extent) > 1 and any(column.contains(axis) for column in inside):
            message = f"no plan repeats the reduction of {stage.name} at each step of {axis}; name a loop over {wanted}"
            raise ScheduleError(message, kind="no plan", location=stage.placed.location if stage.placed else None)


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
    order, transposed = (*region.space.row_axes, *region.space.col_axes), given["transposed"]
    if given["order"] and (given["order"] != order or region.contractions):
        message = f"kernel: no plan takes the axes of {list(region.space.shape)} in the order {given['order']}"
        raise ScheduleError(message, kind="no plan", location=location)
    if transposed and not (region.products and order == (0, 2, 1)):
        message = "kernel: transposed is for a dot, and no plan runs this kernel as a transposed one"
        raise ScheduleError(message, kind="no plan", location=location)
    return transposed
