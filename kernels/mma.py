"""Pieces for hand-written matrix kernels: the engines, pipelines and swizzled tiles that the dot plans are made of."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul import (
    Epilogue,
    FragmentEpilogue,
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
from flydsl.blocks.matmul.pipeline import Pipeline
from flydsl.blocks.matmul.staging import Staged

__all__ = [
    "Epilogue",
    "FragmentEpilogue",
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
    k = 32 if target.name == "gfx1250" or (target.name == "gfx950" and depth % 32 == 0) else 16
    return (fx.rocdl.MFMA if target.matrix == "mfma" else fx.rocdl.WMMA)(16, 16, k, dtype)


def sum_width() -> int:
    """The widest epilogue that `mma_tile` can run after `half_operation`."""
    target = fx.current_target()
    return 1 if target.name == "gfx1100" else {"mfma": 4, "wmma": 8}.get(target.matrix, 2)


def register_tile(rows: int, products: int = 1) -> tuple[int, int, int]:
    """A tile for `mma_tile` with 2 x 2 warps, whose sums of that many products fit the registers for up to 128 rows."""
    target = fx.current_target()
    return rows, (64 if target.matrix == "wmma" else 128) // products, target.wave
