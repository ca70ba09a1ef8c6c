"""`Holes` for sums that lie as `wgmma` leaves them."""

from __future__ import annotations

from flydsl.blocks.matmul.holes import Cells, Fragment, Holes
from flydsl.blocks.matmul.hopper.epilogue import Patch
from flydsl.blocks.memory.access import Value, join
from flydsl.blocks.mma.fragments import PAIR


def without_holes(holes: Holes, patch: Patch, terms: Value, sums: list[list[Value]]) -> list[list[Value]]:
    """`sums` has a vector for each band and product, and each split of K has so many `terms`."""

    def cell(i: int, j: int) -> list[Value]:
        first = (2 * j + i % 2) * PAIR
        return [vector[first : first + PAIR] for vector in sums[i // 2]]

    def vectors(cells: Cells, band: int) -> list[Value]:
        pairs = [cells(2 * band + half, j) for j in range(len(patch.cols)) for half in (0, 1)]
        return [join([pair[k] for pair in product for k in range(PAIR)]) for product in zip(*pairs, strict=True)]

    count = patch.split.dtype(terms)
    span = patch.split * count, (patch.split + 1) * count
    fragment = Fragment(patch.batch, patch.rows, [col * PAIR for col in patch.cols], PAIR, span)
    return holes.skipped(fragment, cell, sums, lambda cells: [vectors(cells, band) for band in range(len(sums))])
