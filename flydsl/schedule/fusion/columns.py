"""Epilogues that split, pair, concatenate and scatter a dot's columns, as regions that every engine runs.

A dot that is read at other columns is a product with other rows of B. So the two halves of a packed gate are two
products that share A, in an iteration space that is half as wide.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from flydsl.graph.ir.core import Value
from flydsl.schedule.fusion.builder import BufferView, Builder, Coordinates, Unfusable
from flydsl.schedule.ir.index import Index, reshape, variable
from flydsl.schedule.ir.region import IterationSpace, Store
from flydsl.schedule.ir.scalar import COL, ROW, Contraction, N, Product, Reduction, in_order
from flydsl.sizes import Extent, is_dynamic

MAX_PARTS = 4


def plain_dots(members: Sequence[Value]) -> list[Value]:
    """The dots among them, or nothing if one is a convolution's."""
    dots = [value for value in members if value.node.op == "dot"]
    return [] if any(value.node.attrs.get("convolution") for value in dots) else dots


def written(value: Value) -> Value:
    """What a kernel that stores the value computes: of a scatter, only the updates."""
    return value.node.operands[1] if value.node.op == "scatter" else value


def written_size(value: Value) -> Extent:
    return math.prod(written(value).shape)


def narrower_spaces(dots: Sequence[Value], stored: Sequence[Value]) -> list[IterationSpace]:
    """For results that each take one of a few equal parts of the first dot's columns."""
    batch, m, n = dots[0].shape
    counts = [k for k in range(MAX_PARTS, 1, -1) if not is_dynamic(n) and n > k and n % k == 0]
    widths = (n // k for k in counts if any(written_size(value) == batch * m * (n // k) for value in stored))
    return [IterationSpace((batch, m, width), (0, 1), (2,)) for width in widths]


class ColumnBuilder(Builder):
    """For a region of dots."""

    def _rows_of_b(self, column: Index, n: Extent) -> Index | None:
        cols = self.space.cols
        if cols == n or is_dynamic(cols, n) or not 0 <= column.least <= column.most < n:
            return super()._rows_of_b(column, n)
        is_own = [v.name for v in column.variables] == [COL]
        return column.substitute(lambda _: variable(N, cols)) if is_own else None

    def store(self, value: Value, view: BufferView) -> None:
        """A value with several elements for each point of the space gets as many stores."""
        space = self.space
        parts = next((k for k in range(2, MAX_PARTS + 1) if written_size(value) == k * space.rows * space.cols), None)
        if parts is None or space.col_axes != (2,):
            return super().store(value, view)
        options: list[tuple[int, int, list[Store]]] = []
        problem = ""
        for places in self._parts(value, parts):
            try:
                exprs = [self._run(self._compute(value, at, ())) for at in places]
            except Unfusable as error:
                problem = problem or str(error)
                continue
            products = [e for e in in_order([*self._needed, *exprs]) if isinstance(e, Product)]
            stores = [Store(view.buffer, view.offset(at), e, "element") for at, e in zip(places, exprs, strict=True)]
            options.append((len(products), len(options), stores))
        if not options:
            raise Unfusable(problem)
        self.stores += min(options)[-1]
        self._needed.update(in_order(store.value for store in min(options)[-1]))
        return None

    def _parts(self, value: Value, parts: int) -> Iterator[list[Coordinates]]:
        """Side by side in each row, and interleaved."""
        rows, cols = self.space.rows, self.space.cols
        row, col = variable(ROW, rows), variable(COL, cols)
        for columns in ([col + k * cols for k in range(parts)], [col * parts + k for k in range(parts)]):
            yield [reshape((row, column), (rows, parts * cols), value.shape) for column in columns]

    def scatter(self, value: Value, view: BufferView, at: Coordinates | None = None) -> None:
        space, updates = self.space, written(value)
        if written_size(value) != space.rows * space.cols:
            raise Unfusable(f"{value.name} has another size than the kernel's other results")
        super().scatter(value, view, reshape(space.coordinates, space.shape, updates.shape))
        if any(isinstance(e, Contraction | Reduction) for e in in_order(self.stores[-1].roots[1:])):
            raise Unfusable(f"the indices of {value.name} come from the kernel's own results")
