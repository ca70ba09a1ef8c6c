"""What is built from the primitives: fragments, tiled copies, gathers and scatters."""

from flydsl.dsl.copies.atom import CopyAtom, CopyAtomType, gather, scatter
from flydsl.dsl.copies.tiled import (
    ThrCopy,
    TiledCopy,
    make_tiled_copy,
    make_tiled_copy_A,
    make_tiled_copy_B,
    make_tiled_copy_C,
    make_tiled_copy_tv,
)
from flydsl.dsl.layout import local_partition, local_tile, make_layout_tv
from flydsl.dsl.mma.atom import MmaAtom, MmaAtomType
from flydsl.dsl.mma.tiled import ThrMma, TiledMma
from flydsl.dsl.tensor import make_rmem_tensor

__all__ = [
    "CopyAtom",
    "CopyAtomType",
    "MmaAtom",
    "MmaAtomType",
    "ThrCopy",
    "ThrMma",
    "TiledCopy",
    "TiledMma",
    "gather",
    "local_partition",
    "local_tile",
    "make_layout_tv",
    "make_rmem_tensor",
    "make_tiled_copy",
    "make_tiled_copy_A",
    "make_tiled_copy_B",
    "make_tiled_copy_C",
    "make_tiled_copy_tv",
    "scatter",
]
