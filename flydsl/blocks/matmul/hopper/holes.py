"""`Holes` for sums that lie as `wgmma` leaves them."""

from __future__ import annotations

from collections.abc import Sequence

import flydsl.expr as fx
from flydsl.blocks.matmul.holes import Cells, Fragment, Holes
from flydsl.blocks.memory.access import Value, join
from flydsl.blocks.mma.fragments import BAND, PAIR, QUAD


def without_holes(
    holes: Holes,
    batch: Value,
    bands: Sequence[Value],
    column: Value,
    terms: tuple[Value, Value],
    sums: list[list[Value]],
) -> list[list[Value]]:
    """`sums` has a vector for each band and product. The tile starts at `column`, and has the `terms` (first, stop)."""
    lane = fx.Uint32(fx.lane_id())
    rows = [band + lane // QUAD + down for band in bands for down in (0, BAND // 2)]
    cols = [column + lane % QUAD * PAIR + k for k in range(0, 2 * len(sums[0][0]), PAIR * QUAD)]

    def cell(i: int, j: int) -> list[Value]:
        first = (2 * j + i % 2) * PAIR
        return [vector[first : first + PAIR] for vector in sums[i // 2]]

    def vectors(cells: Cells, band: int) -> list[Value]:
        pairs = [cells(2 * band + half, j) for j in range(len(cols)) for half in (0, 1)]
        return [join([pair[k] for pair in product for k in range(PAIR)]) for product in zip(*pairs, strict=True)]

    fragment = Fragment(batch, rows, cols, PAIR, terms)
    return holes.skipped(fragment, cell, sums, lambda cells: [vectors(cells, band) for band in range(len(sums))])
