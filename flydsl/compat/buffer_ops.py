"""A buffer without a layout or an element type, and loads and stores at offsets into it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flydsl.dsl import arithmetic
from flydsl.dsl.control import branch
from flydsl.dsl.elements import stored_bytes
from flydsl.dsl.layout import leaves
from flydsl.dsl.numeric import Boolean, Float32, Int8, as_numeric_type
from flydsl.dsl.pointer import as_offset
from flydsl.dsl.rocdl.buffer import BufferPointer, as_buffer, make_buffer_ptr, make_buffer_tensor
from flydsl.dsl.tensor import Tensor
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir


@dataclass(frozen=True, eq=False)
class BufferResourceDescriptor:
    """A range of global memory. Offsets count from its start."""

    start: BufferPointer

    @classmethod
    def from_memref(
        cls, memref_val: Any, stride: int = 0, max_size: bool = True, *, num_records_bytes: Any = None
    ) -> BufferResourceDescriptor:
        if stride != 0:
            raise ArgumentError(f"stride: only raw buffers, of stride 0, are supported, not {stride!r}")
        if isinstance(memref_val, Tensor):
            return get_buffer_rsrc(make_buffer_tensor(memref_val, max_size, num_records_bytes=num_records_bytes).iter)
        return get_buffer_rsrc(make_buffer_ptr(memref_val, num_records_bytes))

    @property
    def rsrc(self) -> BufferResourceDescriptor:
        return self

    def ir_value(self) -> ir.Value:
        """The `!llvm.ptr<8>` that LLVM's intrinsics take."""
        return self.start.operands().descriptor


create_buffer_resource = BufferResourceDescriptor.from_memref


def get_buffer_rsrc(ptr: Any) -> BufferResourceDescriptor:
    """The whole buffer into which `ptr` points."""
    pointer = as_buffer(ptr, "get_buffer_rsrc")
    start = BufferPointer(pointer.base, Int8, pointer.address_space, 1, 0, pointer.beyond_4gib, pointer.limit)
    return BufferResourceDescriptor(start)


def _place(rsrc: Any, offset: Any, scale: int, soffset_bytes: Any) -> BufferPointer:
    if not isinstance(rsrc, BufferResourceDescriptor):
        raise ArgumentError(f"rsrc: expected the result of create_buffer_resource, but found {rsrc!r}")
    position = leaves.mul(leaves.widen(as_offset(offset)), scale)
    position = leaves.add(position, 0 if soffset_bytes is None else as_offset(soffset_bytes))
    return rsrc.start + position


def buffer_load(
    rsrc: Any,
    offset: Any,
    vec_width: int = 4,
    dtype: Any = None,
    mask: Any = None,
    cache_modifier: int = 0,
    soffset_bytes: Any = None,
) -> Any:
    """`vec_width` elements of `dtype` (Float32 by default) at `offset` elements; zeros where `mask` is false."""
    element = Float32 if dtype is None else as_numeric_type(dtype)
    if not isinstance(vec_width, int) or vec_width < 1 or element.width % 8:
        raise ArgumentError(f"vec_width: cannot load {vec_width!r} of {element}")
    place, count = _place(rsrc, offset, stored_bytes(element), soffset_bytes), vec_width if vec_width > 1 else None

    def load() -> Any:
        return place.load_typed(element, count, cache_modifier)

    def zeros() -> Any:
        return element(0) if count is None else Vector.filled(count, 0, element)

    return load() if mask is None else branch(mask, load, zeros)


def buffer_store(
    data: Any,
    rsrc: Any,
    offset: Any,
    mask: Any = None,
    cache_modifier: int = 0,
    *,
    soffset_bytes: Any = None,
    offset_is_bytes: bool = False,
) -> None:
    """Stores a scalar or a vector at `offset` of its own elements, where `mask` is true."""
    value = arithmetic.as_operand(data, "data")
    value = value.to(Int8) if value.dtype is Boolean else value
    place = _place(rsrc, offset, 1 if offset_is_bytes else stored_bytes(value.dtype), soffset_bytes)
    branch(True if mask is None else mask, lambda: place.store_typed(value, cache_modifier))
