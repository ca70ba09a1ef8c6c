"""Reductions and scans of a tile: first over a thread's own registers, then across the lanes of a wave."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from flydsl.graph.ir.core import Combiner, Node
from flydsl.schedule.ir.guards import Guards, together, within
from flydsl.schedule.ir.index import Index, unflatten
from flydsl.schedule.ir.recurrence import Butterfly
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.ir.tiles import Shuffle
from flydsl.schedule.plans.loop.block import Block
from flydsl.schedule.plans.loop.layouts import OF_REDUCTION, Layout, Point, bits_in, log2, number, spread, vector_width

State = tuple[Expr, ...]
Rows = dict[Point, list[Point]]  # for each result that a thread has a share in, its elements


class _Combining:
    def __init__(self, block: Block, node: Node) -> None:
        self.block, self.node = block, node
        self.combiner: Combiner = node.attrs["combiner"]
        self.identity = tuple(
            block.number(n, x.dtype) for n, x in zip(self.combiner.identity, node.operands, strict=True)
        )

    def _element(self, point: Point, known: Guards) -> State:
        """The identity where there is none, unless `known` rules that out anyway."""
        values = tuple(self.block.evaluate(x, *point) for x in self.node.operands)
        return self._or_identity(tuple(guard for guard in point.guards if guard not in known), values)

    def _or_identity(self, guards: Guards, state: State) -> State:
        return tuple(self.block.select(guards, x, other) for x, other in zip(state, self.identity, strict=True))

    def _combined(self, left: State, right: State) -> State:
        body = self.combiner.body
        known = dict(zip(body.inputs, (*left, *right), strict=True))
        for node in (node for node in body.nodes if node.op != "input"):
            (result,), operands = node.results, (known[x] for x in node.operands)
            if node.op == "constant":
                known[result] = self.block.number(node.attrs["value"], result.dtype)
            else:
                known[result] = self.block.apply(node.attrs["function"], *operands, dtype=result.dtype)
        return tuple(known[output.value] for output in body.outputs)

    def _own_rows(self, axes: Sequence[int], *, in_runs: bool, is_shared: bool = True) -> tuple[Rows, int]:
        """Gives each row to neighbouring lanes, and returns how many. They take one run each, or vectors in turn."""
        shape, threads = self.block.shape(self.node.operands[0]), self.block.threads
        kept, extents = [n for axis, n in enumerate(shape) if axis not in axes], [shape[axis] for axis in axes]
        length = math.prod(extents)
        bits = (
            min(log2(self.block.target.wave), log2(length), max(log2(threads) - log2(math.prod(kept)), 0)) * is_shared
        )
        each = -(-length >> bits)
        width = each if in_runs else vector_width(extents[-1] if extents else 1, each)
        along = [
            (number(range(bits)) + first) * width + e
            for first in range(0, -(-length // width), 1 << bits)
            for e in range(width)
        ]
        rows: Rows = {}
        for row in Layout.of(spread(kept, range(len(kept)), range(bits, log2(threads))), kept, OF_REDUCTION).points:
            rows[row] = []
            for position, inside in ((c, within(c, 0, length)) for c in along):
                if inside is not None:
                    others, reduced = iter(row.at), iter(unflatten(position, extents))
                    at = tuple(next(reduced) if axis in axes else next(others) for axis in range(len(shape)))
                    rows[row].append(Point(at, together(row.guards, inside) or ()))
        return rows, bits


class Reduce(_Combining):
    """In its operand's layout if that keeps each row in one wave."""

    def __init__(self, block: Block, node: Node) -> None:
        super().__init__(block, node)
        layouts = [block.layouts[x] for x in node.operands if x in block.layouts and self.combiner.commutative]
        found = self._rows_of(max(layouts, key=lambda layout: layout.rank)) if layouts else None
        if found is None:
            rows, bits = self._own_rows(node.attrs["axes"], in_runs=False, is_shared=self.combiner.commutative)
            found = rows, set(range(bits))
        self.rows, self.lanes = found
        self.layout = Layout(tuple(self.rows), OF_REDUCTION)

    def _rows_of(self, layout: Layout) -> tuple[Rows, set[int]] | None:
        axes, shape = self.node.attrs["axes"], self.node.operands[0].shape
        across = bits_in(point.at[axis] for point in layout.points for axis in axes)
        rows: Rows = defaultdict(list)
        for point in layout.points:
            at = tuple(c for axis, c in enumerate(point.at) if axis not in axes)
            own = [guard for guard in point.guards if not bits_in([guard]) <= across]
            if bits_in([*at, *own]) & across:
                return None
            rows[Point(at, tuple(own))].append(point)
        length = math.prod(shape[axis] for axis in axes)
        is_whole = len({row.at for row in rows}) == len(rows) and all(
            len(row) << len(across) >= length for row in rows.values()
        )
        return (rows, across) if is_whole and across <= set(range(log2(self.block.target.wave))) else None

    def build(self) -> dict[Point, State]:
        results = {}
        for row, points in self.rows.items():
            states = [self._element(point, row.guards) for point in points] + [self.identity] * (
                not self.combiner.builtin
            )
            while len(states) > 1:
                states = [self._combined(*pair) for pair in zip(states[::2], states[1::2], strict=False)] + states[
                    len(states) & ~1 :
                ]
            (total,) = states
            for bit in sorted(self.lanes):
                other = tuple(Butterfly(dtype=x.dtype, operands=(x,), mask=1 << bit) for x in total)
                total = self._combined(total, other) if self.combiner.builtin else self._in_order(bit, total, other)
            results[row] = total
        return results

    def _in_order(self, bit: int, mine: State, other: State) -> State:
        """Both lanes take the same operands in the same order, so that they end with the same bits."""
        is_upper = (number([bit]) - 1,)
        left, right = (
            tuple(map(self.block.select, [is_upper] * len(a), a, b)) for a, b in ((other, mine), (mine, other))
        )
        return self._combined(left, right)


class Scan(_Combining):
    def __init__(self, block: Block, node: Node) -> None:
        super().__init__(block, node)
        self.rows, self.bits = self._own_rows([node.attrs["axis"]], in_runs=True)
        self.layout = Layout(tuple(point for points in self.rows.values() for point in points), OF_REDUCTION)

    def build(self) -> dict[Point, State]:
        results, lane = {}, number(range(self.bits))
        for row, points in self.rows.items():
            running = [self.identity]
            for point in points:
                running.append(self._combined(running[-1], self._element(point, row.guards)))
            total = running[-1]
            for distance in (1 << bit for bit in range(self.bits)):
                total = self._combined(self._from_below(total, lane, distance), total)
            before = self._from_below(total, lane, 1) if self.bits else None
            for point, own in zip(points, running if self.node.attrs["exclusive"] else running[1:], strict=False):
                results[point] = self._combined(before, own) if before else own
        return results

    def _from_below(self, state: State, lane: Index, distance: int) -> State:
        moved = tuple(Shuffle(dtype=x.dtype, operands=(x,), distance=-distance) for x in state)
        return self._or_identity((lane - distance,), moved)
