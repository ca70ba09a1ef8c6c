"""A region with products, as the engines see it: extents, operands, and how those lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer
from flydsl.schedule.ir.images import WindowLoad
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Expr, K, Load, M, N, in_order
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, Size, gcd, lower_bound, upper_bound

Along = Literal["rows", "cols"]


def gap(load: Load, name: str) -> int:
    """How many elements apart it reads for neighbouring values of a variable, at the largest sizes."""
    step = load.offset.step(name)
    if isinstance(step, Size):
        step = step.at({symbol: upper_bound(size) for symbol, size in step.domain.symbols.items()})
    return abs(step)


@dataclass(frozen=True)
class Strided:
    """A batch of matrices in memory: element (row, col) is at `start` + row * strides[0] + col * strides[1].

    `start` depends on `batch` alone, and counts from the buffer's lowest address. An axis of extent 1 has stride 0.
    """

    buffer: Buffer
    start: Index
    strides: tuple[Extent, Extent]

    @staticmethod
    def of(buffer: Buffer, offset: Index, row: str, col: str) -> Strided | None:
        scales = {atom.name: scale for atom, scale in offset.terms if isinstance(atom, Variable)}
        rest = (t for t in offset.terms if not (isinstance(t[0], Variable) and t[0].name in (row, col)))
        start = Index(tuple(rest), offset.constant)
        if any(v.name != BATCH for v in start.variables):
            return None
        return Strided(buffer, start, (scales.get(row, 0), scales.get(col, 0)))

    @property
    def batch_stride(self) -> int | None:
        """None if the matrices are not evenly spaced."""
        return self.start.step(BATCH) if all(isinstance(atom, Variable) for atom, _ in self.start.terms) else None

    def alignment(self, along: Along) -> int:
        """The bytes that the address of every line along this axis is a multiple of; 0 if lines are not contiguous."""
        step, other = self.strides if along == "rows" else reversed(self.strides)
        elements = gcd((self.start - self.buffer.origin).multiple_of, other)
        return gcd(elements * self.buffer.dtype.itemsize, self.buffer.alignment) if step == 1 else 0


@dataclass(frozen=True, eq=False)
class Operand:
    """A matrix of `rows` x `cols`, whose columns are k. `row` is the name of its other variable, m or n."""

    expr: Expr
    row: str
    rows: Extent
    cols: Extent

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @cached_property
    def exprs(self) -> list[Expr]:
        return in_order([self.expr])

    @cached_property
    def loads(self) -> list[Load]:
        return [e for e in self.exprs if isinstance(e, Load)]

    def strided(self, load: Load) -> Strided | None:
        return None if load.guards else Strided.of(load.buffer, load.offset, self.row, K)

    @cached_property
    def direct(self) -> Strided | None:
        """Where it lies, if it needs no prologue."""
        return self.strided(self.expr) if isinstance(self.expr, Load) else None

    @cached_property
    def along(self) -> Along:
        """The axis along which most of what it reads is contiguous."""

        def contiguous(name: str) -> int:
            return sum(load.buffer.nbytes for load in self.loads if gap(load, name) == 1)

        return "rows" if contiguous(self.row) > contiguous(K) else "cols"

    @property
    def alignment(self) -> int:
        """In bytes, of each line's start. 0 unless it is direct and its lines are contiguous."""
        return self.direct.alignment(self.along) if self.direct else 0

    def is_aligned(self, nbytes: int) -> bool:
        """Whether it is direct, and made of whole aligned pieces of `nbytes` that lie in rising order."""
        if self.direct is None or min(map(lower_bound, self.direct.strides)) < 0:
            return False
        length = (self.rows if self.along == "rows" else self.cols) * self.dtype.itemsize
        return gcd(self.alignment or 1, length) % nbytes == 0

    @cached_property
    def window_vectors(self) -> WindowLoad | None:
        """Its load, if it is the windows of a convolution, in whole and aligned vectors that 31 bits can address."""
        if not isinstance(load := self.expr, WindowLoad) or self.direct:
            return None
        images, size = load.images, load.dtype.itemsize
        runs = images.start - load.buffer.origin, images.shape[-1] // images.groups, images.depth, *images.strides[:-1]
        is_aligned = gcd(load.buffer.alignment, *(run * size for run in runs)) % ALLOCATION_ALIGNMENT == 0
        reach = load.offset.most - min(load.offset.least, 0) + images.depth
        is_near = min(map(lower_bound, images.strides)) >= 0 and reach * size < 1 << 31
        return load if images.strides[-1] == 1 and is_aligned and is_near else None


class Extents(NamedTuple):
    batch: Extent
    m: Extent
    n: Extent
    k: Extent


@dataclass(frozen=True, eq=False)
class Problem:
    """`a` times each of `bs`, one for each of the region's products. The region's row is batch * m + the row of `a`.

    `batch`, `m`, `n` and `k` are the largest sizes, for choosing a plan. Indices, masks and grids follow `extents`.
    """

    region: Region
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    bs: tuple[Operand, ...]

    @staticmethod
    def of(region: Region) -> Problem:
        first = region.products[0]
        _, m, n, k = first.shape
        bs = tuple(Operand(product.operands[1], N, n, k) for product in region.products)
        batches, rows, cols, terms = map(upper_bound, first.shape)
        return Problem(region, batches, rows, cols, terms, Operand(first.operands[0], M, m, k), bs)

    @property
    def extents(self) -> Extents:
        return Extents(*self.region.products[0].shape)

    def samples(self, count: int) -> list[Problem]:
        """The problem at sizes that are evenly spread over its ranges, up to the largest."""
        spans = [(upper_bound(extent), upper_bound(extent) - lower_bound(extent)) for extent in self.extents]
        found = dict.fromkeys(tuple(high - span * k // count for high, span in spans) for k in range(count))
        return [replace(self, batch=batch, m=m, n=n, k=k) for batch, m, n, k in found]

    @property
    def points(self) -> int:
        """The most elements of a product."""
        return self.batch * self.m * self.n

    def parts(self, height: int, width: int, down: int = 1, across: int = 1) -> tuple[Extent, Extent]:
        """The partial results of a row and of a column, if tiles of this size each leave `across` and `down`."""
        batch, m, n, _ = self.extents
        return ceil_div(n, width) * across, batch * ceil_div(m, height) * down

    @property
    def row(self) -> Index:
        """The region's row, in the variables of `a`."""
        batch, m, _, _ = self.extents
        return variable(BATCH, batch) * m + variable(M, m)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, *self.bs)

    @property
    def swapped(self) -> Problem:
        """With A and the first B in each other's places. Only its operands and its sizes make sense."""
        return replace(self, m=self.n, n=self.m, a=self.bs[0], bs=(self.a,))

    @property
    def is_convolution(self) -> bool:
        return any(isinstance(operand.expr, WindowLoad) for operand in self.operands)

    def spans(self, bn: int, bk: int) -> tuple[tuple[int, int], ...]:
        """For each column of tiles, the first step at which B is not zero and how many follow; or none, if all do."""
        load = self.a.expr
        if not isinstance(load, WindowLoad) or not load.images.used or len(self.bs) > 1:
            return ()
        used, depth, spans = load.images.used, load.images.depth, []
        run = self.n // len(used)
        for column in range(0, self.n, bn):
            mine = used[column // run : ceil_div(column + bn, run)]
            first = min(taps.start for taps in mine) * depth // bk
            spans.append((first, ceil_div(max(taps.stop for taps in mine) * depth, bk) - first))
        return tuple(spans) if any(count < ceil_div(self.k, bk) for _, count in spans) else ()

    def used_share(self, bn: int, bk: int) -> float:
        """Of the steps, if tiles keep to their `spans`."""
        spans = self.spans(bn, bk)
        return sum(count for _, count in spans) / (len(spans) * ceil_div(self.k, bk)) if spans else 1

    @property
    def products(self) -> Sequence[Any]:
        return self.region.products

    @property
    def tf32(self) -> bool:
        return all(product.tf32 for product in self.products)

    @property
    def accumulator(self) -> DType:
        types = [*(operand.dtype for operand in self.operands), *(p.dtype for p in self.products)]
        wide = any(dtype.bits == 64 for dtype in types)
        if any(dtype.is_float for dtype in types):
            return dtypes.float64 if wide else dtypes.float32
        return dtypes.int64 if wide else dtypes.int32

    @cached_property
    def epilogue(self) -> list[Expr]:
        """All that is computed from the finished products, and beside them."""
        roots = (root for store in self.region.stores for root in store.roots)
        needed = in_order(roots, self.region.products.__contains__)
        return [e for e in needed if COL in e.free or not self.region.level[e]]  # a later kernel ends a row's reduction

    @cached_property
    def whole_inputs(self) -> list[Load]:
        """The epilogue's loads that change with both the row and the column."""
        return [e for e in self.epilogue if isinstance(e, Load) and {ROW, COL} <= e.free]

    @property
    def plain_inputs(self) -> list[Load]:
        """The whole inputs that have no guard and whose addresses need no other value, so that they can be fetched."""
        return [load for load in self.whole_inputs if not load.inputs and not load.guards]

    def strided(self, access: Load | Store) -> Strided | None:
        """How a load or a store of the epilogue lies over (batch, m, n)."""
        if isinstance(access, Load) and access.guards:
            return None
        place = {ROW: self.row}
        offset = access.offset.substitute(lambda v: place.get(v.name))
        return Strided.of(access.buffer, offset, M, COL)
