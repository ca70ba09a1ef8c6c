"""Other plans for a fused region, derived from the records' fields. The planners refuse those that cannot run."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flydsl.errors import ScheduleError
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.honoured import check_pins
from flydsl.schedule.language.pins import Pins, pin_lanes
from flydsl.schedule.language.recorded import records
from flydsl.schedule.pipeline import main_kernel
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.records import Generic, Plan, ReductionAtomic
from flydsl.targets import Target

ONLY_ON_REQUEST = (Generic, ReductionAtomic)  # one is never fast, and the other's bits do not repeat
COUNTS_OF_BLOCKS = ("blocks", "prefetch")  # these start from the size of the device
EXTENTS = ("box", "tile")  # these have a size for each axis
FINE_STEPS_FROM = 128  # a size this large is also tried between its powers of two


@dataclass(frozen=True)
class Candidate:
    """`decided` are the fields that the search has set. Heuristics chose the others."""

    kernels: tuple[Kernel, ...]
    decided: Mapping[str, Any] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return main_kernel(self.kernels).plan


class Space:
    """The plans of one region that honour its pins. Each is offered once."""

    def __init__(self, region: Region, target: Target, pins: Pins, default: Plan) -> None:
        self._region, self._target, self._pins = region, target, pins
        self._transposed = bool(region.products) and region.space.col_axes != (2,)
        self._seen = {default}

    def neighbours(self, start: Candidate) -> Iterator[Candidate]:
        """Other records; then one field changed, with the heuristics following; then with all else kept."""
        kind, fields = type(start.plan), start.plan.pinned()
        others = [record for record in records().values() if record not in (kind, *ONLY_ON_REQUEST)]
        wishes: list[tuple[type[Plan], dict[str, Any]]] = [(record, {}) for record in others if not self._pins.kind]
        open_fields = (name for name in vars(start.plan) if name not in self._pins.values)
        changes = [{name: value} for name in open_fields for value in _near(start.plan, name, self._target)]
        wishes += [(kind, {**kept, **change}) for kept in (start.decided, fields) for change in changes]
        for record, decided in wishes:
            if (kernels := self._new(record, decided)) is not None:
                yield Candidate(kernels, decided)

    def _new(self, kind: type[Plan], decided: Mapping[str, Any]) -> tuple[Kernel, ...] | None:
        try:
            plan = main_kernel(self._planned(kind, {**decided, **self._pins.values})).plan
            if plan in self._seen:
                return None
            self._seen.add(plan)
            # The winner is remembered as a complete plan, so that is the form to try.
            return self._planned(kind, plan.pinned())
        except ScheduleError:
            return None

    def _planned(self, kind: type[Plan], values: Mapping[str, Any]) -> tuple[Kernel, ...]:
        pins = Pins(kind, dict(values), transposed=self._transposed)
        pin_lanes(pins, self._target)
        kernels = plan_kernels(self._region, self._target, pins)
        check_pins(main_kernel(kernels), pins)
        return tuple(kernels)


def _near(plan: Plan, name: str, target: Target) -> list[Any]:
    value, options = getattr(plan, name), typing.get_args(typing.get_type_hints(type(plan))[name])
    if name in EXTENTS and value:
        sizes = ((axis, size) for axis, n in enumerate(value) for size in (2 * n, n // 2) if size)
        return [(*value[:axis], size, *value[axis + 1 :]) for axis, size in sizes]
    if bool in options:
        return [not value]
    if int not in options:
        words = (choice for option in options for choice in typing.get_args(option) if isinstance(choice, str))
        return [word for word in words if word != value]
    if value is None:  # a feature that the plan leaves off
        return [target.units, 2 * target.units] if name in COUNTS_OF_BLOCKS else [2]
    near = [2 * value, value // 2]
    near += [value + 1, value - 1] * (name == "stages") + [value * 3 // 2, value * 3 // 4] * (value >= FINE_STEPS_FROM)
    return [number for number in dict.fromkeys(near) if number > 0]
