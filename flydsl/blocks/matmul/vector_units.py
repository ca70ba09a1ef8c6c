"""A product of any dtype on the vector units, with a small tile of sums in each thread's registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue, Sharing, Sums
from flydsl.blocks.memory.access import Live, Value, element, load, splat
from flydsl.blocks.mma.loaders import Loader
from flydsl.blocks.mma.operands import Operand
from flydsl.blocks.mma.pipeline import Phase, Pipeline
from flydsl.blocks.mma.staging import Staged
from flydsl.blocks.mma.tiling import Place, Tiling

MOST_STEP_SUMS = 16  # 32-bit words of a thread, up to which a step has sums of its own
NEAR = (2, 8)  # neighbouring threads down and across: in pairs, they read the same words of both operands


def block_tile(
    tiling: Tiling,
    a: Operand,
    bs: Sequence[Operand],
    epilogue: Epilogue,
    *,
    dtype: Any,
    thread_tile: tuple[int, int],
    stages: int = 2,
    swizzle: tuple[bool, bool] = (True, True),
) -> None:
    """Multiplies `a` by the transpose of each of `bs`, in `dtype`. The block has a thread for each `thread_tile`.

    The epilogue's width has to be that of a thread's vectors: 16 bytes, or the most that divides its columns.
    """
    allocator, sides = fx.SharedAllocator(), [(a, 0), *((b, 1) for b in bs)]
    staged = [
        Staged.skewed(allocator, dtype, (tiling.tile[side], tiling.tile[2]), stages, operand, swizzle[side])
        for operand, side in sides
    ]
    products = _OuterProducts(staged, tiling, thread_tile, dtype)

    def one_tile(place: Place) -> None:
        pairs = zip(sides, staged, strict=True)
        loaders = [Loader(operand, to, tiling, place, side, products.threads) for (operand, side), to in pairs]
        epilogue.run(tiling, place, products.finished(Pipeline(tiling, place, loaders, stages).run(products)))

    tiling.for_each(one_tile)


class _OuterProducts:
    """A thread's rows and columns come in vectors, which alternate with those of the other threads.

    Where the registers allow it, floats are summed a step at a time, so that the error grows far more slowly with K.
    """

    reads_ahead = True

    def __init__(self, staged: Sequence[Staged], tiling: Tiling, each: tuple[int, int], dtype: Any) -> None:
        tile = tiling.tile
        self.staged, self.tile, self.slices, self.dtype = staged, tile, tile[2], dtype
        counts = [size // mine for size, mine in zip(tile, each, strict=False)]
        self.threads = math.prod(counts)
        self.widths = [math.gcd(mine, 128 // dtype.width) for mine in each]
        near = [math.gcd(count, most) for count, most in zip(counts, NEAR, strict=True)]
        far = [count // close for count, close in zip(counts, near, strict=True)]
        places = fx.idx2crd(fx.Uint32(fx.thread_idx.x), fx.make_layout((*near, *far))).unpack()
        row, col, far_row, far_col = map(fx.Uint32, places)
        mine = (row + far_row * near[0], col + far_col * near[1])
        self.starts = [
            [(place + repeat * count) * width for repeat in range(size // width)]
            for place, count, width, size in zip(mine, counts, self.widths, each, strict=True)
        ]
        self.sharing = Sharing(near[1], near[0], far[1], far_col), Sharing(near[0], 1, far[0], far_row)
        self.rows = [start + e for start in self.starts[0] for e in range(self.widths[0])]
        has_room = math.prod(each) * len(staged[1:]) * dtype.width <= 32 * MOST_STEP_SUMS
        self.adds_steps = dtype.is_float and has_room and tiling.pieces[2].most > 2
        self.multiplied = itertools.count()  # slices, as they are traced

    def zeros(self) -> Any:
        """The running sums, and the totals of earlier steps if those are apart. Each has a vector for each place."""
        zeros = [splat(self.dtype(0), self.widths[1])] * (len(self.rows) * len(self.staged[1:]) * len(self.starts[1]))
        return zeros, zeros if self.adds_steps else []

    def read(self, slot: Value, number: int) -> Any:
        def vectors(staged: Staged, side: int) -> list[Value]:
            first, *_ = starts = self.starts[side]
            line = staged.pointer + (slot * staged.size + first) + staged.offset(0, number)
            apart = self.tile[side] // len(starts)
            return [load(line, repeat * apart, Live(self.widths[side])) for repeat in range(len(starts))]

        return [vectors(staged, min(position, 1)) for position, staged in enumerate(self.staged)]

    def blank(self) -> Any:
        a, b = (
            [splat(self.dtype(0), width)] * len(starts) for width, starts in zip(self.widths, self.starts, strict=True)
        )
        return [a, *[b] * (len(self.staged) - 1)]

    def multiply(self, sums: Any, fragments: Any) -> Any:
        (running, totals), (a, *bs) = sums, fragments
        if self.adds_steps and next(self.multiplied) % self.slices == 0:
            running, totals = self.zeros()[0], self._totals(sums)
        factors = [element(vector, e) for vector in a for e in range(self.widths[0])]
        pairs = itertools.product(factors, itertools.chain(*bs))
        return [self._add(x, y, total) for (x, y), total in zip(pairs, running, strict=True)], totals

    def _totals(self, sums: Any) -> list[Value]:
        return [x + y for x, y in zip(*sums, strict=True)] if self.adds_steps else sums[0]

    def _add(self, x: Value, y: Value, total: Value) -> Value:
        return fx.fma(x, y, total) if self.dtype.is_float else x * y + total

    def interleave(self, phases: Sequence[Phase]) -> None:
        """The compiler's own order is good."""

    def finished(self, sums: Any) -> Sums:
        totals, across = self._totals(sums), len(self.starts[1])
        row = len(totals) // len(self.rows)
        return Sums(self.rows, self.starts[1], lambda i, j: totals[i * row + j : (i + 1) * row : across], *self.sharing)
