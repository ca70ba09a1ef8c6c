"""Orders a chain's expressions into the steps that a block runs: products, and elementwise passes over tiles."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

from flydsl.schedule.ir.chains import Chain, Moved, TileProduct, TileReduction, held_behind, is_held
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Apply, Call, Expr, K, Load, M, N, Reduced, Rewriter, in_order
from flydsl.schedule.plans.dot.problem import Extents, Operand, Problem
from flydsl.sizes import upper_bound

MAX_COLUMNS, MAX_LOADED_COLUMNS = 256, 320  # longer rows of a product, or of loads, take a loop


class NoOrder(Exception):
    """The chain cannot run in this form; the message says why."""


@dataclass(frozen=True, eq=False)
class StepProblem(Problem):
    """One step as the dots' planners and printers see it. `exprs` are those of a pass, and `product` a product."""

    sizes: Extents
    exprs: Sequence[Expr] = ()
    product: TileProduct | None = None

    @property
    def extents(self) -> Extents:
        return self.sizes

    @cached_property
    def epilogue(self) -> list[Expr]:
        return list(self.exprs)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, *self.bs) if self.product else ()

    @property
    def products(self) -> list[TileProduct]:
        return [self.product] if self.product else []


@dataclass(eq=False)
class Multiply:
    """A comes from memory if it is `streamed`, and else from the tile that an earlier pass kept."""

    product: TileProduct
    problem: StepProblem
    streamed: bool

    @property
    def width(self) -> int:
        return self.product.width

    @property
    def takes(self) -> list[Expr]:
        return [] if self.streamed else [self.product.operands[0]]

    @property
    def gives(self) -> list[Expr]:
        return [self.product]


@dataclass(eq=False)
class Pass:
    """Computes `exprs` from the tiles that it `takes`. It stores and reduces some, and keeps others for later steps."""

    width: int
    stores: list[Store]
    reductions: list[TileReduction]
    kept: list[Expr]
    takes: list[Expr] = field(default_factory=list)
    exprs: list[Expr] = field(default_factory=list)
    problem: StepProblem = field(init=False)

    @property
    def results(self) -> list[Expr]:
        return [*(s.value for s in self.stores), *(e for r in self.reductions for e in r.operands), *self.kept]

    @property
    def gives(self) -> list[Expr]:
        return self.kept

    @property
    def segment(self) -> int:
        """The columns that it reduces together, or 0 for whole rows."""
        return next((r.length for r in self.reductions if r.length < r.width), 0)


Step = Multiply | Pass


@dataclass(eq=False)
class Loop:
    """Takes rows of `width` columns, which no tile holds, one part at a time.

    It carries the reductions of its passes, and the sums of the `totals`: products that have those columns as terms.
    """

    width: int
    steps: list[Step]
    totals: list[Multiply]

    @property
    def body(self) -> list[Step]:
        return [*self.steps, *self.totals]


class Section(NamedTuple):
    """Steps for each tile of rows that have `width` columns. A pass of another width stores a value for each row."""

    width: int
    steps: list[Step]

    @property
    def reductions(self) -> list[TileReduction]:
        return [r for step in self.steps if isinstance(step, Pass) for r in step.reductions]


class Program(NamedTuple):
    """The steps of `head` take whole rows, and run first."""

    head: list[Step | Loop]
    sections: list[Section]

    @property
    def steps(self) -> list[Step]:
        head = (step for each in self.head for step in (each.body if isinstance(each, Loop) else [each]))
        return [*head, *(step for section in self.sections for step in section.steps)]

    @property
    def loops(self) -> list[Loop]:
        return [each for each in self.head if isinstance(each, Loop)]


class _Goal(NamedTuple):
    """Something that a pass has to compute: a store, the terms of a reduction, or a tile to multiply or to move."""

    width: int
    roots: tuple[Expr, ...]
    user: Store | TileReduction | TileProduct | Moved


Streams = Callable[[Operand, bool], bool]  # whether an A comes from memory; the flag says that a loop uses it again


@functools.lru_cache(maxsize=8)
def product_problems(chain: Chain) -> dict[TileProduct, StepProblem]:
    """Each A is in the variables of a plain dot if it needs no other step."""
    (batch, m, _), found = chain.space.shape, {}
    for product in chain.tile_products:
        (left, right), (_, _, n, k) = product.operands, product.shape
        if not held_behind(left):
            left = Rewriter({}, {ROW: variable(BATCH, batch) * m + variable(M, m), COL: variable(K, k)}).expr(left)
        a, b = Operand(left, M, m, k), Operand(right, N, n, k)
        found[product] = _problem(chain, n, k, a, (b,), product=product)
    return found


def _problem(
    chain: Chain, n: int, k: int, a: Operand, bs: tuple[Operand, ...], stores: Sequence[Store] = (), **rest: Any
) -> StepProblem:
    batch, m, _ = chain.space.shape
    region = Region(IterationSpace((batch, m, n), (0, 1), (2,)), tuple(stores))
    return StepProblem(region, upper_bound(batch), upper_bound(m), n, k, a, bs, Extents(batch, m, n, k), **rest)


def last_products(chain: Chain) -> list[TileProduct]:
    """Those that feed no other product, so that a block can take their columns one tile at a time."""
    feeding = set(in_order(product.operands[0] for product in chain.tile_products))
    return [product for product in chain.tile_products if product not in feeding]


def order_steps(chain: Chain, tiled: bool, streams: Streams) -> Program:
    """If it is `tiled`, the last products and all that follows from them are in sections."""
    problems = product_problems(chain)
    ends = set(last_products(chain))
    wide = {p for p in problems if p.width > MAX_COLUMNS and p not in ends}
    streamed = {p for p in problems if not held_behind(p.operands[0]) and streams(problems[p].a, p in wide)}
    goals = [_Goal(width, (store.value,), store) for store, width in zip(chain.stores, chain.widths, strict=True)]
    goals += [_Goal(e.width, e.operands, e) for e in chain.exprs if isinstance(e, TileReduction)]
    goals += [_Goal(p.terms, p.operands[:1], p) for p in problems if p not in streamed]
    goals += [_Goal(e.width, e.operands, e) for e in chain.exprs if _moves_a_result(e)]
    for goal in goals:
        if any(_width_of(e) not in (None, goal.width) for e in held_behind(*goal.roots)):
            raise NoOrder("a value is read along other columns than those of its tile")

    last = ends if tiled else set()
    head: list[_Goal] = []
    parts: list[tuple[set[TileProduct], list[_Goal]]] = []
    for goal in goals:
        if not (mine := last.intersection(in_order(goal.roots))):
            head.append(goal)
            continue
        joined = [part for part in parts if part[0] & mine]
        parts = [part for part in parts if part not in joined]
        parts.append((mine.union(*(p for p, _ in joined)), [*(g for _, each in joined for g in each), goal]))

    def is_looped(goal: _Goal) -> bool:
        is_long = goal.width > MAX_LOADED_COLUMNS or any(p.width == goal.width for p in wide)
        return is_long and ends.isdisjoint(in_order(goal.roots))

    def ordered(goals: Sequence[_Goal]) -> list[Any]:
        steps = _in_turn(chain, goals, lambda p: Multiply(p, problems[p], p in streamed), is_looped)
        return _carrying(chain, list(steps))

    sections = [Section(max(p.width for p in products), ordered(each)) for products, each in parts]
    program = Program(ordered(head), sections)
    if any(total.product in last for loop in program.loops for total in loop.totals):
        raise NoOrder("a dot that sums over a loop has whole rows")
    _check_sections(program, last)
    if len([step for step in program.steps if isinstance(step, Multiply)]) > len(problems):
        raise NoOrder("a dot whose rows are too long for a tile is needed by several loops over them")
    return program


def _moves_a_result(e: Expr) -> TypeGuard[Moved]:
    """Of a pass, and not the accumulators of a product."""
    return isinstance(e, Moved) and not isinstance(e.operands[0], TileProduct)


def _width_of(held: Expr) -> int | None:
    """None for a value of the whole row."""
    if isinstance(held, Reduced) and isinstance(reduction := held.reduction, TileReduction):
        return reduction.width if reduction.length < reduction.width else None
    return held.width if isinstance(held, TileProduct | Moved) else None


def _check_sections(program: Program, last: set[TileProduct]) -> None:
    for section in program.sections:
        for step in section.steps:
            is_row_store = isinstance(step, Pass) and step.width == 1 and not (step.reductions or step.kept)
            tiles = [step.product] if isinstance(step, Multiply) else filter(_width_of, step.takes)
            is_earlier = any(last.isdisjoint(in_order([tile])) for tile in tiles)
            if is_earlier or (step.width != section.width and not is_row_store):
                raise NoOrder("its last dots are mixed with values that have other columns or come from earlier dots")


def _source(held: Expr) -> Expr:
    return held.operands[0] if isinstance(held, Moved) else held


def _in_turn(
    chain: Chain,
    goals: Sequence[_Goal],
    multiply: Callable[[TileProduct], Multiply],
    is_looped: Callable[[_Goal], bool],
) -> Iterator[Step | Loop]:
    """Goals that wait for the same steps share a pass, or a loop. A product comes as late as it can."""
    level: dict[Expr, int] = {}
    for e in chain.exprs:
        waits = isinstance(e, TileProduct | Reduced) or _moves_a_result(e)
        level[e] = max((level[i] for i in e.inputs), default=0) + waits
    batches: dict[tuple[int, int, int, frozenset[TileProduct] | None], list[_Goal]] = defaultdict(list)
    for goal in goals:
        length = goal.user.length if isinstance(goal.user, TileReduction) else goal.width
        if is_looped(goal) and (length < goal.width or isinstance(goal.user, Moved)):
            raise NoOrder(f"a loop over rows of {goal.width:,} columns neither moves them nor reduces their heads")
        products = None if is_looped(goal) else frozenset(_products_behind(chain, [goal]))
        batches[max(level[root] for root in goal.roots), goal.width, length, products].append(goal)

    done: set[Expr] = set()
    for (_, width, _, products), batch in sorted(batches.items(), key=lambda item: item[0][0]):
        waiting = [p for p in _products_behind(chain, batch) if p not in done or products is None]
        steps = list(_batch_steps(width, batch, waiting, multiply))
        if products is None:
            totals = [goal.user for goal in batch if isinstance(goal.user, TileProduct)]
            done.update(totals)
            yield Loop(width, steps, list(map(multiply, totals)))
        else:
            done.update(waiting)
            yield from steps


def _products_behind(chain: Chain, goals: Sequence[_Goal]) -> list[TileProduct]:
    held = set(map(_source, held_behind(*(root for goal in goals for root in goal.roots))))
    return [product for product in chain.tile_products if product in held]


def _batch_steps(
    width: int, batch: Sequence[_Goal], waiting: Sequence[TileProduct], multiply: Callable[[TileProduct], Multiply]
) -> Iterator[Step]:
    for count, product in enumerate(waiting, 1):
        yield multiply(product)
        # While the next product runs, what has been found so far waits in as few registers as it can.
        kept = _so_far([root for goal in batch for root in goal.roots], waiting[count:]) if waiting[count:] else []
        if kept := [e for e in kept if not is_held(e) and not isinstance(e, Call)]:
            yield Pass(width, [], [], kept)
    stores = [goal.user for goal in batch if isinstance(goal.user, Store)]
    reductions = [goal.user for goal in batch if isinstance(goal.user, TileReduction)]
    tiles = (goal.roots[0] for goal in batch if isinstance(goal.user, TileProduct | Moved))
    yield Pass(width, stores, reductions, list(dict.fromkeys(tiles)))


def _so_far(roots: Sequence[Expr], missing: Sequence[TileProduct]) -> list[Expr]:
    """The tiles that the roots need, computed as far as they can be without the missing products."""
    waits: set[Expr] = set(missing)
    from_tiles: set[Expr] = set()
    for e in (*held_behind(*roots), *(exprs := in_order(roots, is_held))):
        inputs = [_source(e)] if is_held(e) else e.inputs
        if waits.intersection(inputs):
            waits.add(e)
        elif COL in e.free and (is_held(e) or from_tiles.intersection(inputs)):
            from_tiles.add(e)
    found = (e for e in (*roots, *(i for each in exprs if each in waits for i in each.inputs)) if e in from_tiles)
    return list(dict.fromkeys(map(_before_widening, found)))


def _before_widening(e: Expr) -> Expr:
    is_cast = isinstance(e, Apply) and e.function == "cast"
    return e.operands[0] if is_cast and e.operands[0].dtype.bits < e.dtype.bits else e


def _carrying(chain: Chain, steps: list[Any]) -> list[Any]:
    """Completes the passes. What one has computed from whole tiles, a later one takes over, but not out of a loop."""
    for loop in (step for step in steps if isinstance(step, Loop)):
        _carrying(chain, loop.steps)
    made: dict[Expr, Pass] = {}
    passes = [step for step in steps if isinstance(step, Pass)]

    def is_known(e: Expr) -> bool:
        return e in made or is_held(e)

    for step in passes:
        step.exprs = in_order(step.results, is_known)
        inputs = dict.fromkeys(itertools.chain(step.results, *(e.inputs for e in step.exprs)))
        step.takes = [e for e in inputs if is_known(e)]
        for e in step.takes:
            if e in made and e not in made[e].kept:
                made[e].kept.append(e)
        from_tiles = {e for e in step.takes if COL in e.free}
        for e in step.exprs:
            if {ROW, COL} <= e.free and (isinstance(e, Load) or from_tiles.intersection(e.inputs)):
                from_tiles.add(e)
                made |= {} if isinstance(e, Call) else {e: step}
    first = next(iter(product_problems(chain).values()))
    for step in passes:
        step.problem = _problem(chain, step.width, 1, first.a, (), step.stores, exprs=step.exprs)
    return steps
