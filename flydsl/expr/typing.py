"""The types of traced values, and the annotations of parameters."""

from flydsl.dsl.copies.atom import CopyAtom
from flydsl.dsl.copies.tiled import TiledCopy
from flydsl.dsl.layout import ComposedLayout, IntTuple, Layout, Swizzle, SwizzleType, Tile
from flydsl.dsl.mma.atom import MmaAtom
from flydsl.dsl.mma.tiled import TiledMma
from flydsl.dsl.numeric import (
    BFloat16,
    Boolean,
    Float,
    Float4E2M1FN,
    Float6E2M3FN,
    Float6E3M2FN,
    Float8E4M3,
    Float8E4M3B11FNUZ,
    Float8E4M3FN,
    Float8E4M3FNUZ,
    Float8E5M2,
    Float8E5M2FNUZ,
    Float8E8M0FNU,
    Float16,
    Float32,
    Float64,
    Index,
    Int4,
    Int8,
    Int16,
    Int32,
    Int64,
    Int128,
    Integer,
    Numeric,
    NumericMeta,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Uint128,
    as_numeric,
)
from flydsl.dsl.pointer import AddressSpace, Pointer, PointerType
from flydsl.dsl.storage import Array
from flydsl.dsl.tensor import Tensor
from flydsl.dsl.typing import VECTOR_ALIASES, Constexpr, Stream, T, VectorAlias
from flydsl.dsl.values import as_dsl_value, as_ir_value
from flydsl.dsl.vector import ReductionOp, Vector, empty_like, full, full_like, ones_like, zeros_like

__all__ = [
    "AddressSpace",
    "Array",
    "BFloat16",
    "Boolean",
    "ComposedLayout",
    "Constexpr",
    "CopyAtom",
    "Float",
    "Float4E2M1FN",
    "Float6E2M3FN",
    "Float6E3M2FN",
    "Float8E4M3",
    "Float8E4M3B11FNUZ",
    "Float8E4M3FN",
    "Float8E4M3FNUZ",
    "Float8E5M2",
    "Float8E5M2FNUZ",
    "Float8E8M0FNU",
    "Float16",
    "Float32",
    "Float64",
    "Index",
    "Int4",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "Int128",
    "IntTuple",
    "Integer",
    "Layout",
    "MmaAtom",
    "Numeric",
    "NumericMeta",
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
    "Uint8",
    "Uint16",
    "Uint32",
    "Uint64",
    "Uint128",
    "Vector",
    "VectorAlias",
    "as_dsl_value",
    "as_ir_value",
    "as_numeric",
    "empty_like",
    "full",
    "full_like",
    "ones_like",
    "zeros_like",
]

# Float32x4, BFloat16x8 and the rest.
globals().update(VECTOR_ALIASES)
__all__ += list(VECTOR_ALIASES)
