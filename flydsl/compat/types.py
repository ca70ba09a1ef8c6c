"""Spellings that take a type where the rest of the language takes a value. A static value is its own type here."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from flydsl.dsl.atomics import AtomicOp
from flydsl.dsl.copies.tiled import TiledCopy, make_tiled_copy
from flydsl.dsl.copies.universal import UniversalAtomic, UniversalCopy
from flydsl.dsl.layout import IntTuple, leaves, make_composed_layout, make_int_tuple, make_layout, make_tile, tuples
from flydsl.dsl.layout.types import AnyLayout, ComposedLayout, Layout, Tile, layout_of
from flydsl.dsl.mma.tiled import TiledMma, make_tiled_mma
from flydsl.dsl.mma.universal import UniversalFMA
from flydsl.dsl.numeric import Int32
from flydsl.dsl.pointer import AddressSpace, Pointer, PointerType, allocate_registers, as_pointer, inttoptr
from flydsl.dsl.rocdl.buffer import make_buffer_ptr
from flydsl.dsl.rocdl.copies import BufferCopy
from flydsl.dsl.storage import Struct, Union
from flydsl.dsl.tensor import CoordinateTensor, Tensor, make_rmem_tensor, make_view
from flydsl.dsl.typing import T, is_constexpr
from flydsl.dsl.values import as_ir_value
from flydsl.errors import ArgumentError
from flydsl.isa import build

Types = type(T)


class _TypeName(type):
    """`Name.get(...)` makes a value, and `isinstance(value, Name)` tests for one."""

    stands_for: type

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.stands_for)


def _type_name(name: str, stands_for: type, get: Callable[..., Any]) -> Any:
    return _TypeName(name, (), {"__module__": __name__, "stands_for": stands_for, "get": staticmethod(get)})


@dataclass(frozen=True)
class CoordSwizzle:
    """XORs `mask` bits of the coordinate at the path `mode_row` into the one at `mode_col`, from each one's base up."""

    mask: int
    base_row: int
    mode_row: Any
    base_col: int
    mode_col: Any

    is_static = True

    def offset_of(self, coord: Any, *, wide: bool = False) -> Any:
        def replaced(entries: Any, path: tuple[int, ...]) -> Any:
            if not path:
                row = tuples.at(coord, tuple(self.mode_row))
                return entries ^ (row >> self.base_row & (1 << self.mask) - 1) << self.base_col
            return tuple(replaced(entry, path[1:]) if at == path[0] else entry for at, entry in enumerate(entries))

        return replaced(coord, tuple(self.mode_col)) if self.mask else coord

    def notation(self) -> str:
        return f"CS<{self.mask},{self.base_row},{list(self.mode_row)},{self.base_col},{list(self.mode_col)}>"


IntTupleType = _type_name("IntTupleType", IntTuple, make_int_tuple)
LayoutType = _type_name("LayoutType", Layout, make_layout)
ComposedLayoutType = _type_name("ComposedLayoutType", ComposedLayout, make_composed_layout)
TileType = _type_name("TileType", Tile, lambda modes: make_tile(*modes))
BasisType = _type_name("BasisType", leaves.Basis, leaves.Basis)
CoordSwizzleType = _type_name("CoordSwizzleType", CoordSwizzle, CoordSwizzle)
CoordTensorType = _type_name("CoordTensorType", CoordinateTensor, make_view)
TiledCopyType = _type_name("TiledCopyType", TiledCopy, make_tiled_copy)
TiledMmaType = _type_name("TiledMmaType", TiledMma, make_tiled_mma)
MmaOpUniversalFMAType = _type_name("MmaOpUniversalFMAType", UniversalFMA, UniversalFMA)
CopyOpUniversalCopyType = _type_name("CopyOpUniversalCopyType", UniversalCopy, UniversalCopy)
CopyOpCDNA3BufferCopyType = _type_name("CopyOpCDNA3BufferCopyType", BufferCopy, BufferCopy)
CopyOpUniversalAtomicType = _type_name(
    "CopyOpUniversalAtomicType",
    UniversalAtomic,
    lambda atomic_op, val_type, syncscope="": UniversalAtomic(
        list(AtomicOp)[atomic_op] if isinstance(atomic_op, int) else atomic_op, val_type, syncscope
    ),
)


class CachePolicy(enum.IntEnum):
    CacheGlobal = 0
    CacheAlways = 1


class TargetAddressSpace(enum.IntEnum):
    """A buffer pointer is a pointer to global memory here."""

    BufferDesc = int(AddressSpace.Global)


def _member(space: Any, family: type) -> Any:
    leaves.require(isinstance(space, family), f"expected: {space!r} is not a member of {family.__name__}")
    return space


def is_generic_address_space(address_space: Any, expected: Any) -> bool:
    return address_space == _member(expected, AddressSpace) and not isinstance(address_space, TargetAddressSpace)


def is_target_address_space(address_space: Any, expected: Any) -> bool:
    return address_space is _member(expected, TargetAddressSpace)


def _declares_fields(candidate: Any, *bases: type) -> bool:
    return hasattr(candidate, "_fields") and any(base in getattr(candidate, "__mro__", ()) for base in bases)


def is_composite_type(obj: Any) -> bool:
    return _declares_fields(obj, Struct, Union)


def is_struct_type(obj: Any) -> bool:
    return _declares_fields(obj, Struct)


def is_specializable_struct_type(tp: Any) -> bool:
    """Whether a struct has a Constexpr field, at any depth."""
    fields = tp._fields.values() if is_struct_type(tp) else ()
    return any(is_constexpr(field) or is_specializable_struct_type(field) for field in fields)


class Tuple3D:
    """`.x`, `.y` and `.z`, each of which is `dtype(factory(letter))`."""

    def __init__(self, factory: Callable[[str], Any], dtype: Any = Int32) -> None:
        self._read = lambda letter: dtype(factory(letter))

    x, y, z = (property(lambda self, letter=letter: self._read(letter)) for letter in "xyz")  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, "xyz")


@dataclass(frozen=True)
class MemRefType:
    pointer: PointerType
    layout: AnyLayout

    @classmethod
    def get(
        cls, elem_ty: Any, layout: Any, address_space: Any = AddressSpace.Register, alignment: int | None = None
    ) -> MemRefType:
        return cls(PointerType.get(elem_ty, address_space, alignment), layout_of(layout))


def memref_alloca(memref_type: Any, layout: Any) -> Tensor:
    """`make_rmem_tensor`, with the element type taken from `memref_type`."""
    if not isinstance(memref_type, MemRefType) or memref_type.pointer.address_space is not AddressSpace.Register:
        raise ArgumentError(f"memref_type: expected an fx.MemRefType in registers, but found {memref_type!r}")
    return make_rmem_tensor(layout, memref_type.pointer.element_type)


def make_ptr(result_type: Any, args: Any = (), *, dict_attrs: Any = None) -> Pointer:
    """A pointer to the one address in `args`; or in registers, to `dict_attrs["allocSize"]` new elements.

    With `args` of (pointer, stride, bytes, flags), a buffer pointer. The flags are always the target's own.
    """
    if isinstance(args, list | tuple) and len(args) == 4 and isinstance(args[0], Pointer):
        if build.constant_value(as_ir_value(args[1])) != 0:
            raise ArgumentError("args: only raw buffers, of stride 0, are supported")
        return make_buffer_ptr(assume(result_type, args[0]).recast(result_type.element_type), args[2])
    if isinstance(result_type, PointerType) and result_type.address_space is AddressSpace.Register:
        count = (dict_attrs or {}).get("allocSize")
        if not isinstance(count, int) or count < 1:
            raise ArgumentError(f"dict_attrs: registers need a positive allocSize, but found {dict_attrs!r}")
        return allocate_registers(result_type.element_type, count)
    return inttoptr(result_type, args)


def assume(result_type: Any, src: Any) -> Pointer:
    """The pointer `src`, promised to have the alignment of `result_type`. The simulator checks accesses against it."""
    pointer = as_pointer(src, "src")
    leaves.require(isinstance(result_type, PointerType), f"result_type: {result_type!r} is not an fx.PointerType")
    return replace(pointer.recast(pointer.dtype), base_alignment=result_type.alignment)
