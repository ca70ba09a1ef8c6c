"""The tile program of a loop: it lays out the body's values, builds them, and orders a thread's statements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from flydsl import dtypes
from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.loop_nodes import with_axis, without_axis
from flydsl.graph.passes.partition import POINTWISE
from flydsl.schedule.fusion.cost import SECTOR_BYTES
from flydsl.schedule.ir.buffers import Buffer, slowest_first
from flydsl.schedule.ir.index import ZERO, Index, ramp, variable
from flydsl.schedule.ir.recurrence import Recurrence
from flydsl.schedule.ir.scalar import Expr, Part, in_order
from flydsl.schedule.ir.tiles import Barrier, Carried, Fetch, Loop, SharedTile, Statement, TileProgram
from flydsl.schedule.plans.loop.block import Block, through_view
from flydsl.schedule.plans.loop.dots import MatrixDot, VectorDot, dot_of, loop_order
from flydsl.schedule.plans.loop.grid import Grid
from flydsl.schedule.plans.loop.layouts import OF_STATE, Coordinates, Layout, in_memory_order
from flydsl.schedule.plans.loop.memory import allocate, take_from, with_barriers
from flydsl.schedule.plans.loop.pressure import most_registers
from flydsl.schedule.plans.loop.records import StateLoop
from flydsl.schedule.plans.loop.reductions import Reduce, Scan
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

LARGEST_HELD_INPUT = 128  # elements for each thread; a larger input is read from memory wherever it is needed

Anchor = MatrixDot | VectorDot | Reduce | Scan
Time = tuple[int, int]  # the number of the last dot before something, and the trips through shared memory since
NEVER_CHANGES: Time = (-1, 0)


def tile_program(region: Recurrence, grid: Grid, plan: StateLoop, target: Target) -> TileProgram:
    assert plan.threads
    return _Program(region, Block(region, grid, plan.threads, target), bool(plan.prefetch)).build()


class _Program:
    def __init__(self, region: Recurrence, block: Block, prefetch: bool) -> None:
        self.region, self.block, self.prefetch, self.counter = region, block, prefetch, block.counter
        self.outputs = [output.value for output in block.body.outputs]
        self.times: dict[Expr, Time] = {}
        self.dots: list[list[Expr]] = []

    def build(self) -> TileProgram:
        block, count = self.block, len(self.block.state)
        anchors = self._lay_out()
        held = [(value, point) for value in block.state for point in block.layouts[value].points]
        carried = [Carried(dtype=value.dtype, counter=self.counter.name) for value, _ in held]
        for (value, point), each in zip(held, carried, strict=True):
            block.registers.setdefault(value, {})[point] = each
        initial = [block.first(value, point) for value, point in held]
        tasks = [self._compute(node, anchor) for node, anchor in anchors.items()]
        following = [block.evaluate(self.outputs[block.state.index(value)], *point) for value, point in held]
        tasks += [following, *(self._stack(x) for x in self.region.node.results[count:] if x in self.region.views)]
        loop = Loop(dtype=dtypes.bool_, counter=self.counter, carried=carried, initial=initial, following=following)
        last = self._last_state(loop) if count else []

        tasks += block.fills.values()
        block.accesses.join(
            set(_with_inner_loops(in_order([*initial, *last, *(root for task in tasks for root in task)])))
        )
        statements = _in_order(sorted(tasks, key=self._time_of_task), carried)
        variables = tuple(block.grid.variables)
        if count:
            body, lives = self._around(loop, statements, last)
        else:
            (body, lives), variables = with_barriers(statements, repeats=False), (*variables, self.counter)
        blocks = math.prod(v.extent for v in variables)
        return TileProgram(blocks, block.threads, variables, allocate(lives), body, most_registers(body))

    # Layouts

    def _lay_out(self) -> dict[Node, Anchor]:
        """They spread forwards from loads and dots. The state takes that in which its next value comes."""
        block, inputs = self.block, {}
        for value in block.slices:
            if not is_dynamic(*value.shape) and math.prod(value.shape) <= LARGEST_HELD_INPUT * block.threads:
                inputs[value] = block.layout_for_loads(value)
        self._spread(inputs)
        for value, following in zip(block.state, self.outputs, strict=False):
            inputs[value] = replace(block.layouts.get(following) or block.layout_for_loads(value), rank=OF_STATE)
        return self._spread(inputs)

    def _spread(self, inputs: dict[Value, Layout]) -> dict[Node, Anchor]:
        block, anchors = self.block, dict[Node, Anchor]()
        block.layouts = dict(inputs)
        for node in block.body.nodes:
            known = [block.layouts[x] for x in node.operands if x in block.layouts]
            layout = None
            if node.op in ("dot", "reduce", "scan"):
                anchors[node] = {"dot": dot_of, "reduce": Reduce, "scan": Scan}[node.op](block, node)
                layout = anchors[node].layout
            elif known and node.op in POINTWISE:
                layout = max(known, key=lambda each: each.rank)
            elif known:
                layout = through_view(known[0], node.results[0])
            block.layouts |= dict.fromkeys(node.results, layout) if layout else {}
        return anchors

    # Expressions

    def _compute(self, node: Node, anchor: Anchor) -> list[Expr]:
        """Dots run in the order in which the body has them."""
        if isinstance(anchor, Reduce | Scan):
            states = anchor.build()
            for k, value in enumerate(node.results):
                self.block.registers[value] = {point: state[k] for point, state in states.items()}
            return [part for state in states.values() for part in state]
        sums = anchor.build()
        self.block.registers[node.results[0]] = {point: sums[point.at] for point in anchor.layout.points}
        self.dots.append(anchor.order)
        self.times |= dict.fromkeys(anchor.order, (len(self.dots), 0))
        return anchor.order

    def _stack(self, result: Value) -> list[Expr]:
        """Stores a step's `y`: from its own registers if those give whole sectors, and else through shared memory."""
        block, view, y = self.block, self.region.views[result], self.outputs[result.position]
        axis, whole = block.node.attrs["stacked"][result.position - len(block.state)], block.whole[y]

        def offset(at: Coordinates) -> Index:
            return view.offset(with_axis(block.grid.placed(whole, at), axis, block.position))

        layout = rows = in_memory_order(block.shape(y), slowest_first(without_axis(view.strides, axis)), block.threads)
        if own := block.layouts.get(y):
            wanted = min(rows.run(offset, block.target.wave), SECTOR_BYTES // y.dtype.itemsize)
            if own.run(offset, block.target.wave) >= wanted:
                layout = own
            elif (fastest := rows.fastest_axis()) is not None:
                base, locate = block.behind_views(y)
                moves = locate(tuple(variable("along", 2) if k == fastest else ZERO for k in range(len(y.shape))))
                block.tile_of(base, next((k for k, c in enumerate(moves) if c.terms), None))
        writers = layout.writers(block.threads) + block.grid.writers(whole)
        return block.accesses.writes(
            view.buffer, [(offset(p.at), p.guards + writers, block.evaluate(y, *p)) for p in layout.points]
        )

    def _last_state(self, loop: Loop) -> list[Expr]:
        block, writes, first = self.block, [], 0
        for value, result in zip(block.state, self.region.node.results, strict=False):
            layout, whole = block.layouts[value], block.whole[value]
            if view := self.region.views.get(result):
                writers = layout.writers(block.threads) + block.grid.writers(whole)
                elements = [
                    (
                        view.offset(block.grid.placed(whole, at)),
                        guards + writers,
                        Part(dtype=value.dtype, operands=(loop,), position=k),
                    )
                    for k, (at, guards) in enumerate(layout.points, first)
                ]
                writes += block.accesses.writes(view.buffer, elements)
            first += len(layout.points)
        return writes

    # Order

    def _time_of_task(self, roots: Sequence[Expr]) -> Time:
        """All but dots run as early as they can, so that one barrier serves many tiles."""
        for expr in in_order(roots, self.times.__contains__):
            time = max((self.times[each] for each in expr.inputs), default=NEVER_CHANGES)
            if isinstance(expr, Fetch) and isinstance(expr.memory, SharedTile):
                dot, trips = self._time_of_task(self.block.fills[expr.memory])
                time = max(time, (dot, trips + 1), (0, 0))
            self.times[expr] = max(time, (0, 0)) if self.counter.name in expr.free else time
        return max((self.times[root] for root in roots), default=NEVER_CHANGES)

    def _around(
        self, loop: Loop, statements: Sequence[Expr], last: Sequence[Expr]
    ) -> tuple[list[Statement], dict[SharedTile, set[int]]]:
        """Puts what changes into the loop, and the rest before it. Tiles that are filled there stay for good."""
        fixed = {expr for expr in statements if self._time_of_task([expr]) == NEVER_CHANGES}
        before, inside = [e for e in statements if e in fixed], [e for e in statements if e not in fixed]
        inside = self._with_prefetch(loop, inside) if self.prefetch else inside
        loop.body, lives = with_barriers(inside, repeats=True)
        kept = [tile for tile, writes in self.block.fills.items() if fixed.issuperset(writes)]
        always = set(range(len(loop.body)))
        done = {*before, loop}
        start: list[Statement] = [*before, *in_order(loop.initial, done.__contains__)]
        start += [Barrier(), loop] if kept else [loop]
        return [*start, *in_order(last, set(start).__contains__)], lives | dict.fromkeys(kept, always)

    def _with_prefetch(self, loop: Loop, inside: list[Expr]) -> list[Expr]:
        """The loop carries each load's registers, which take the next step's elements as soon as they are free."""
        name, last = self.counter.name, self.counter.extent - 1
        ahead = ramp(variable(name, self.counter.extent) * -1 + (last - 1)) * -1 + last
        held: dict[Expr, Carried] = {}
        for expr in inside:
            is_load = isinstance(expr, Fetch) and isinstance(expr.memory, Buffer) and upper_bound(last) > 0
            if is_load and not any(v.source for e in (expr, *expr.operands) for v in e.indices[0].variables):
                held[expr] = Carried(dtype=expr.dtype, counter=name)
        parts = {e: e.operands[0] for e in inside if isinstance(e, Part) and e.operands[0] in held}
        end = {parts[part]: k for k, e in enumerate(inside) for part in (e, *e.inputs) if part in parts}
        after: dict[int, list[Expr]] = {}
        for load, carried in held.items():
            first, following = (_at_step(load, name, step) for step in (ZERO, ahead))
            loop.carried.append(carried)
            loop.initial.append(first)
            loop.following.append(following)
            after.setdefault(end[load], []).extend(
                (*(e for e in following.operands if e not in load.operands), following)
            )
        for part, load in parts.items():
            take_from(part, held[load], part.position)
        return [each for k, expr in enumerate(inside) for each in (expr, *after.get(k, ())) if each not in held]


def _at_step(expr: Expr, name: str, step: Index) -> Expr:
    if name not in expr.free:
        return expr
    indices = tuple(index.substitute(lambda v: step if v.name == name else None) for index in expr.indices)
    return replace(expr, operands=tuple(_at_step(e, name, step) for e in expr.operands), indices=indices)


def _with_inner_loops(exprs: Iterable[Expr]) -> list[Expr]:
    return [each for expr in exprs for each in (expr, *(loop_order(expr) if isinstance(expr, Loop) else ()))]


def _in_order(tasks: Iterable[Sequence[Expr]], given: Iterable[Expr]) -> list[Expr]:
    done = set(given)
    statements: list[Expr] = []
    for task in tasks:
        for expr in in_order(task, done.__contains__):
            if isinstance(expr, Loop):
                expr.body = [*loop_order(expr)]
            statements.append(expr)
            done.add(expr)
    return statements
