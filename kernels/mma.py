"""Pieces for hand-written matrix kernels: the engines, pipelines and swizzled tiles that the dot plans are made of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul import (
    Epilogue,
    FragmentEpilogue,
    GatheredRows,
    GatheringProduct,
    HopperProduct,
    HopperTiling,
    LaneMap,
    Matrices,
    Operand,
    Ring,
    Source,
    Spot,
    Strided,
    TileOrder,
    Tiling,
    TmaTiles,
    Turns,
    block_tile,
    few_rows,
    mma_tile,
    outlet_atom,
    specialize,
    tma_atom,
)
from flydsl.blocks.mma.pipeline import Pipeline
from flydsl.blocks.mma.staging import Staged

__all__ = [
    "Epilogue",
    "FragmentEpilogue",
    "GatheredRows",
    "GatheringProduct",
    "HopperProduct",
    "HopperTiling",
    "LaneMap",
    "Matrices",
    "Operand",
    "Pipeline",
    "Ring",
    "Source",
    "Spot",
    "Staged",
    "Strided",
    "TileOrder",
    "Tiling",
    "TmaTiles",
    "Turns",
    "block_tile",
    "few_rows",
    "half_operation",
    "mma_tile",
    "outlet_atom",
    "quickest_tiling",
    "register_tile",
    "specialize",
    "sum_width",
    "tma_atom",
]


def half_operation(dtype: Any, depth: int = 32) -> Any:
    """The current target's 16-row instruction for 16-bit floats in registers: the deepest that divides `depth`."""
    target = fx.current_target()
    if target.vendor == "nvidia":
        return fx.nvvm.MmaSync(16, 8, 16, dtype)
    k = 32 if target.isa == "gfx1250" or (target.isa == "gfx950" and depth % 32 == 0) else 16
    return (fx.rocdl.MFMA if target.matrix == "mfma" else fx.rocdl.WMMA)(16, 16, k, dtype)


def sum_width() -> int:
    """The widest epilogue that `mma_tile` can run after `half_operation`."""
    target = fx.current_target()
    return 1 if target.isa == "gfx1100" else {"mfma": 4, "wmma": 8}.get(target.matrix, 2)


def register_tile(rows: int, products: int = 1) -> tuple[int, int, int]:
    """A tile for `mma_tile` with 2 x 2 warps, whose sums of that many products fit the registers for up to 128 rows."""
    target = fx.current_target()
    return rows, (64 if target.matrix == "wmma" else 128) // products, target.wave


def quickest_tiling(choices: Iterable[tuple[Any, Any]], band_rows: int = 0) -> HopperTiling:
    """Of some (shape, tile), the one whose whole waves take least long, counting its products and what it loads.

    Two warpgroups share each tile, a step is 128 bytes of each row, and there is room for an epilogue's buffers.
    """
    units = fx.current_target().units

    def waves(shape: Any, tile: Any) -> tuple[int, int]:
        tiles = Tiling(shape, tile).places
        return -(-tiles // units), tiles

    def cost(choice: tuple[Any, Any]) -> int:
        bm, bn, _ = choice[1]
        return int(waves(*choice)[0] * (bm * bn + 64 * (bm + bn)))

    shape, tile = min(choices, key=cost)
    (count, tiles), stages = waves(shape, tile), (192 << 10) // ((tile[0] + tile[1]) * 128)
    return HopperTiling(shape, tile, stages, -(-tiles // count), groups=2, band=max(band_rows // tile[0], 1))
