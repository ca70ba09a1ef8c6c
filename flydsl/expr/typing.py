"""The types of traced values, and the annotations of parameters."""

from flydsl.compat.types import Tuple3D, Types, is_generic_address_space, is_target_address_space
from flydsl.dsl.copies.atom import CopyAtom
from flydsl.dsl.copies.tiled import TiledCopy
from flydsl.dsl.layout import Basis, ComposedLayout, E, IntTuple, Layout, Swizzle, SwizzleType, Tile
from flydsl.dsl.mma.atom import MmaAtom
from flydsl.dsl.mma.tiled import TiledMma
from flydsl.dsl.pointer import AddressSpace, Pointer, PointerType
from flydsl.dsl.storage import Array
from flydsl.dsl.tensor import Tensor
from flydsl.dsl.typing import VECTOR_ALIASES, Constexpr, Stream, T, VectorAlias
from flydsl.dsl.values import as_dsl_value, as_ir_value
from flydsl.dsl.vector import ReductionOp, Vector, empty_like, full, full_like, ones_like, zeros_like
from flydsl.expr import numeric as _numeric
from flydsl.expr.numeric import *  # noqa: F403

__all__ = [
    "AddressSpace",
    "Array",
    "Basis",
    "ComposedLayout",
    "Constexpr",
    "CopyAtom",
    "E",
    "IntTuple",
    "Layout",
    "MmaAtom",
    "Pointer",
    "PointerType",
    "ReductionOp",
    "Stream",
    "Swizzle",
    "SwizzleType",
    "T",
    "Tensor",
    "Tile",
    "TiledCopy",
    "TiledMma",
    "Tuple3D",
    "Types",
    "Vector",
    "VectorAlias",
    "as_dsl_value",
    "as_ir_value",
    "empty_like",
    "full",
    "full_like",
    "is_generic_address_space",
    "is_target_address_space",
    "ones_like",
    "zeros_like",
]
__all__ += _numeric.__all__

# Float32x4, BFloat16x8 and the rest.
globals().update(VECTOR_ALIASES)
__all__ += list(VECTOR_ALIASES)
