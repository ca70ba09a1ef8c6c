"""The last check of a schedule: whatever planned a kernel, every directive shows in the result or is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flydsl.errors import ScheduleError
from flydsl.graph.ir.core import Value
from flydsl.schedule.fusion.builder import BufferView
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.language.directives import Stage
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.elementwise.transposes import staged_loads
from flydsl.schedule.plans.records import SWEEPING, ElementwiseRank2, Scan
from flydsl.schedule.plans.rows.geometry import Geometry


def check_pins(kernel: Kernel, pins: Pins) -> None:
    plan = kernel.plan
    if pins.kind not in (None, type(plan)):
        raise pins.refusal(f"no {pins.kind.__name__} runs this kernel; {type(plan).__name__} does", "no plan", "plan")
    actual: dict[str, Any] = plan.pinned()
    if isinstance(plan, SWEEPING):  # what a record without the field implies
        geometry = Geometry.of(plan, kernel.region)
        implied = {"lanes": geometry.lanes, "rows": 1, "cluster": 1, "vector_axis": "columns"}
        actual = implied | ({"unroll": plan.items} if isinstance(plan, Scan) else {}) | actual
    for name, value in pins.values.items():
        if actual.get(name) != value:
            nearest = f"; the nearest has {name}={actual[name]!r}" if name in actual else ""
            message = f"no {type(plan).__name__} runs this kernel with {name}={value!r}{nearest}"
            raise pins.refusal(message, "no plan", name)


def check_placements(
    stages: Sequence[Stage], views: Mapping[Value, BufferView], kernels: Mapping[Value, Sequence[Kernel]]
) -> None:
    """`kernels` has those of each value that fusion kept as a stage."""
    read = {buffer for group in kernels.values() for kernel in group for buffer in kernel.reads} if stages else set()
    for stage in stages:
        mine, how = kernels.get(stage.value, ()), stage.placed
        if 0 in stage.shape or (how and how.implied):  # nothing computes an empty value
            continue
        buffer = views[stage.value].buffer if mine else None
        stored = any(buffer in kernel.writes and buffer.role == "temporary" for kernel in mine if buffer)
        if how and how.kind == "inline":
            if stored:
                message = f"compute_inline: a reader of {stage.name} takes it from memory, so it has to be stored"
                raise ScheduleError(message, kind="no plan", location=how.location)
        elif not mine or (how and how.kind == "root" and stored and buffer not in read):
            message = f"no kernel computes {stage.name}, since none of its elements is used"
            raise ScheduleError(message, kind="no plan", location=stage.location)
        for other, location in stage.companions.items():
            if 0 not in other.shape and kernels.get(other) is not mine:
                message = f"no plan computes {stage.name} and {other.name} in one kernel"
                raise ScheduleError(message, kind="no plan", location=location)
        if stage.memory:
            problem = _memory_problem(mine[0], stage.memory.arguments["memory"])
            if stored and not how:
                problem = "a later kernel reads it from global memory; compute_at puts it in that kernel"
            if problem:
                message = f"store_in: no plan keeps {stage.name} there, since {problem}"
                raise ScheduleError(message, kind="no plan", location=stage.memory.location)


def _memory_problem(kernel: Kernel, memory: str) -> str | None:
    plan, region = kernel.plan, kernel.region
    if memory != "shared" or region.family == "nest":
        return None
    if isinstance(plan, ElementwiseRank2):
        return None if staged_loads(region, plan.axes, plan.rows or 1) else "its kernel has no transposed input"
    return None if region.reread else "its kernel reads no row a second time"
