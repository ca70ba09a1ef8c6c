"""Spellings that take a type where the rest of the language takes a value. A static value is its own type here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from flydsl.dsl.layout import leaves, make_composed_layout, make_int_tuple, make_layout, make_tile
from flydsl.dsl.layout.types import AnyLayout, layout_of
from flydsl.dsl.pointer import AddressSpace, Pointer, PointerType, allocate_registers, as_pointer, inttoptr
from flydsl.dsl.tensor import Tensor, make_rmem_tensor
from flydsl.errors import ArgumentError


class IntTupleType:
    get = staticmethod(make_int_tuple)


class LayoutType:
    get = staticmethod(make_layout)


class ComposedLayoutType:
    get = staticmethod(make_composed_layout)


class TileType:
    @staticmethod
    def get(modes: Any) -> Any:
        return make_tile(*modes)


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
    """A pointer to the one address in `args`; or in registers, to `dict_attrs["allocSize"]` new elements."""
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
