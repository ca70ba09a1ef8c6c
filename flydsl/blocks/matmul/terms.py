"""A thread computes its own sums again, term by term and straight from memory: slowly, but right for any value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, join
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.operands import Operand, Spot

T = TypeVar("T")
Cells = Callable[[int, int], Sequence[Value]]  # from a thread's row and column, a vector for each product

COLUMNS = 16  # that one loop over the terms takes; the addresses of more would spill


@dataclass(frozen=True)
class Fragment:
    """One thread's sums over the `terms` (first, stop): in each of `rows`, `width` of them from each of `cols` on."""

    batch: Value
    rows: Sequence[Value]
    cols: Sequence[Value]
    width: int
    terms: tuple[Value, Value]


@dataclass(frozen=True)
class Terms:
    """`a` times each of `bs`, which are read an element at a time. `shape` is (M, N, K), and the sums have `dtype`."""

    a: Operand
    bs: Sequence[Operand]
    shape: tuple[int | Extent, int | Extent, int | Extent]
    dtype: Any

    def unless_finite(
        self, witnesses: Sequence[Value], fragment: Fragment, sums: T, arrange: Callable[[Cells], T]
    ) -> T:
        """The `sums`, or new ones if the `witnesses` have no finite total. `arrange` gives cells the form of `sums`."""
        total = functools.reduce(operator.add, witnesses)
        sums = fx.branch(fx.isfinite(total), lambda: sums, lambda: arrange(self._by_terms(fragment)))
        fx.wave_barrier()
        return sums

    def _by_terms(self, fragment: Fragment) -> Cells:
        width, count = fragment.width, max(COLUMNS // fragment.width, 1)
        runs = [self._run(fragment, fragment.cols[j : j + count]) for j in range(0, len(fragment.cols), count)]
        return lambda i, j: [
            join([total[j % count * width + step] for step in range(width)]) for total in runs[j // count][i]
        ]

    def _run(self, fragment: Fragment, starts: Sequence[Value]) -> list[list[Value]]:
        """For each row and product, the sums of some of the columns."""
        index = fragment.batch.dtype
        m, n, k = (Extent.of(extent).to(index) for extent in self.shape)
        rows = [fx.min(index(row), m - 1) for row in fragment.rows]
        cols = [fx.min(index(start) + step, n - 1) for start in starts for step in range(fragment.width)]

        def read(operand: Operand, line: Value, term: Value) -> Value:
            at = Spot(fragment.batch, line, term, Live())
            return operand.finish(at, operand.fetch(at))

        def added(term: Value, totals: list[list[Value]]) -> list[list[Value]]:
            bs = [fx.Vector.from_elements([read(b, col, term) for col in cols]) for b in self.bs]
            by_row = zip((read(self.a, row, term) for row in rows), totals, strict=True)
            return [[self._add(*pair, a) for pair in zip(row, bs, strict=True)] for a, row in by_row]

        zeros = [[fx.Vector.filled(len(cols), 0, self.dtype)] * len(self.bs) for _ in rows]
        first, stop = map(index, fragment.terms)
        return fx.loop(first, fx.min(stop, k), index(1), added, zeros, unroll=1)

    def _add(self, total: Value, b: Value, a: Value) -> Value:
        return fx.fma(a.to(self.dtype), b.to(self.dtype), total)
