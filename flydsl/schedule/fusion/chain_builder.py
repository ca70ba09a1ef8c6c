"""Builds a group of values as a chain, in which the result of a dot or of a row reduction may feed another one."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from flydsl import dtypes
from flydsl.graph.ir.core import Value
from flydsl.schedule.fusion.builder import MAX_UNROLLED_TERMS, BufferView, Builder, Building, Coordinates, Unfusable
from flydsl.schedule.fusion.columns import plain_dots, written, written_size
from flydsl.schedule.ir.buffers import slowest_first
from flydsl.schedule.ir.chains import Chain, Moved, TileProduct, TileReduction, held_behind
from flydsl.schedule.ir.guards import Guards, in_bounds
from flydsl.schedule.ir.index import Index, Variable, divide, recombine, reshape, unflatten, variable
from flydsl.schedule.ir.region import IterationSpace, Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Expr, Holds, K, N, Reduced
from flydsl.sizes import Extent, is_dynamic, lower_bound, upper_bound

MAX_HELD_TERMS = 512  # with longer rows of an operand or of sums in registers, a block has too few to multiply fast
MAX_REDUCED = 2048  # likewise, for a row of a dot's results in a block or a cluster
_MEMBERS = ("dot", "reduce", "scatter")  # the anchors that a chain can have
_KEEP_AXES = ("elementwise", "iterate", "custom", "concat", "slice")

ViewOf = Callable[[Value], BufferView | None]


def may_chain(anchors: Sequence[Value]) -> bool:
    """A quick test of a group's anchors."""
    is_known = all(value.node.op in _MEMBERS and not value.node.attrs.get("holes") for value in anchors)
    return is_known and bool(plain_dots(anchors))


def build_chain(dots: Sequence[Value], stored: Sequence[tuple[Value, BufferView]], view_of: ViewOf) -> Chain:
    """Its rows are those of the first dot's first operand, or failing that of its second."""
    problem = ""
    for side in (1, 2):
        try:
            builder = ChainBuilder(dots[0].shape[0] * dots[0].shape[side], view_of)
            for value, view in sorted(stored, key=lambda pair: upper_bound(written_size(pair[0]))):
                builder.store(value, view)
            return builder.chain()
        except Unfusable as error:
            problem = problem or str(error)
    raise Unfusable(problem)


def _of_columns(guards: Guards) -> Guards:
    return tuple(guard for guard in guards if all(v.name == COL for v in guard.variables))


class ChainBuilder(Builder):
    """Give it the narrowest results first. If they cut a dot into products, a wider result is stored in those parts."""

    def __init__(self, rows: Extent, view_of: ViewOf) -> None:
        if lower_bound(rows) < 2 and not is_dynamic(rows):
            raise Unfusable("a chain needs several rows")
        super().__init__(IterationSpace((rows, 1), (0,), (1,)), view_of, bounded=True)
        self._rows, self._row = rows, variable(ROW, rows)
        self._widths: list[int] = []
        self._edges: dict[int, set[int]] = defaultdict(set)  # where rows of each length have been cut into products
        self._segments: dict[int, int] = {}  # for each count of results in a row, the columns that each one reduces

    def chain(self) -> Chain:
        products = Chain(self.space, tuple(self.stores), ()).tile_products
        shapes = {product.shape[:2] for product in products if product.shape[0] != 1} or {(1, self._rows)}
        if len(shapes) > 1 or not products:
            raise Unfusable("the dots of a chain have the same batch, or none")
        space = IterationSpace((*shapes.pop(), max(self._widths)), (0, 1), (2,))
        return Chain(space, tuple(self.stores), tuple(self._widths))

    def store(self, value: Value, view: BufferView) -> None:
        """Adds the stores of `value`, or of its updates if it is a scatter, with the chain's rows."""
        size = written_size(value)
        if is_dynamic(width := size // self._rows) or width * self._rows != size or not width:
            raise Unfusable(f"{value.name} has other rows than the kernel's dots")
        for start, stop in itertools.pairwise(sorted({0, *self._edges[width], width})):
            try:
                self._store(value, view, width, variable(COL, stop - start) + start)
                self._widths.append(stop - start)
            except Unfusable:
                if value.node.op == "scatter" or not (length := self._segments.get(width)):
                    raise
                run, within = divide(variable(COL, width * length), length)
                self._store(value, view, width, run, self.make(Holds, dtype=dtypes.bool_, indices=(within * -1,)))
                self._widths.append(width * length)
                return

    def _store(self, value: Value, view: BufferView, width: int, col: Index, valid: Expr | None = None) -> None:
        is_scatter, problem = value.node.op == "scatter", ""
        for at in self._coordinates(written(value), width, col, () if is_scatter else view.strides):
            try:
                if is_scatter:
                    self.scatter(value, view, at)
                else:
                    expr = self._run(self._compute(value, at, ()))
                    self.stores.append(Store(view.buffer, view.offset(at), expr, "element", valid=valid))
            except Unfusable as error:
                problem = problem or str(error)
                continue
            if held_behind(*self.stores[-1].roots[1:]):
                raise Unfusable(f"the indices of {value.name} come from the kernel's own results")
            return
        raise Unfusable(problem)

    def _coordinates(self, value: Value, width: int, col: Index, strides: Sequence[int]) -> Iterator[Coordinates]:
        """With its axes in their own order, in that of its memory, and in that before a transposition."""
        yield reshape((self._row, col), (self._rows, width), value.shape)
        plain = tuple(range(len(value.shape)))
        for order in dict.fromkeys([slowest_first(strides) or plain, self._order_behind(value) or plain]):
            if order != plain:
                yield unflatten(self._row * width + col, value.shape, order)

    def _order_behind(self, value: Value) -> tuple[int, ...] | None:
        """The axes as the nearest transposition behind the value takes them, slowest first."""
        found = [value]
        for each in found:
            if each.node.op == "transpose":
                return tuple(each.node.attrs["axes"].index(axis) for axis in range(len(each.shape)))
            if each.node.op in _KEEP_AXES:
                found += [x for x in each.node.operands if x not in found and self.view_of(x) is None]
        return None

    def _dot(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        for first, second in ((0, 1), (1, 0)):
            a, b = value.node.operands[first], value.node.operands[second]
            (batches, m, k), n, column = a.shape, b.shape[1], at[1 + second]
            is_own_row = batches * m == self._rows and recombine(at[0] * m + at[1 + first]) == self._row
            if is_own_row and all(v.name == COL for v in column.variables):
                break
        else:
            raise Unfusable(f"{value.name} is read at other rows than the kernel's")
        if is_dynamic(n, k):
            raise Unfusable(f"the rows of {value.name} have a dynamic length")
        left = yield a, (*unflatten(self._row, (batches, m)), variable(COL, k)), ()
        if min(k, n) > MAX_HELD_TERMS and held_behind(left):
            raise Unfusable(
                f"an operand of {value.name} and its result both have rows that are too long for the registers"
            )

        own = _of_columns(guards)
        width = column.variables[0].extent if column.variables else 1
        taken, count, column = _window(column, own, width, n)
        if taken == variable(N, count) + taken.constant and count < n:
            self._edges[n] |= {taken.constant, taken.constant + count}
        right = yield b, (variable(BATCH, batches), taken, variable(K, k)), ()
        if held_behind(right):
            raise Unfusable(f"both operands of {value.name} have to be complete before the product starts")
        options = {"shape": (batches, m, count, k), "tf32": value.node.attrs["tf32"]}
        product = self.make(TileProduct, dtype=value.dtype, operands=(left, right), **options)
        if column == variable(COL, count):
            return product
        return self.make(Moved, dtype=value.dtype, operands=(product,), indices=(column, *own), width=width)

    def _slice(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        """What a rotation reads at other columns of a head is computed once, at its own columns, and then moved."""
        (x,), attrs = value.node.operands, value.node.attrs
        *others, last = (c * step + start for c, start, step in zip(at, attrs["starts"], attrs["steps"], strict=True))
        size, variables = x.shape[-1], last.variables
        is_along_row = [v.name for v in variables] == [COL] and not is_dynamic(size) and variables[0].extent % size == 0
        if is_along_row and self.view_of(x) is None:
            col = variable(COL, width := variables[0].extent)
            own, by_head = (*others, col % size), variable("head", width // size) * size + variable("within", size)
            heads = (c.substitute(lambda v: by_head if v.name == COL else None) for c in others)
            if in_bounds(own, x.shape) == () and all(v.name != "within" for c in heads for v in c.variables):
                with contextlib.suppress(Unfusable):
                    (expr,) = self._run(self._all([x], own, ()))
                    if last == own[-1]:
                        return expr
                    if any(COL in e.free for e in held_behind(expr)):
                        indices = col - own[-1] + last, *_of_columns(guards)
                        return self.make(Moved, dtype=x.dtype, operands=(expr,), indices=indices, width=width)
        return (yield from super()._slice(value, at, guards))

    def _reduce(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        node, row = value.node, self._row
        axes, combiner, shape = node.attrs["axes"], node.attrs["combiner"], node.operands[0].shape
        length, size = math.prod(shape[axis] for axis in axes), math.prod(shape)
        if not is_dynamic(length) and length <= MAX_UNROLLED_TERMS and combiner.builtin and size != self._rows * length:
            return (yield from self._unrolled(value, at, guards))
        if is_dynamic(length, width := size // self._rows) or width * self._rows != size or width % length:
            raise Unfusable(f"{value.name} reduces along other axes than the kernel's rows")
        run, within = divide(variable(COL, width), length)
        self._segments[width // length] = length
        if not any(at == each for each in self._results_at(value, row * (width // length) + run)):
            raise Unfusable(f"{value.name} is read at other rows than the kernel's")
        kept, reduced = iter(at), iter(unflatten(within, [shape[axis] for axis in axes]))
        inner = tuple(next(reduced) if axis in axes else next(kept) for axis in range(len(shape)))
        operands = yield from self._all(node.operands, inner, ())
        if not combiner.commutative or (length > MAX_REDUCED and any(COL in e.free for e in held_behind(*operands))):
            raise Unfusable(f"a tile cannot hold the rows of {value.name}, in the order that it takes them")
        options = {"combiner": combiner, "over": COL, "width": width, "length": length}
        reduction = self.make(TileReduction, dtype=operands[0].dtype, operands=operands, **options)
        return self.make(Reduced, dtype=value.dtype, operands=(reduction,), position=value.position)

    def _results_at(self, value: Value, position: Index) -> Iterator[Coordinates]:
        """The coordinates of a reduction's result, if its operand's axes come in their own order or are transposed."""
        yield unflatten(position, value.shape)
        axes, (x, *_) = value.node.attrs["axes"], value.node.operands
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        if order := self._order_behind(x):
            yield unflatten(position, value.shape, [kept.index(axis) for axis in order if axis in kept])

    def _scan(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        raise Unfusable(f"a chain has no scan, such as {value.name}")


def _window(column: Index, guards: Guards, width: int, n: int) -> tuple[Index, int, Index]:
    """Which of a dot's `n` columns to compute, for rows of `width` that read it at `column`.

    Returns their numbers in terms of `N`, their count, and the one of them that is read.
    """
    col, in_range = variable(COL, width), column.least >= 0 and column.most < n
    if width >= n or width == 1:
        return variable(N, n), n, column
    if in_range and not guards and all(isinstance(atom, Variable) for atom, _ in column.terms):
        return column.substitute(lambda _: variable(N, width)), width, col
    used = [column.evaluate({COL: c}) for c in range(width) if all(g.evaluate({COL: c}) >= 0 for g in guards)]
    start = min(used, default=0) // (step := math.gcd(width, n)) * step
    if start + width > n or max(used, default=0) >= start + width or start < 0:
        return variable(N, n), n, column
    return variable(N, width) + start, width, column - start
