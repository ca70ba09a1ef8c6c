"""From a graph and a schedule function to kernels with complete plans."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from flydsl.errors import ArgumentError, ScheduleError
from flydsl.graph.ir import Function, Value
from flydsl.schedule.buffers import Buffer
from flydsl.schedule.directives import Schedule
from flydsl.schedule.fusion import Fusion
from flydsl.schedule.kernels import Kernel
from flydsl.targets import Target

ScheduleFunction = Callable[[Schedule], object]


@dataclass(frozen=True)
class Fused:
    """Stages that run together, and for each value that they read from another kernel, why that one is apart."""

    members: tuple[Value, ...]
    kernels: tuple[Kernel, ...]
    boundaries: dict[Value, str]


@dataclass(frozen=True)
class Scheduled:
    function: Function
    target: Target
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    groups: tuple[Fused, ...]
    storage: dict[Buffer, Buffer] = field(default_factory=dict)  # buffers that lie in another's memory

    def memory(self, buffer: Buffer) -> Buffer:
        while buffer in self.storage:
            buffer = self.storage[buffer]
        return buffer

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for group in self.groups for kernel in group.kernels]


def schedule_function(function: Function, target: Target, schedule: ScheduleFunction | None = None) -> Scheduled:
    directives = Schedule(function, target)
    if schedule is not None:
        if not callable(schedule):
            raise ArgumentError(f"schedule: expected a function that takes the stages, not {schedule!r}")
        schedule(directives)
    fusion = Fusion(function, target, directives.directed())
    groups = []
    for group in fusion.run():
        if isinstance(group.kernels, ScheduleError):
            raise group.kernels
        read = [fusion.value_in[buffer] for buffer in group.reads if buffer in fusion.value_in]
        reasons = {v: group.apart.get(v) or fusion.owner[v].apart.get(group.members[0], "it is shared") for v in read}
        groups.append(Fused(group.members, tuple(group.kernels), reasons))
    stages = fusion.stages
    scattered = {handed[0]: node.results[0] for node, handed in stages.handed.items() if node.op == "scatter"}
    storage = {stages.homes[start].buffer: stages.homes[result].buffer for start, result in scattered.items()}
    return Scheduled(function, target, tuple(stages.inputs), tuple(stages.outputs), tuple(groups), storage)
