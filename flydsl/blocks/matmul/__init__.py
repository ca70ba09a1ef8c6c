"""Engines that multiply matrices, and the tiling, operands and epilogue that they share."""

from flydsl.blocks.matmul.epilogue import Epilogue, Partial, Sharing, Sums
from flydsl.blocks.matmul.few_rows import LaneMap, few_rows
from flydsl.blocks.matmul.gathering import GatheredRows, GatheringProduct
from flydsl.blocks.matmul.hopper import HopperProduct, HopperTiling
from flydsl.blocks.matmul.hopper_epilogue import FragmentEpilogue, outlet_atom
from flydsl.blocks.matmul.inlets import Inlets
from flydsl.blocks.matmul.matrix_units import mma_tile
from flydsl.blocks.matmul.operands import Operand, Source, Spot, Strided
from flydsl.blocks.matmul.ring import Ring, Turns, specialize
from flydsl.blocks.matmul.shifted_rows import Rows
from flydsl.blocks.matmul.tile_order import TileOrder
from flydsl.blocks.matmul.tiling import Place, Tiling
from flydsl.blocks.matmul.tma_tiles import Matrices, TmaTiles, tma_atom
from flydsl.blocks.matmul.vector_units import block_tile

__all__ = [
    "Epilogue",
    "FragmentEpilogue",
    "GatheredRows",
    "GatheringProduct",
    "HopperProduct",
    "HopperTiling",
    "Inlets",
    "LaneMap",
    "Matrices",
    "Operand",
    "Partial",
    "Place",
    "Ring",
    "Rows",
    "Sharing",
    "Source",
    "Spot",
    "Strided",
    "Sums",
    "TileOrder",
    "Tiling",
    "TmaTiles",
    "Turns",
    "block_tile",
    "few_rows",
    "mma_tile",
    "outlet_atom",
    "specialize",
    "tma_atom",
]
