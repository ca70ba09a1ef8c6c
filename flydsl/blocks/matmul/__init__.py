"""Engines that multiply matrices, and the tiling, operands and epilogue that they share."""

from flydsl.blocks.matmul.epilogue import Epilogue, Partial, Sharing, Sums
from flydsl.blocks.matmul.operands import Operand, Source, Spot, Strided
from flydsl.blocks.matmul.tiling import Place, Tiling
from flydsl.blocks.matmul.vector_units import block_tile

__all__ = [
    "Epilogue",
    "Operand",
    "Partial",
    "Place",
    "Sharing",
    "Source",
    "Spot",
    "Strided",
    "Sums",
    "Tiling",
    "block_tile",
]
