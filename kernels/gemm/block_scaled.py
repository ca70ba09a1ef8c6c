"""A product of FP8 matrices with a scale for each block, at FP8's rate on Hopper.

The engine adds each step's sums to its totals anyway. A step lies within one block of either operand, so multiplying
by the two scales there costs nothing more.
"""

from __future__ import annotations

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels import mma
from flydsl.kernels._epilogue import finish_by_hand
from flydsl.kernels.common import Live, load, shape_of

DEPTH = 128  # terms in a step, and the most columns of a tile
_TILES = ((256, 128), (128, 128), (128, 64), (128, 32))
_BAND_ROWS = 2048  # of the tiles that run together


@flyc.kernel
def block_scaled_kernel(atoms: Any, scales: Any, blocks: Any, bias: Any, out: fx.Tensor, tiling: Any) -> None:
    (_, m, n, _), (bm, bn, _) = tiling.shape, tiling.tile

    def scale(side: int, row: Any, step: Any) -> Any:
        (down, across), (height, depth) = shape_of(scales[side]), blocks[side]
        offset = fx.min(row // height, down - 1) * across + fx.Uint32(step) // (depth // DEPTH)
        return load(scales[side].iter, offset, Live(), cache="readonly").to(fx.Float32)

    def of_step(patch: Any, step: Any) -> tuple[list[Any], Any]:
        return [scale(0, row, step) for row in patch.rows], scale(1, patch.column, step)

    shared, (left, right, outlet) = fx.SharedAllocator(static=False), map(mma.Matrices, atoms)
    finish, is_ragged = finish_by_hand(bias, None, out, 2), (m % bm != 0, n % bn != 0)
    epilogue = mma.FragmentEpilogue(
        shared, finish, [outlet], shape=(m, n), bn=bn, warps=4 * tiling.consumers, is_ragged=is_ragged, room=0
    )
    mma.HopperProduct(shared, tiling, left, [right], of_step).run(epilogue)


@flyc.jit
def launch(
    x: fx.Tensor,
    weight: fx.Tensor,
    x_scale: fx.Tensor,
    weight_scale: fx.Tensor,
    blocks: Any,
    bias: Any,
    out: fx.Tensor,
    stream: fx.Stream,
) -> None:
    """`blocks` has the shape of each operand's. Their lengths, and the weight's height, are multiples of `DEPTH`."""
    (m, k), n = shape_of(x), shape_of(weight)[0]
    tiling = mma.quickest_tiling([((1, m, n, k), (*tile, DEPTH)) for tile in _TILES], band_rows=_BAND_ROWS)
    bm, bn, _ = tiling.tile
    atoms = mma.tma_atom(x, (bm, DEPTH)), mma.tma_atom(weight, (bn, DEPTH)), mma.outlet_atom(out, bn)
    block_scaled_kernel(atoms, (x_scale, weight_scale), blocks, bias, out, tiling).launch(
        grid=tiling.blocks, block=3 * 128, stream=stream, value_attrs={"min_blocks_per_unit": 1}
    )
