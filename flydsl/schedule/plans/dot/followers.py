"""Makes an epilogue of the elementwise kernel that follows a dot, even if that scatters or mixes pairs of columns.

A rotary embedding reads columns j and j + h of every 2h. The dot then becomes two products of half the width, one for
each side of the pairs, so that one thread has both sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flydsl.schedule.fusion.splitting import rewritten
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Constant, Expr, Load, N, Rewriter
from flydsl.sizes import is_dynamic

_GROUP, _WITHIN = "group", "within"


@dataclass(frozen=True)
class Columns:
    """A dot whose one result is these `columns` of the matrix in `buffer`, whose rows are `pitch` elements long."""

    dot: Region
    buffer: Buffer
    pitch: int
    columns: range

    @staticmethod
    def of(dot: Region) -> Columns | None:
        store, *others = dot.stores
        if others or store.valid or store.scatters or is_dynamic(store.buffer.size):
            return None
        pitch = store.buffer.size // dot.rows
        start = store.offset - variable(ROW, dot.rows) * pitch - variable(COL, dot.cols)
        columns = range(start.constant, start.constant + dot.cols)
        return None if start.terms or columns.stop > pitch else Columns(dot, store.buffer, pitch, columns)

    def read_by(self, exprs: Sequence[Expr]) -> range:
        """Those of its columns among which are all that these expressions load."""
        read = [e.offset % self.pitch for e in exprs if isinstance(e, Load) and e.buffer is self.buffer]
        if not read or any(is_dynamic(*column.bounds) for column in read):
            return self.columns
        first, last = min(column.least for column in read), max(column.most for column in read)
        return range(max(first, self.columns.start), min(last + 1, self.columns.stop))

    def narrowed(self, columns: range) -> Region:
        """The dot for only some of its columns."""
        n, col = (variable(name, len(columns)) + columns.start for name in (N, COL))
        store = replace(self.dot.stores[0], offset=self._offset(col), value=self._value(n, col, len(columns)))
        return Region(self._space(len(columns)), (store,))

    def with_follower(self, follower: Region) -> Region | None:
        """One region for both.

        `follower` has to have an element for each of a run of columns in each row, in the same order.
        """
        rows, loads = self.dot.rows, [load for load in follower.loads if load.buffer is self.buffer]
        if is_dynamic(follower.cols) or follower.cols % rows or any(store.combine for store in follower.stores):
            return None
        if any(load.inputs for load in loads):
            return None
        at_start = [[index.evaluate({COL: 0}) for index in load.indices] for load in loads]
        starts = sorted(offset for offset, *guards in at_start if min(guards, default=0) >= 0)
        cols = follower.cols // rows
        if not starts or not self.columns.start <= (first := starts[0]) <= self.columns.stop - cols:
            return None
        if (distance := starts[-1] - first) and (cols % (2 * distance) or len(self.dot.products) > 1):
            return None
        run, sides = distance or cols, range(2 if distance else 1)
        width = cols // len(sides)

        def column(group: Index, within: Index, side: int) -> Index:
            return group * (len(sides) * run) + within + side * run

        # The follower's indices simplify best while the two parts of a column's number are variables of their own.
        n, col = variable(N, width), variable(COL, width)
        own = [column(variable(_GROUP, width // run), variable(_WITHIN, run), side) for side in sides]
        values = {
            self._offset(own[side] + first): self._value(
                column(n // run, n % run, side) + first, own[side] + first, width
            )
            for side in sides
        }
        stores = [_stores_at(follower, variable(ROW, rows) * cols + each, self.buffer, values) for each in own]
        if None in stores:
            return None
        both = Region(self._space(width), tuple(store for side in stores for store in side or ()))
        merged = Rewriter({}, {_GROUP: col // run, _WITHIN: col % run})
        return rewritten(both, both.space, merged)

    def _space(self, width: int) -> IterationSpace:
        return IterationSpace((*self.dot.products[0].shape[:2], width), (0, 1), (2,))

    def _offset(self, column: Index) -> Index:
        return variable(ROW, self.dot.rows) * self.pitch + column

    def _value(self, n: Index, col: Index, width: int) -> Expr:
        """What the dot stores in a column of the matrix, given in the variables of B and in those of the result."""
        moved, products = Rewriter({}, {N: n - self.columns.start}), dict[Expr, Expr]()
        for product in self.dot.products:
            (a, b), (batch, m, _, k) = product.operands, product.shape
            products[product] = replace(product, operands=(a, moved.expr(b)), shape=(batch, m, width, k))
        return Rewriter(products, {COL: col - self.columns.start}).expr(self.dot.stores[0].value)


def _stores_at(follower: Region, place: Index, buffer: Buffer, values: dict[Index, Expr]) -> list[Store] | None:
    """The follower's stores for one element. `values` has what `buffer` would hold, by offset."""
    known, rewriter = dict[Expr, Expr](), Rewriter({}, {COL: place})
    for load in (load for load in follower.loads if load.buffer is buffer):
        offset, *guards = map(rewriter.index, load.indices)
        if any(guard.most < 0 for guard in guards):
            known[load] = Constant(dtype=load.dtype, value=0)
        elif offset in values and all(guard.least >= 0 for guard in guards):
            known[load] = values[offset]
        else:
            return None
    return list(rewritten(follower, follower.space, Rewriter(known, {COL: place})).stores)
