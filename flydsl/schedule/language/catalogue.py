"""What a schedule function gets: the graph's stages, by name or by kind, and whole kernels made of them."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

from flydsl.errors import Location, ScheduleError, user_location
from flydsl.graph.ir.core import Function, Value
from flydsl.graph.ir.nodes import operation
from flydsl.graph.passes.row_chunks import chunks_of
from flydsl.schedule.fusion.copies import copy_of, original_name
from flydsl.schedule.fusion.stages import is_anchor
from flydsl.schedule.language.directives import Placed, Setting, Stage, checked_record, reduction_behind
from flydsl.schedule.plans.records import Plan
from flydsl.targets import Target

MOST_CHUNKS = 64


class ChunksWanted(BaseException):
    """`Schedule.chunk` changes the stages, so the schedule function has to start again on another graph."""

    def __init__(self, stage: str, count: int, location: Location | None) -> None:
        self.stage, self.count, self.location = stage, count, location


class Schedule:
    """The argument of a schedule function: `s[name]` is a stage, and `s.target` the target."""

    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        computed = (node for node in function.nodes if node.op not in ("input", "literal"))
        self._values = {value.name: value for node in computed for value in node.results}
        self._everything = {value.name: value for node in function.nodes for value in node.results}
        self._copies: dict[str, Value] = {}  # those that `kernel` lists
        self._stages: dict[str, Stage] = {}
        self._kernels: dict[Value, Stage] = {}  # for each value that `kernel` lists, the stage that stands for them all
        self.phases: Setting | None = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __getitem__(self, name: str | Stage) -> Stage:
        if isinstance(name, Stage) and name.schedule is self:
            return name
        if not isinstance(name, str) or name not in self._values:
            if any(value.name == name for value in self.function.inputs):
                raise ScheduleError(f"{name!r} is an input, so there is nothing to schedule")
            named = [value.name for value in self._values.values() if value.named]
            near = difflib.get_close_matches(str(name), self._values) or named[:10] or list(self._values)[:10]
            raise ScheduleError(f"no stage is called {name!r}; name one with .named(), or use {', '.join(near)}")
        if name not in self._stages:
            self._stages[name] = Stage(self, self._values[name])
        return self._stages[name]

    @property
    def outputs(self) -> list[Stage]:
        """The results that the graph computes, in their order."""
        return [self[output.value.name] for output in self.function.outputs if output.value.name in self._values]

    def all(self, kind: str) -> list[Stage]:
        """The stages of one kind, such as "reduce", "dot" or "exp", in the graph's order."""
        return [self[name] for name, value in self._values.items() if operation(value.node) == kind]

    def find(self, kind: str, position: int | None = None) -> Stage:
        """The stage of that kind at `position`, which may be negative, or left out if there is only one."""
        found = self.all(kind)
        if not found:
            kinds = ", ".join(dict.fromkeys(operation(value.node) for value in self._values.values()))
            raise ScheduleError(f"find: no stage is of the kind {kind!r}; there are {kinds}")
        if position is None and len(found) == 1:
            return found[0]
        if type(position) is not int or not -len(found) <= position < len(found):
            raise ScheduleError(f"find: give a position below {len(found)} among the {kind} stages, not {position!r}")
        return found[position]

    def persistent(self, blocks: int | None = None) -> None:
        """Runs all the kernels as the phases of one launch of at most `blocks` blocks, by default two a unit."""
        if blocks is not None and (type(blocks) is not int or blocks < 1):
            raise ScheduleError(f"persistent: blocks must be a positive integer, not {blocks!r}")
        self.phases = Setting({"blocks": blocks}, user_location())

    def chunk(self, name: str, count: int) -> None:
        """Computes a dot's result, and all that is as large after it, for one of `count` runs of its rows at a time.

        `name` is the dot's or that of an elementwise function of it, in the graph as it was written.
        """
        self.add_chunks(name, count, user_location())

    def add_chunks(self, name: str, count: int, location: Location | None) -> None:
        if not isinstance(name, str) or type(count) is not int or not 1 <= count <= MOST_CHUNKS:
            raise ScheduleError(
                f"chunk takes a stage's name and a count from 1 to {MOST_CHUNKS}, not {name!r}, {count!r}"
            )
        if chunks_of(self.function).get(name) != count:
            raise ChunksWanted(name, count, location)

    def kernel(
        self,
        *stages: Stage | str,
        plan: Plan | None = None,
        transposed: bool = False,
        order: Sequence[int] | None = None,
    ) -> None:
        """Makes one kernel of these stages, apart from those of any other call, and pins its plan.

        It recomputes what it needs of the stages that no directive names. With `transposed`, the plan's m and n are
        the dot's n and m. `order` lists the axes of the kernel's space, outermost first.
        """
        self.add_kernel(stages, plan, transposed, order, user_location())

    def add_kernel(
        self,
        stages: Sequence[Stage | str],
        plan: Plan | None,
        transposed: bool,
        order: Sequence[int] | None,
        location: Location | None,
    ) -> None:
        values = list(dict.fromkeys(map(self._listed, stages)))
        if not values:
            raise ScheduleError("kernel takes one or more stages")
        for value in filter(self._kernels.__contains__, values):
            raise ScheduleError(f"kernel: {value.name} is already in the kernel at {self._kernels[value].location}")
        if order is not None and not (isinstance(order, tuple | list) and all(type(axis) is int for axis in order)):
            raise ScheduleError(f"kernel: order must be a list of axis numbers, not {order!r}")
        leader = Stage(self, values[-1], alone=True, companions=dict.fromkeys(values, location))
        leader.apart = Setting({"transposed": bool(transposed), "order": order and tuple(order)}, location)
        leader.records = [] if plan is None else [(checked_record(plan), location)]
        self._kernels |= dict.fromkeys(values, leader)

    def _listed(self, stage: Stage | str) -> Value:
        if isinstance(stage, str) and stage not in self._everything and (name := original_name(stage)):
            original = self._everything.get(name) or self[name].value
            return self._copies.setdefault(stage, copy_of(original, stage))
        return self[stage].value

    def directed(self) -> list[Stage]:
        """The stages that some directive has touched, with those that `kernel` implies."""
        stages = [stage for stage in self._stages.values() if stage.placed or stage.pins_plan or stage.companions]
        for stage in stages:
            if leader := self._kernels.get(stage.value):
                message = f"{stage.name} is listed by kernel at {leader.location}, so it takes no other directive"
                raise ScheduleError(message, location=stage.location)
        for value, leader in list(self._kernels.items()):  # a listed mean, say, brings the sum that it finishes
            reduction = reduction_behind(value)
            if reduction and reduction not in self._kernels and not any(s.value is reduction for s in stages):
                leader.companions[reduction], self._kernels[reduction] = leader.location, leader
        kept = {*self._kernels, *(output.value for output in self.function.outputs)}
        kept.update(value for stage in stages for value in (stage.value, *stage.companions))
        inlined = []
        queue = [(value, leader.location) for value, leader in self._kernels.items()]
        for value, location in queue:
            for operand in value.node.operands if value.node.op != "kernel_call" else ():
                if operand not in kept and operand.name in self._values and not is_anchor(operand):
                    kept.add(operand)
                    queue.append((operand, location))
                    inlined.append(Stage(self, operand, Placed("inline", location, implied=True), alone=True))
        return [*stages, *dict.fromkeys(self._kernels.values()), *inlined]
