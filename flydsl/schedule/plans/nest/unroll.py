"""Evaluates a phase at every point of a thread's box, into the scalar expressions of the tile IR.

Equal expressions are made once, which is how overlapping windows come to share their loads and their stages.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from flydsl import dtypes
from flydsl.graph.ir.core import Combiner, Value
from flydsl.schedule.ir.funcs import Fold, Func, Read, local_order
from flydsl.schedule.ir.index import ZERO, Index, Variable, split_constant, variable
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, Holds, IndexValue, Part
from flydsl.schedule.ir.tiles import LANE, POSITION, Carried, Fetch, Loop, SharedTile, Shuffle, Write
from flydsl.schedule.plans.nest.arrays import Array
from flydsl.schedule.plans.nest.bounds import Unrolling
from flydsl.schedule.plans.nest.layout import STEP, TURN, Layout, Phase, Window
from flydsl.sizes import gcd

E = TypeVar("E", bound=Expr)
Point = tuple[Index, ...]
Environment = Mapping[str, Index]


def moved(at: Point, axis: int, distance: int) -> Point:
    return (*at[:axis], at[axis] + distance, *at[axis + 1 :])


def _place_in(window: Window, at: Point) -> int:
    """How many steps or lanes away the owner of a point is."""
    base, constant = split_constant(at[window.axis])
    assert base == window.base, "bounds inference and evaluation disagree"
    return (constant - window.first) // window.size


class Unroller:
    def __init__(self, layout: Layout, phase: Phase) -> None:
        self.layout, self.phase = layout, phase
        self.closed = layout.closed | phase.closed
        self.arrays = {func: array for func in phase.full if func is not phase.func and (array := layout.array(func))}
        self.step = Loop(dtype=dtypes.bool_, counter=Variable(STEP, phase.steps + phase.warm_up))
        self.places: dict[Fetch, tuple[Func, Point]] = {}  # where each load starts
        self._made: dict[Any, Any] = {}
        self._values: dict[tuple[Func, Point], Expr] = {}
        self._indices: dict[tuple[Index, Point], Index] = {}
        self._handed: list[tuple[Func, Point]] = []  # what each carried value is in the step before
        self._loops: dict[Any, Loop] = {}
        self._orders: dict[Expr, list[Expr]] = {}

    def run(self) -> list[Write]:
        """The phase's stores. What they need hangs from them, and from `step.following`."""
        phase = self.phase
        points = list(itertools.product(*(range(phase.box[axis]) for axis in phase.order)))
        results: dict[Point, list[Expr]] = {}
        for point in points:
            at = tuple(c + point[phase.order.index(axis)] for axis, c in enumerate(phase.corner))
            results[at] = self._compute(phase.func, at)
        for func, at in self._handed:  # the list grows meanwhile
            self.step.following.append(self.value(func, at))
        arrays = enumerate(self.layout.results(phase))
        return [write for k, array in arrays for write in self._writes(array, {at: v[k] for at, v in results.items()})]

    @property
    def parts(self) -> list[Part]:
        return [expr for expr in self._made.values() if isinstance(expr, Part)]

    def make(self, kind: type[E], **fields: Any) -> E:
        key = (kind, *(repr(value) if name == "value" else value for name, value in fields.items()))
        if (expr := self._made.get(key)) is None:
            expr = self._made[key] = kind(**fields)
        return expr

    def value(self, func: Func, at: Point) -> Expr:
        if (found := self._values.get((func, at))) is not None:
            return found
        lanes, slide = self.phase.lanes.get(func), self.phase.slides.get(func)
        if lanes and (distance := _place_in(lanes, at)):
            theirs = self.value(func, moved(at, lanes.axis, -distance * lanes.size))
            found = self.make(Shuffle, dtype=func.dtype, operands=(theirs,), distance=distance)
        elif slide and _place_in(slide, at) < 0:
            found = self._carry(self.step, self._number(0, func.dtype))
            self._handed.append((func, moved(at, slide.axis, slide.size)))
        elif func in self.arrays:
            found = self._fetch(func, at)
        else:
            (found,) = self._compute(func, at)
        self._values[func, at] = found
        return found

    def _carry(self, loop: Loop, initial: Expr) -> Carried:
        loop.carried.append(Carried(dtype=initial.dtype, counter=loop.counter.name))
        loop.initial.append(initial)
        return loop.carried[-1]

    def _number(self, number: Any, dtype: dtypes.DType) -> Expr:
        return self.make(Constant, dtype=dtype, value=number)

    def _apply(self, function: str, dtype: dtypes.DType, *operands: Expr) -> Expr:
        if function == "where" and isinstance(operands[0], Constant):
            return operands[1 if operands[0].value else 2]
        return self.make(Apply, dtype=dtype, operands=operands, function=function)

    # Expressions

    def _compute(self, func: Func, at: Point) -> list[Expr]:
        if func.load:  # an input that is staged in shared memory
            self.arrays[func] = Array.of_input(func)
            return [self._fetch(func, at)]
        return self._evaluate(func.values, {name: func.inside(k, at[k]) for k, name in enumerate(func.axes)})

    def _evaluate(self, roots: Sequence[Expr], given: Environment) -> list[Expr]:
        done: dict[Expr, Any] = {}
        for root in roots:
            if root not in self._orders:
                self._orders[root] = local_order([root], into_folds=False)
            for expr in self._orders[root]:
                if expr in done:
                    continue
                if isinstance(expr, Read):
                    done[expr] = self.value(expr.func, tuple([self._index(index, given) for index in expr.indices]))
                elif isinstance(expr, Fold):
                    done[expr] = self._fold(expr, given)
                else:
                    done[expr] = self._scalar(expr, [done[operand] for operand in expr.operands], given)
        return [done[root] for root in roots]

    def _scalar(self, expr: Expr, operands: list[Any], given: Environment) -> Expr:
        if isinstance(expr, Apply):
            return self._apply(expr.function, expr.dtype, *operands)
        if isinstance(expr, Part):
            return operands[0][expr.position]
        if isinstance(expr, Constant):
            return self._number(expr.value, expr.dtype)
        indices = tuple(self._close(self._index(index, given)) for index in expr.indices)
        if isinstance(expr, Holds):
            return self._holds(indices)
        assert isinstance(expr, IndexValue)
        return self.make(IndexValue, dtype=expr.dtype, indices=indices)

    def _index(self, index: Index, given: Environment) -> Index:
        key = index, tuple([given[v.name] for v in index.variables])
        if (found := self._indices.get(key)) is None:
            found = self._indices[key] = index.substitute(lambda v: given[v.name])
        return found

    def _close(self, index: Index) -> Index:
        if (found := self._indices.get((index, ()))) is None:
            found = self._indices[index, ()] = index.substitute(lambda v: self.closed.get(v.name))
        return found

    def _holds(self, guards: Iterable[Index]) -> Expr:
        """Each guard is tested once, in its lowest terms, so that a thread's elements share their tests."""
        needed = [guard // max(gcd(*(scale for _, scale in guard.terms)), 1) for guard in guards if guard.least < 0]
        if not needed or any(guard.most < 0 for guard in needed):
            return self._number(not needed, dtypes.bool_)
        first, *others = (self.make(Holds, dtype=dtypes.bool_, indices=(guard,)) for guard in dict.fromkeys(needed))
        condition: Expr = first
        for other in others:
            condition = self._apply("and", dtypes.bool_, condition, other)
        return condition

    # Reductions

    def _fold(self, fold: Fold, given: Environment) -> Sequence[Expr]:
        needed = tuple(given[name] for name in sorted(fold.free))
        if (found := self._made.get((fold, needed))) is not None:
            return found
        how, pairs = self.phase.unrollings[fold], zip(fold.combiner.identity, fold.operands, strict=True)
        state: Sequence[Expr] = [self._number(number, operand.dtype) for number, operand in pairs]
        if how.counter:  # all of a box's points take their terms in one loop
            key = fold, frozenset(v for index in needed for v in index.variables)
            loop = self._loops.setdefault(key, Loop(dtype=dtypes.bool_, counter=how.counter))
            loop.free = frozenset(v.name for index in needed for v in self._close(index).variables)
            first, state = len(loop.carried), [self._carry(loop, initial) for initial in state]
        # Each step's terms are summed apart, which keeps the error of a long sum near that of a tree.
        carried, is_apart = state, fold.combiner.builtin and (not how.counter or sums_steps_apart(fold, how))
        product = fused_product(fold)
        for k, term in enumerate(itertools.product(*map(range, how.inner))):
            at = {**given, **{v.name: outer + n for v, outer, n in zip(fold.over, how.outer, term, strict=True)}}
            if k == 0 and is_apart:
                state = self._first(fold, self._evaluate(fold.operands, at))
            elif product:
                state = [self._apply("fma", fold.dtype, *self._evaluate(product.operands, at), *state)]
            else:
                state = self._combine(fold.combiner, [*state, *self._evaluate(fold.operands, at)])
        if how.counter:
            loop.following += self._combine(fold.combiner, [*carried, *state]) if is_apart else state
            state = [self.make(Part, dtype=e.dtype, operands=(loop,), position=first + k) for k, e in enumerate(state)]
        self._made[fold, needed] = state
        return state

    def _first(self, fold: Fold, terms: list[Expr]) -> list[Expr]:
        """A float sum starts from +0.0, as in the other plans, and so never gives -0.0."""
        if fold.combiner.builtin != "add" or not fold.dtype.is_float:
            return terms
        zero = self._number(fold.combiner.identity[0], fold.dtype)
        if fused_product(fold) and isinstance(terms[0], Apply):
            return [self._apply("fma", fold.dtype, *terms[0].operands, zero)]
        return [self._apply("add", fold.dtype, zero, *terms)]

    def _combine(self, combiner: Combiner, inputs: Sequence[Expr]) -> list[Expr]:
        values: dict[Value, Expr] = dict(zip(combiner.body.inputs, inputs, strict=True))
        for node in combiner.body.nodes:
            (result,) = node.results
            if node.op == "constant":
                values[result] = self._number(node.attrs["value"], result.dtype)
            elif node.op != "input":
                values[result] = self._apply(node.attrs["function"], result.dtype, *(values[x] for x in node.operands))
        return [values[output.value] for output in combiner.body.outputs]

    # Memory

    def _inside(self, array: Array, at: Point, width: int = 1) -> list[Index]:
        """Guards for the vector of `width` that starts at `at`."""
        lengths = [width if axis == array.unit_axis else 1 for axis in range(len(at))]
        return [
            guard
            for c, n, length in zip(at, array.shape, lengths, strict=True)
            for guard in (c, ZERO + (n - length) - c)
        ]

    def _fetch(self, func: Func, point: Point) -> Expr:
        array = self.arrays[func]
        at, position = array.local([self._close(c) for c in point]), 0
        key = func, tuple(split_constant(c)[0] if k == array.unit_axis else c for k, c in enumerate(at))
        if (width := self._made.get(key)) is None:
            width = self._made[key] = array.width(at, self.layout.target.access_bytes)
        if (axis := array.unit_axis) is not None:
            position = split_constant(at[axis])[1] % width
            at, point = moved(at, axis, -position), moved(point, axis, -position)
        if (fetch := self._made.get((Fetch, func, at))) is None:
            inside = self._holds(self._inside(array, at, width))
            if isinstance(inside, Constant) and not inside.value:
                return self._number(0, func.dtype)
            operands = () if isinstance(inside, Constant) else (inside,)
            fetch = Fetch(
                dtype=func.dtype, operands=operands, indices=(array.address(at),), memory=array.memory, width=width
            )
            self._made[Fetch, func, at], self.places[fetch] = fetch, (func, point)
        return self.make(Part, dtype=func.dtype, operands=(fetch,), position=position)

    def _writes(self, array: Array, results: dict[Point, Expr]) -> Iterable[Write]:
        values = {array.local([self._close(c) for c in at]): value for at, value in results.items()}
        axis = array.unit_axis
        while values:
            at, width = next(iter(values)), 1
            if axis is not None:
                width = math.gcd(array.width(at, self.layout.target.access_bytes), split_constant(at[axis])[1])
                while any(moved(at, axis, k) not in values for k in range(width)):
                    width //= 2
            vector = [values.pop(at if axis is None else moved(at, axis, k)) for k in range(width)]
            inside = self._holds([*self._inside(array, at, width), *self._is_own(array)])
            if not isinstance(inside, Constant) or inside.value:
                operands = (*vector, *([] if isinstance(inside, Constant) else [inside]))
                yield Write(
                    dtype=vector[0].dtype,
                    operands=operands,
                    indices=(array.address(at),),
                    memory=array.memory,
                    width=width,
                )

    def _is_own(self, array: Array) -> list[Index]:
        """Guards that leave out the steps that only warm up, and the lanes that only feed their neighbours."""
        if isinstance(array.memory, SharedTile):
            return []
        phase, layout, wave = self.phase, self.layout, self.layout.target.wave
        guards = [variable(STEP, phase.steps + phase.warm_up) - phase.warm_up]
        guards.append(variable(TURN, layout.turns + layout.warm_up) - layout.warm_up)
        if any(phase.halo):
            lane, position = variable(LANE, wave), variable(POSITION, phase.count + layout.threads + wave)
            guards += [
                lane - phase.halo[0],
                ZERO + (wave - 1 - phase.halo[1]) - lane,
                ZERO + (phase.count - 1) - position,
            ]
        return guards


def fused_product(fold: Fold) -> Apply | None:
    """The product that a float sum adds up, if nothing else in the sum uses it. Each term is then one fma."""
    (term, *_), is_sum = (
        fold.operands,
        fold.combiner.builtin == "add" and fold.dtype in (dtypes.float32, dtypes.float64),
    )
    return term if is_sum and isinstance(term, Apply) and term.function == "mul" else None


def sums_steps_apart(fold: Fold, how: Unrolling) -> bool:
    return fold.combiner.builtin == "add" and fold.dtype.is_float and how.terms > 2
