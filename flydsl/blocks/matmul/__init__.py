"""Engines that multiply matrices, and the tiling, operands and epilogue that they share."""

from flydsl.blocks.matmul import chain
from flydsl.blocks.matmul.epilogue import Epilogue, Partial, Sharing, Sums
from flydsl.blocks.matmul.few_rows import LaneMap, few_rows
from flydsl.blocks.matmul.groups import Groups, GroupTile
from flydsl.blocks.matmul.holes import Holes
from flydsl.blocks.matmul.hopper.compensated import compensated_product
from flydsl.blocks.matmul.hopper.epilogue import FragmentEpilogue, outlet_atom
from flydsl.blocks.matmul.hopper.gathering import GatheredRows, GatheringProduct
from flydsl.blocks.matmul.hopper.grouped import Clipped, GroupedProduct, clipped_view
from flydsl.blocks.matmul.hopper.inlets import Inlets
from flydsl.blocks.matmul.hopper.looped_epilogue import LoopedEpilogue
from flydsl.blocks.matmul.hopper.product import HopperProduct, HopperTiling
from flydsl.blocks.matmul.hopper.shifted_rows import Rows
from flydsl.blocks.matmul.hopper.tile_order import TileOrder
from flydsl.blocks.matmul.hopper.vector_stores import Vectors
from flydsl.blocks.matmul.hopper.windows import TmaWindows, window_atom
from flydsl.blocks.matmul.matrix_units import mma_tile
from flydsl.blocks.matmul.terms import Terms
from flydsl.blocks.matmul.vector_units import block_tile
from flydsl.blocks.mma.operands import Operand, Source, Spot, Strided
from flydsl.blocks.mma.ring import Ring, Turns, specialize
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.blocks.mma.tma_tiles import Matrices, TmaTiles, tma_atom
from flydsl.blocks.mma.windows import Images, Windows

__all__ = [
    "Clipped",
    "Epilogue",
    "FragmentEpilogue",
    "GatheredRows",
    "GatheringProduct",
    "GroupTile",
    "GroupedProduct",
    "Groups",
    "Holes",
    "HopperProduct",
    "HopperTiling",
    "Images",
    "Inlets",
    "LaneMap",
    "LoopedEpilogue",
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
    "Terms",
    "TileOrder",
    "Tiling",
    "TmaTiles",
    "TmaWindows",
    "Turns",
    "Vectors",
    "Windows",
    "block_tile",
    "chain",
    "clipped_view",
    "compensated_product",
    "few_rows",
    "mma_tile",
    "outlet_atom",
    "specialize",
    "tma_atom",
    "window_atom",
]
