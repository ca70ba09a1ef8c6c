"""Makes an epilogue of the elementwise kernel that follows a dot, even if that scatters or mixes pairs of columns.

A rotary embedding reads columns j and j + h of every 2h. The dot then becomes two products of half the width, one for
each side of the pairs, so that one thread has both sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Constant, Expr, Load, N, Rewriter
from flydsl.schedule.plans.dot.rewrites import rewritten
from flydsl.sizes import is_dynamic

_GROUP, _WITHIN = "group", "within"


def separate_products(dots: Region) -> list[Region]:
    """A region for each store, if no two of them need the same product."""
    regions = [replace(dots, stores=(store,)) for store in dots.stores]
    counts = [len(region.products) for region in regions]
    return regions if min(counts) > 0 and sum(counts) == len(dots.products) else [dots]


def is_plain(dot: Region) -> bool:
    """Whether it has one result, in rows without gaps."""
    (store, *others), dense = dot.stores, variable(ROW, dot.rows) * dot.cols + variable(COL, dot.cols)
    return not (others or store.valid or store.scatters) and store.offset == dense


def columns_read(dot: Region, exprs: Sequence[Expr]) -> range:
    """The columns of a plain dot's result, among which are all that these expressions load."""
    loads = (e for e in exprs if isinstance(e, Load) and e.buffer is dot.stores[0].buffer)
    columns = [load.offset % dot.cols for load in loads]
    if not columns or any(is_dynamic(*column.bounds) for column in columns):
        return range(dot.cols)
    return range(min(column.least for column in columns), max(column.most for column in columns) + 1)


def narrowed(dot: Region, columns: range) -> Region:
    """A plain dot that computes only these columns."""
    n, col = (variable(name, len(columns)) + columns.start for name in (N, COL))
    offset, value = variable(ROW, dot.rows) * dot.cols + col, _result(dot, n, col, len(columns))
    return Region(_space(dot, len(columns)), (replace(dot.stores[0], offset=offset, value=value),))


def _space(dot: Region, width: int) -> IterationSpace:
    return IterationSpace((*dot.products[0].shape[:2], width), (0, 1), (2,))


def with_follower(dot: Region, follower: Region) -> tuple[Region, range] | None:
    """One region for both, and the columns of the plain dot that it takes.

    `follower` has to have an element for each of a run of columns in each row, in the same order.
    """
    store, rows = dot.stores[0], dot.rows
    loads = [load for load in follower.loads if load.buffer is store.buffer]
    if is_dynamic(follower.cols) or follower.cols % rows or any(s.combine for s in follower.stores):
        return None
    if any(load.inputs for load in loads):
        return None
    starts = [load.offset.evaluate({COL: 0}) for load in loads if all(g.evaluate({COL: 0}) >= 0 for g in load.guards)]
    cols, first, distance = (
        follower.cols // rows,
        min(starts, default=-1),
        max(starts, default=0) - min(starts, default=0),
    )
    if not 0 <= first <= dot.cols - cols or (distance and (cols % (2 * distance) or len(dot.products) > 1)):
        return None
    width = cols // 2 if distance else cols

    run, sides = distance or cols, range(2 if distance else 1)

    def column(group: Index, within: Index, side: int) -> Index:
        return group * (len(sides) * run) + within + side * run

    # The follower's indices simplify best while the two parts of a column's number are variables of their own.
    n, col = variable(N, width), variable(COL, width)
    columns = [column(variable(_GROUP, width // run), variable(_WITHIN, run), side) for side in sides]
    values = {
        variable(ROW, rows) * dot.cols + own + first: _result(
            dot, column(n // run, n % run, side) + first, own + first, width
        )
        for side, own in enumerate(columns)
    }
    stores = [_stores_at(follower, variable(ROW, rows) * cols + own, store.buffer, values) for own in columns]
    if None in stores:
        return None
    both = Region(_space(dot, width), tuple(store for side in stores for store in side or ()))
    return rewritten(both, both.space, Rewriter({}, {_GROUP: col // run, _WITHIN: col % run})), range(
        first, first + cols
    )


def _result(dot: Region, n: Index, col: Index, width: int) -> Expr:
    """What the dot stores, in these of its columns."""
    moved, products = Rewriter({}, {N: n}), dict[Expr, Expr]()
    for product in dot.products:
        (a, b), (batch, m, _, k) = product.operands, product.shape
        products[product] = replace(product, operands=(a, moved.expr(b)), shape=(batch, m, width, k))
    return Rewriter(products, {COL: col}).expr(dot.stores[0].value)


def _stores_at(follower: Region, place: Index, buffer: Buffer, values: dict[Index, Expr]) -> list[Store] | None:
    """The follower's stores for one element. `values` has what `buffer` would hold, by offset."""
    rewriter = Rewriter({}, {COL: place})
    for load in (load for load in follower.loads if load.buffer is buffer):
        if (value := _loaded(load, rewriter, values)) is None:
            return None
        rewriter.done[load] = value
    stores = []
    for store in follower.stores:
        value, *_ = [rewriter.expr(root) for root in store.roots]
        valid = store.valid and rewriter.expr(store.valid)
        stores.append(replace(store, offset=rewriter.index(store.offset), value=value, valid=valid))
    return stores


def _loaded(load: Load, rewriter: Rewriter, values: dict[Index, Expr]) -> Expr | None:
    offset, *guards = map(rewriter.index, load.indices)
    if any(guard.most < 0 for guard in guards):
        return Constant(dtype=load.dtype, value=0)
    return values.get(offset) if all(guard.least >= 0 for guard in guards) else None
