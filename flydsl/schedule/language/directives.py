"""A stage, and the directives by which it pins parts of a plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from flydsl.dtypes import DType
from flydsl.errors import Location, ScheduleError, user_location
from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.nodes import operation
from flydsl.schedule.language.axes import LEVELS, Axis, Tile
from flydsl.schedule.plans.records import Plan, ReductionAtomic, ReductionTree

if TYPE_CHECKING:
    from flydsl.schedule.language.catalogue import Schedule

__all__ = ["Axis", "Placed", "Setting", "Stage", "Tile"]


@dataclass(frozen=True)
class Placed:
    kind: Literal["root", "inline", "at"]
    location: Location | None
    consumer: Stage | None = None
    loop: Axis | Tile | None = None
    implied: bool = False  # by `Schedule.kernel`, and only where the value can be recomputed


class Setting(NamedTuple):
    arguments: dict[str, Any]
    location: Location | None


@dataclass(eq=False, repr=False)
class Stage:
    """A named value of the graph. A directive returns the axes that it makes, or else the stage, so calls chain."""

    schedule: Schedule
    value: Value
    placed: Placed | None = None
    records: list[tuple[Plan, Location | None]] = field(default_factory=list)
    settings: dict[str, Setting] = field(default_factory=dict)  # of the directives that only a dot takes
    companions: dict[Value, Location | None] = field(default_factory=dict)  # what has to share its kernel
    fusions: list[tuple[Axis, ...]] = field(default_factory=list)
    order: tuple[Axis, ...] = ()
    ordered_at: Location | None = None
    memory: Setting | None = None
    apart: Setting | None = None  # it stands for a whole `Schedule.kernel`
    alone: bool = False  # its directives do not reach the reduction that it finishes
    stored_at: Setting | None = None

    def __post_init__(self) -> None:
        self.reduction = None if self.alone else reduction_behind(self.value)
        self.axes = tuple(Axis(self, f"{self.name}.axes[{k}]", n, False) for k, n in enumerate(self.value.shape))
        extents = _reduced_extents(self.reduction.node) if self.reduction else []
        self.reduce_axes = tuple(Axis(self, f"{self.name}.reduce_axes[{k}]", n, True) for k, n in enumerate(extents))

    def __repr__(self) -> str:
        return f"Stage({self.value})"

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def kind(self) -> str:
        """Its operation, such as "reduce", "dot", "scan" or "exp"."""
        return operation(self.value.node)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def is_dot(self) -> bool:
        """Whether it runs on matrix instructions, as attention does too."""
        return self.reduction is not None and self.reduction.node.op in ("dot", "attention")

    @property
    def pins_plan(self) -> bool:
        given = self.records or self.settings or self.order or self.memory or self.stored_at
        return bool(given) or self.is_shaped

    @property
    def is_shaped(self) -> bool:
        """Whether one of its axes was fused, split or bound."""
        return bool(self.fusions) or any(axis.touched for axis in self.axes + self.reduce_axes)

    @property
    def location(self) -> Location | None:
        """The line of one of its directives."""
        given = (*self.records, *self.settings.values(), *filter(None, [self.memory, self.stored_at, self.apart]))
        lines = [at for _, at in given] + [axis.location for axis in self.axes + self.reduce_axes]
        lines += [self.ordered_at, *self.companions.values()]
        return next(filter(None, lines), self.placed.location if self.placed else None)

    def compute_root(self) -> Stage:
        """Stores the value in memory, for its consumers to read in later kernels."""
        return self._place(Placed("root", user_location()))

    def compute_inline(self) -> Stage:
        """Computes the value inside each of its consumers, and never stores it."""
        if any(output.value is self.value for output in self.schedule.function.outputs):
            raise ScheduleError(f"compute_inline: {self.name} is an output, so it has to be stored")
        return self._place(Placed("inline", user_location()))

    def compute_at(self, consumer: Stage | str, loop: Axis | Tile) -> Stage:
        """Computes the value in the consumer's kernel, once for each step of the consumer's `loop`."""
        stage = self.schedule[consumer]
        for axis in loop.outer if isinstance(loop, Tile) else (loop,):
            stage._own(axis, "compute_at")
        if not _feeds(self.value, stage.value):
            raise ScheduleError(f"compute_at: {stage.name} does not use {self.name}")
        return self._place(Placed("at", user_location(), stage, loop))

    def store_at(self, consumer: Stage | str, loop: Axis | Tile) -> Stage:
        """Keeps the value across the steps inside `loop`, so that each computes only what the one before did not."""
        stage = self.schedule[consumer]
        for axis in loop.outer if isinstance(loop, Tile) else (loop,):
            stage._own(axis, "store_at")
        if not (self.placed and self.placed.consumer is stage):
            raise ScheduleError(f"store_at: first compute {self.name} at a loop of {stage.name}, with compute_at")
        if self.stored_at:
            raise ScheduleError(f"store_at was already given for {self.name} at {self.stored_at.location}")
        self.stored_at = Setting({"loop": loop}, user_location())
        return self

    def compute_with(self, *others: Stage | str) -> Stage:
        """Computes the value in one kernel with the others, which need not use it."""
        stages = [self.schedule[other] for other in others]
        if not stages or self in stages:
            raise ScheduleError(f"compute_with takes one or more stages other than {self.name}")
        for stage in stages:
            self.companions |= dict.fromkeys(filter(None, [stage.value, stage.reduction]), user_location())
        self.companions |= dict.fromkeys(filter(None, [self.reduction]), user_location())
        return self

    def store_in(self, memory: Literal["registers", "shared"]) -> Stage:
        """Has the kernel keep its data there: a stage of a nest, a row between passes, or a transposed tile."""
        if memory not in ("registers", "shared"):
            hint = "; compute_root stores a value in global memory" * (memory == "global")
            raise ScheduleError(f"store_in takes 'registers' or 'shared', not {memory!r}{hint}")
        if self.memory:
            raise ScheduleError(f"store_in was already given for {self.name} at {self.memory.location}")
        self.memory = Setting({"memory": memory}, user_location())
        return self

    def fuse(self, *axes: Axis) -> Axis:
        """Returns one axis that runs over all of `axes`, the first outermost."""
        for axis in [self._whole(axis, "fuse") for axis in axes]:
            if axis not in self.axes + self.reduce_axes:
                message = f"fuse: no plan fuses a part such as {axis}; fuse whole axes, or bind several parts at once"
                raise ScheduleError(message, kind="no plan")
        if len(axes) < 2 or len(set(axes)) < len(axes):
            raise ScheduleError(f"fuse takes two or more different axes, not {axes}")
        if len({axis.reduced for axis in axes}) > 1:
            raise ScheduleError(f"fuse: some of {axes} are reduced, and some are not")
        extent, location = math.prod(axis.extent for axis in axes), user_location()
        fused = Axis(self, f"fuse({', '.join(a.name for a in axes)})", extent, axes[0].reduced, location=location)
        for axis in axes:
            axis.into, axis.location = fused, location
        carrier = next((axis for axis in reversed(axes) if axis.extent != 1), axes[-1])
        carrier.parts = (fused,)
        self.fusions.append(axes[: axes.index(carrier) + 1])
        return fused

    def reorder(self, *axes: Axis) -> Stage:
        """Nests the axes in this order, outermost first. Neighbouring threads and vectors run along the last."""
        for axis in axes:
            if self._own(axis, "reorder").parts or axis.into:
                raise ScheduleError(f"reorder: {axis} was split or fused at {axis.location}; use what that returned")
        if len(axes) < 2 or len(set(axes)) < len(axes):
            raise ScheduleError(f"reorder takes two or more different axes, not {axes}")
        if self.order:
            raise ScheduleError(f"reorder was already given for {self.name} at {self.ordered_at}")
        for root in self.axes + self.reduce_axes:
            for outer, inner in itertools.combinations(filter(axes.__contains__, root.leaves()), 2):
                if axes.index(outer) > axes.index(inner):
                    message = f"reorder: no plan has {inner} outside {outer}; split the axis in the order wanted"
                    raise ScheduleError(message, kind="no plan")
        self.order, self.ordered_at = axes, user_location()
        return self

    def split(self, axis: Axis, *extents: int) -> tuple[Axis, ...]:
        """Returns an outer axis, whose extent follows, and then one inner axis for each of `extents`."""
        self._whole(axis, "split")
        if not extents or not all(type(extent) is int and extent > 0 for extent in extents):
            raise ScheduleError(f"split: the inner extents must be positive integers, not {extents}")
        inner = math.prod(extents)
        is_outermost = any(root.leaves()[0] is axis for root in self.axes + self.reduce_axes)
        if axis.extent % inner and not is_outermost:
            raise ScheduleError(f"split: {axis} is an inner axis, so {inner} must divide its extent")
        axis.location = user_location()
        sizes = enumerate(((axis.extent + inner - 1) // inner, *extents))
        axis.parts = tuple(Axis(self, f"{axis.name}.{k}", n, axis.reduced, location=axis.location) for k, n in sizes)
        return axis.parts

    def tile(self, extents: Mapping[Axis, int]) -> Tile:
        """Splits each axis by its extent and gives every tile a block."""
        if not isinstance(extents, Mapping) or not extents:
            raise ScheduleError(f"tile takes a dict from axes to extents, not {extents!r}")
        outer, inner = zip(*(self.split(axis, extent) for axis, extent in extents.items()), strict=True)
        self.bind(*outer, "block")
        return Tile(outer, inner)

    def bind(self, *axes_and_level: Axis | str) -> Stage:
        """`bind(*axes, level)` spreads the axes over blocks, a cluster's blocks, warps or threads."""
        *axes, level = axes_and_level or (None,)
        if not axes or level not in LEVELS:
            raise ScheduleError(f"bind takes one or more axes and then one of {', '.join(map(repr, LEVELS))}")
        return self._mark(axes, str(level), "bind")

    def vectorize(self, axis: Axis) -> Stage:
        """Makes the axis the elements of one memory access."""
        return self._mark([axis], "vector", "vectorize")

    def unroll(self, axis: Axis) -> Stage:
        """Unrolls a serial axis, with all of its loads issued before the first is used."""
        return self._mark([axis], "unroll", "unroll")

    def rfactor(self, axis: Axis, parts: int, combine: Literal["tree", "atomic"] = "tree") -> Stage:
        """Spreads the reduction over `parts` blocks, whose results meet in a second kernel or in atomics."""
        if not self._own(axis, "rfactor").reduced:
            raise ScheduleError(f"rfactor: {axis} is not reduced; pick one of {self.name}.reduce_axes")
        if not any(axis is root or axis is root.leaves()[0] for root in self.reduce_axes):
            raise ScheduleError(f"rfactor: no plan gives blocks an inner part such as {axis}", kind="no plan")
        if combine not in ("tree", "atomic"):
            raise ScheduleError(f"rfactor: combine must be 'tree' or 'atomic', not {combine!r}")
        _counts("rfactor", parts=parts)
        if self.is_dot:
            return self._set("rfactor", parts=parts, combine=combine)
        return self.plan((ReductionTree if combine == "tree" else ReductionAtomic)(blocks=parts))

    def tensorize(self, warps: tuple[int, int] | None = None, atom: Any = None) -> Stage:
        """Runs a dot on matrix instructions, with `warps` along (m, n) and the instruction `atom`."""
        if warps is not None and not (isinstance(warps, tuple | list) and len(warps) == 2):
            raise ScheduleError(f"tensorize: warps must be a pair for m and n, not {warps!r}")
        _counts("tensorize", **dict(zip(("warps[0]", "warps[1]"), warps or (), strict=False)))
        return self._set("tensorize", warps=warps and tuple(warps), atom=atom)

    def cache_read(self, operand: int, scope: str = "shared", *, swizzle: bool = True) -> Stage:
        """Stages operand 0 or 1 of a dot in "shared" memory, or reads it straight into "registers"."""
        if operand not in (0, 1) or scope not in ("shared", "registers"):
            message = f"takes operand 0 or 1, and 'shared' or 'registers'; not {operand!r} and {scope!r}"
            raise ScheduleError(f"cache_read {message}")
        return self._set(f"cache_read({operand})", operand=operand, scope=scope, swizzle=bool(swizzle))

    def pipeline(self, axis: Axis, stages: int) -> Stage:
        """Keeps `stages` steps of a dot's outer K axis in flight."""
        if not self._own(axis, "pipeline").reduced or axis is not self.reduce_axes[0].leaves()[0]:
            raise ScheduleError(f"pipeline: {axis} is not the outermost part of {self.name}.reduce_axes[0]")
        return self._set("pipeline", **_counts("pipeline", stages=stages))

    def rasterize(self, group: int) -> Stage:
        """Runs a dot's tiles in bands `group` tiles high, so that blocks close in time share operands."""
        return self._set("rasterize", **_counts("rasterize", group=group))

    def persistent(self, blocks: int | None = None) -> Stage:
        """Has `blocks` blocks, by default as many as the device holds, take a dot's tiles in turn."""
        return self._set("persistent", **{"blocks": None} if blocks is None else _counts("persistent", blocks=blocks))

    def _set(self, directive: str, **arguments: Any) -> Stage:
        if not self.is_dot:
            raise ScheduleError(f"{directive} is for dots, and {self.name} is not one", kind="no plan")
        if directive in self.settings:
            raise ScheduleError(f"{directive} was already given for {self.name} at {self.settings[directive].location}")
        self.settings[directive] = Setting(arguments, user_location())
        return self

    def plan(self, record: Plan) -> Stage:
        """Pins the plan of the stage's kernel, and each field that the record gives."""
        self.records.append((checked_record(record), user_location()))
        return self

    def _place(self, placed: Placed) -> Stage:
        if self.placed:
            raise ScheduleError(
                f"{self.name} was already placed by compute_{self.placed.kind} at {self.placed.location}"
            )
        self.placed = placed
        return self

    def _own(self, axis: object, directive: str) -> Axis:
        if not isinstance(axis, Axis) or axis.stage is not self:
            raise ScheduleError(f"{directive}: {axis!r} is not an axis of {self.name}")
        return axis

    def _whole(self, candidate: object, directive: str) -> Axis:
        axis = self._own(candidate, directive)
        if axis.into:
            raise ScheduleError(f"{directive}: {axis} was fused at {axis.location}; use the axis that fuse returned")
        if axis.parts:
            raise ScheduleError(f"{directive}: {axis} was split at {axis.location}; use one of its parts")
        if axis.binding:
            raise ScheduleError(f"{directive}: {axis} was already made a {axis.binding} axis at {axis.location}")
        return axis

    def _mark(self, axes: Sequence[object], binding: str, directive: str) -> Stage:
        for candidate in axes:
            axis = self._whole(candidate, directive)
            axis.binding, axis.location = binding, user_location()
        return self


def checked_record(record: Plan) -> Plan:
    if not isinstance(record, Plan) or type(record) is Plan:
        raise ScheduleError(f"plan takes a record of flydsl.schedule, such as RowPipeline(), not {record!r}")
    return record


def _reduced_extents(node: Node) -> list[int]:
    if node.op == "reduce":
        return [node.operands[0].shape[axis] for axis in node.attrs["axes"]]
    # The second operand has a dot's K, and attention's keys, on axis 2.
    return [] if node.op == "scan" else [node.operands[1].shape[2]]


def _counts(directive: str, **counts: Any) -> dict[str, int]:
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ScheduleError(f"{directive}: {name} must be a positive integer, not {count!r}")
    return counts


def reduction_behind(value: Value) -> Value | None:
    """The reduction, dot or scan that `value` is, or that it finishes as a mean finishes a sum."""
    size, queue = math.prod(value.shape), [value]
    seen = {value}
    for current in queue:
        if current.node.op in ("reduce", "dot", "scan", "attention"):
            return current
        if current.node.op in ("elementwise", "reshape"):
            fresh = [x for x in current.node.operands if x not in seen and not x.named and math.prod(x.shape) == size]
            seen.update(fresh)
            queue += fresh
    return None


def _feeds(producer: Value, consumer: Value) -> bool:
    stack, seen = [consumer], {consumer}
    while stack:
        operands = stack.pop().node.operands
        if producer in operands:
            return True
        stack += [x for x in operands if x not in seen]
        seen.update(operands)
    return False
