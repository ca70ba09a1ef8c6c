"""From a graph and a schedule function to kernels with complete plans."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from flydsl.errors import ArgumentError, ScheduleError
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.schedule.fusion.grouping import Fusion
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.catalogue import Schedule
from flydsl.schedule.language.directives import Setting
from flydsl.schedule.language.honoured import check_pins, check_placements
from flydsl.schedule.language.pins import Pins, read_pins
from flydsl.sizes import domain_of
from flydsl.targets import Target

if TYPE_CHECKING:
    from flydsl.sizes.domain import Domain

ScheduleFunction = Callable[[Schedule], object]
PHASE_THREADS = 256  # in a block of a persistent program


def main_kernel(kernels: Sequence[Kernel]) -> Kernel:
    """The one whose plan a schedule pins. Others may prepare for it, or finish its work."""
    working = [kernel for kernel in kernels if not kernel.plan.PREPARES]
    return next((kernel for kernel in working if kernel.region.products), working[0])


@dataclass(frozen=True, eq=False)
class Fused:
    """Stages that run together, and for each value that they read from another kernel, why that one is apart."""

    members: tuple[Value, ...]
    kernels: tuple[Kernel, ...]
    boundaries: dict[Value, str]
    region: Region | None = None  # what was planned, with `pins`; a hand-written launcher has none
    pins: Pins = field(default_factory=Pins)
    reordered: bool = False
    is_kept_apart: bool = False  # by `compute_root`

    @property
    def main(self) -> Kernel:
        return main_kernel(self.kernels)


@dataclass(frozen=True)
class Scheduled:
    function: Function
    target: Target
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    groups: tuple[Fused, ...]
    storage: dict[Buffer, Buffer] = field(default_factory=dict)  # buffers that lie in another's memory
    fused: tuple[Fused, ...] = ()  # the groups as fusion left them, before any was packed or wrote in place
    persistent: Setting | None = None  # the directive that makes its kernels the phases of one
    is_step: bool = False  # of a loop, whose other steps and whose own program write what it takes as inputs
    backwards: frozenset[Kernel] = frozenset()  # those whose first block takes the last tile

    @cached_property
    def nodes(self) -> set[Node]:
        return set(self.function.nodes)

    @cached_property
    def domain(self) -> Domain | None:
        return domain_of(extent for buffer in self.inputs for extent in buffer.shape)

    @cached_property
    def settled(self) -> set[Buffer]:
        """The inputs and constants that no kernel writes."""
        if self.is_step:
            return set()
        written = {self.memory(buffer) for kernel in self.kernels for buffer in kernel.writes}
        return {b for kernel in self.kernels for b in kernel.reads if b.role in ("input", "literal")} - written

    def memory(self, buffer: Buffer) -> Buffer:
        while buffer in self.storage:
            buffer = self.storage[buffer]
        return buffer

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [kernel for group in self.groups for kernel in group.kernels]


def schedule_function(function: Function, target: Target, schedule: ScheduleFunction | None = None) -> Scheduled:
    directives = Schedule(function, target)
    if schedule is not None:
        if not callable(schedule):
            raise ArgumentError(f"schedule: expected a function that takes the stages, not {schedule!r}")
        result = schedule(directives)
        if inspect.isgenerator(result) or inspect.iscoroutine(result):
            result.close()
            raise ArgumentError("schedule: a generator or coroutine would never run its directives")
    directed = directives.directed()
    if directives.phases:  # a phase has neither a cluster nor warps with roles of their own
        target = replace(target, max_cluster=1, matrix="mma.sync" if target.matrix == "wgmma" else target.matrix)
    fusion = Fusion(function, target, directed)
    groups = []
    for group in fusion.run():
        if isinstance(group.kernels, ScheduleError):
            raise group.kernels
        read = [fusion.value_in[buffer] for buffer in group.reads if buffer in fusion.value_in]
        reasons = {v: group.apart.get(v) or fusion.owner[v].apart.get(group.members[0], "it is shared") for v in read}
        mine = [fusion.directed[value] for value in group.members if value in fusion.directed]
        region = group.region
        pins = read_pins(region, mine, target) if region else Pins()
        if pins.lines:
            check_pins(main_kernel(group.kernels), pins)
        reordered = any(stage.order or (stage.apart and stage.apart.arguments["order"]) for stage in mine)
        is_kept_apart = any(stage.value in fusion.roots and not stage.apart for stage in mine)
        groups.append(Fused(group.members, tuple(group.kernels), reasons, region, pins, reordered, is_kept_apart))
    stages = fusion.stages
    check_placements(directed, stages.views, {value: group.kernels for group in groups for value in group.members})
    scattered = {handed[0]: node.results[0] for node, handed in stages.handed.items() if node.op == "scatter"}
    storage = {stages.views[start].buffer: stages.views[result].buffer for start, result in scattered.items()}
    fused = tuple(groups)
    return Scheduled(
        function, target, tuple(stages.inputs), tuple(stages.outputs), fused, storage, fused, directives.phases
    )
