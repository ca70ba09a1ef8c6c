"""Completes a `LoopNest`. Each form of nest starts from a likely size, and moves while its estimate falls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from flydsl.schedule.ir.funcs import Func, Pipeline
from flydsl.schedule.plans.limits import WORKING_REGISTERS, register_room
from flydsl.schedule.plans.nest.arrays import Array
from flydsl.schedule.plans.nest.bounds import Unbounded
from flydsl.schedule.plans.nest.estimate import Estimate, estimate
from flydsl.schedule.plans.nest.footprints import footprints
from flydsl.schedule.plans.nest.layout import Impossible, Layout
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.sizes import is_dynamic, magnitude, upper_bound
from flydsl.targets import Target

USUAL_REGISTERS = 192  # the estimate is rough, so a default stays well below a thread's limit
USUAL_CODE, MAX_CODE = 4000, 12000  # instructions; longer code is slow to compile, and misses the instruction cache
LONGEST_BOX = 16
SHORT_AXIS = 8  # a thread that takes all of such an axis knows which of its loads are outside
HOPELESS = 1.2  # a step that is this much slower ends its move
PROMISING = 2.5  # a form whose start is this much slower than the best so far is not followed up
Fields = dict[str, Any]


class Trial(NamedTuple):
    """`excess` is how far the plan is beyond a limit, and `problem` says which, or why it has no layout at all."""

    excess: float
    time: float
    plan: LoopNest
    problem: Impossible | None = None


class Search:
    def __init__(self, pipeline: Pipeline, target: Target, pinned: Mapping[str, Any]) -> None:
        self.pipeline, self.target, self.pinned = pipeline, target, pinned
        self.facts, self.shape = footprints(pipeline), tuple(map(upper_bound, pipeline.root.shape))
        self._tried: dict[LoopNest, Trial] = {}

    def best(self) -> Trial:
        starts = sorted(((self.trial(form), form) for form in self._forms()), key=lambda start: start[0][:2])
        best = starts[0][0]
        for first, form in starts:
            if math.isfinite(first.excess) and (best.excess or first.time < PROMISING * best.time):
                best = min(best, self._descend(form), key=lambda trial: trial[:2])
        return best

    def _descend(self, fields: Fields) -> Trial:
        """Each move goes on past one step that does not pay, since a size that is ragged often does not."""
        best, moved = self.trial(fields), True
        while moved:
            moved = False
            for change in list(self._moves(fields)):
                at, misses = fields, 0
                while misses < 2 and (following := change(at)):
                    at, trial = following, self.trial(following)
                    if trial[:2] < (best.excess, best.time * 0.99):
                        fields, best, moved, misses = at, trial, True, 0
                    else:
                        misses += 1 if trial[:2] < (best.excess, best.time * HOPELESS) else 2
        return best

    def trial(self, fields: Fields) -> Trial:
        plan = LoopNest(**_consistent(fields | dict(self.pinned), self.pinned))
        if plan not in self._tried:
            try:
                _check(plan, self.pipeline, self.target)
                self._tried[plan] = self._judged(plan, estimate(Layout(self.pipeline, plan, self.target)))
            except Impossible as problem:
                self._tried[plan] = Trial(math.inf, math.inf, plan, problem.with_traceback(None))
            except Unbounded:
                self._tried[plan] = Trial(math.inf, math.inf, plan, Impossible("a stage is read at too many places"))
        return self._tried[plan]

    def _judged(self, plan: LoopNest, found: Estimate) -> Trial:
        target, room = self.target, register_room(plan.threads or 1, self.target) + WORKING_REGISTERS
        limits = [
            (found.shared_bytes, target.shared_bytes, "B of shared memory", "tile"),
            (found.registers, room, "registers in each thread, by estimate", "box"),
            (math.ceil(found.work.code), MAX_CODE, "unrolled instructions", "box"),
        ]
        for needed, limit, what, field in limits:
            if needed > limit:
                message = f"this needs {needed:,} {what}; {target} has room for {limit:,}"
                return Trial(
                    sum(max(n / top - 1, 0) for n, top, *_ in limits), found.time, plan, Impossible(message, field)
                )
        crowding = max(found.registers / min(USUAL_REGISTERS, room * 3 // 4), 1) ** 3
        return Trial(
            0,
            found.time
            * crowding
            * (1 + found.work.code / (10 * USUAL_CODE))
            * max(found.work.code / USUAL_CODE, 1) ** 0.5
            + found.work.code,
            plan,
        )

    # The forms

    def _orders(self) -> list[tuple[int, ...]]:
        """That of the results in memory, and that of the largest input."""
        orders = [self.pipeline.space.col_axes]
        if inputs := self.pipeline.inputs:
            largest = max(inputs, key=_bytes)
            strides = [0] * len(self.shape)
            offset = Array.of_input(largest).offset
            for name, spans in zip(largest.axes, self.facts.boxes[largest], strict=True):
                for axis, own in enumerate(self.pipeline.root.axes):
                    strides[axis] += magnitude(spans[0].base.step(own) * offset.step(name))
            orders.append(tuple(sorted(orders[0], key=lambda axis: -(strides[axis] or math.inf))))
        moving = {tuple(axis for axis in order if self.shape[axis] > 1): order for order in reversed(orders)}
        return [(*(axis for axis in order if self.shape[axis] == 1), *axes) for axes, order in moving.items()]

    def _forms(self) -> Iterator[Fields]:
        facts, pinned = self.facts, self.pinned
        stages = [func for func in facts.reused if not func.load]
        everything = tuple(func.name for func in self.pipeline.funcs[:-1])
        for order in [pinned["order"]] if "order" in pinned else self._orders():
            fastest, slow = (order[-1], order[:-1]) if order else (None, ())
            widths = (self.target.access_bytes // max(func.dtype.itemsize, 4) for func in self.pipeline.inputs)
            width = min(widths, default=4)
            box = [
                min(width if axis == fastest else 2 if axis in facts.halos else 1, n)
                for axis, n in enumerate(self.shape)
            ]
            plain = {
                "threads": 128,
                "box": tuple(box),
                "order": order,
                "shared": (),
                "steps": 1,
                "turns": 1,
                "sliding": (),
            }
            plain |= {"prefetch": False, "shuffle": False, "terms": min(max(self._term_counts), 64)}
            yield plain
            if short := [axis for axis, n in enumerate(self.shape) if axis in facts.halos and 1 < n <= SHORT_AXIS]:
                yield plain | {"box": tuple(n if axis == short[-1] else 1 for axis, n in enumerate(self.shape))}
            if facts.spanned and all(self.shape[axis] <= LONGEST_BOX for axis in facts.spanned):
                yield plain | {"box": tuple(n if axis in facts.spanned else 1 for axis, n in enumerate(self.shape))}
            shuffles = [False, True] if fastest in facts.halos and stages else [False]
            axes = [axis for axis in slow if axis in facts.halos][:2]
            unrolled = {"terms": max(self._term_counts)}
            if True in shuffles and not axes:
                yield plain | unrolled | {"shuffle": True}
            for axis, shuffle in ((axis, shuffle) for axis in axes for shuffle in shuffles):
                loop = {"axis": axis, "steps": min(16, ceil_div(self.shape[axis], 2)), "sliding": everything}
                yield plain | unrolled | loop | {"prefetch": True, "shuffle": shuffle}
            if "tile" in pinned or pinned.get("shared", stages):
                tiled = plain | {"threads": 256, "shared": self._shared(stages), "tile": self._tile(order, box)}
                yield tiled
                if len(axes) > 1:
                    tile = self._tile(order, box, axes[0])
                    loop = {"axis": axes[0], "turns": min(32, self.shape[axes[0]]), "sliding": tiled["shared"]}
                    yield tiled | loop | {"tile": tile, "box": tuple(map(min, box, tile))}

    @property
    def _term_counts(self) -> list[int]:
        """The values of `terms` that unroll whole axes of some reduction, and some that unroll a part of one."""
        extents = [[upper_bound(v.extent) for v in fold.over] for fold in self.pipeline.folds]
        whole = {math.prod(each[k:]) for each in extents for k in range(len(each))}
        return sorted(whole | {n for n in (1, 8, 16, 32, 64) if n <= max(whole, default=1)})

    def _shared(self, reused: Sequence[Func]) -> tuple[str, ...]:
        """The stages that are reused, and those that would otherwise be computed in two phases."""
        phases: dict[Func, set[Func]] = {self.pipeline.root: set()}
        shared = []
        for func in reversed(self.pipeline.funcs):
            is_cheap = func.load or func.only_selects
            if func in reused or func is self.pipeline.root or (len(phases[func]) > 1 and not is_cheap):
                shared.append(func)
                phases[func] = {func}
            for read in func.reads:
                phases.setdefault(read.func, set()).update(phases[func])
        return tuple(func.name for func in reversed(shared[1:]))

    def _tile(self, order: Sequence[int], box: Sequence[int], serial: int | None = None) -> tuple[int, ...]:
        spanned = {axis: self.shape[axis] for axis in self.facts.spanned}
        windows = [
            axis for axis in order if axis not in (*spanned, serial) and (axis in self.facts.halos or axis == order[-1])
        ]
        room = max(2048 // math.prod(spanned.values()), 1)
        side = power_above(math.ceil(room ** (1 / len(windows)))) if windows else 1
        tile = [spanned.get(axis) or (min(side, n) if axis in windows else 1) for axis, n in enumerate(self.shape)]
        return tuple(n if axis == serial else ceil_div(n, box[axis]) * box[axis] for axis, n in enumerate(tile))

    # The moves within a form

    def _moves(self, fields: Fields) -> Iterator[Callable[..., Fields | None]]:
        for direction in (1, -1):
            for axis, extent in enumerate(self.shape):
                if "box" not in self.pinned and extent > 1:
                    yield lambda f, axis=axis, direction=direction: self._resized(f, "box", axis, direction)
                if "tile" in fields and "tile" not in self.pinned and extent > 1:
                    yield lambda f, axis=axis, direction=direction: self._resized(f, "tile", axis, direction)
            for name in ("steps", "turns", "terms", "threads"):
                if name not in self.pinned and (fields[name] > 1 or name == "terms"):
                    yield lambda f, name=name, direction=direction: self._counted(f, name, direction)

    def _resized(self, fields: Fields, name: str, axis: int, direction: int) -> Fields | None:
        extent, is_fastest = self.shape[axis], axis == fields["order"][-1]
        if name == "tile":
            options = {1 << k for k in range(14) if 1 << k < extent} | {extent}
            options |= {ceil_div(extent, k) for k in (2, 4)}
        else:
            divisors: Iterable[int] = (
                ()
                if is_dynamic(self.pipeline.root.shape[axis])
                else [extent] * (extent < LONGEST_BOX)
                if is_fastest
                else range(1, 15)
            )
            options = {n for n in (1, 2, 4, 8, LONGEST_BOX) if n < 2 * extent} | {
                n for n in divisors if extent % n == 0
            }
        following = _next(sorted(options), fields[name][axis], direction)
        return (
            None if following is None else fields | {name: (*fields[name][:axis], following, *fields[name][axis + 1 :])}
        )

    def _counted(self, fields: Fields, name: str, direction: int) -> Fields | None:
        if name == "terms":
            options = self._term_counts
        elif name == "threads":
            options = [64, 128, 256, 512] if "tile" in fields else [128, 256]
        else:
            each = fields["tile" if name == "turns" else "box"][fields["axis"]]
            total = ceil_div(self.shape[fields["axis"]], each)
            options = sorted({ceil_div(total, 1 << k) for k in range(total.bit_length())} - {1})
        following = _next(options, fields[name], direction)
        return None if following is None else fields | {name: following}


def _bytes(func: Func) -> int:
    return func.load.buffer.nbytes if func.load else 0


def _next(options: Sequence[int], value: int, direction: int) -> int | None:
    return next((n for n in options[::direction] if (n - value) * direction > 0), None)


def _consistent(fields: Fields, pinned: Mapping[str, Any]) -> Fields:
    """Makes the fields that are open follow those that are pinned."""

    def settle(**values: Any) -> None:
        fields.update({name: value for name, value in values.items() if name not in pinned})

    if "tile" in fields:
        settle(shuffle=False, steps=1, prefetch=False)
        if "tile" in pinned:
            settle(box=tuple(map(math.gcd, fields["box"], fields["tile"])))
        elif len(fields["tile"]) == len(fields["box"]):
            strips = [
                n * (fields["steps"] if axis == fields.get("axis") else 1) for axis, n in enumerate(fields["box"])
            ]
            settle(tile=tuple(ceil_div(n, strip) * strip for n, strip in zip(fields["tile"], strips, strict=True)))
    if fields["steps"] == 1:
        settle(prefetch=False)
        if fields["turns"] == 1:
            settle(sliding=(), axis=None)
    return fields


def _check(plan: LoopNest, pipeline: Pipeline, target: Target) -> None:
    fields = plan.pinned()
    steps, turns, box, tile = fields["steps"], fields["turns"], fields["box"], plan.tile
    if not tile and (plan.shared or turns > 1):
        raise Impossible("stages in shared memory, and turns, need a tile", "shared", "turns")
    if plan.axis is None and max(steps, turns) > 1:
        raise Impossible("steps and turns need an axis", "steps", "turns")
    if plan.shuffle and (tile or not box or fields["threads"] % target.wave):
        raise Impossible("shuffles are for whole waves, and for a nest without tiles", "shuffle")
    if plan.shuffle and steps > 1 and plan.axis == fields["order"][-1]:
        raise Impossible("a thread that steps along the fastest axis has no neighbour to shuffle with", "shuffle")
    if plan.prefetch and steps == 1:
        raise Impossible("prefetching needs several steps", "prefetch")
    for axis, extent in enumerate(tile or ()):
        if extent % (strip := box[axis] * (steps if axis == plan.axis else 1)):
            raise Impossible(
                f"a thread's {strip} results along axis {axis} do not divide a tile of {extent}", "box", "tile"
            )
