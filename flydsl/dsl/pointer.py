"""Typed pointers into global, shared and register memory."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from flydsl.abi import PointerSpec
from flydsl.dsl import arithmetic, operations, trace
from flydsl.dsl.elements import check_alignment, stored_bits, stored_bytes, type_name
from flydsl.dsl.layout import int_tuple_add, leaves
from flydsl.dsl.layout.int_tuple import as_nested
from flydsl.dsl.layout.types import Swizzle
from flydsl.dsl.numeric import Boolean, Int8, Int32, Int64, Numeric, NumericMeta, Uint8, as_numeric, as_numeric_type
from flydsl.dsl.typing import VectorAlias
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir

    from flydsl.dsl.tensor import Tensor

_RUN_TIME_INDEX = -(2**31)  # how `llvm.getelementptr` marks an index that is an operand
_MOST_PRIVATE_BYTES = 512 * 1024  # the largest of any target


class AddressSpace(enum.IntEnum):
    Generic = 0
    Global = 1
    Shared = 2
    Register = 3


def as_address_space(value: Any) -> AddressSpace:
    try:
        return AddressSpace(value)
    except ValueError:
        raise ArgumentError(f"address_space: {value!r} is not an fx.AddressSpace") from None


def llvm_pointer_type(space: AddressSpace) -> ir.Type:
    private = 5 if trace.current().target.vendor == "amd" else 0
    return trace.parse_type(f"!llvm.ptr<{(0, 1, 3, private)[space]}>")


def as_offset(value: Any) -> Any:
    """A Python int or a run-time integer."""
    offset = as_nested(value, "offset")
    while isinstance(offset, tuple) and len(offset) == 1:
        (offset,) = offset
    if offset is None or isinstance(offset, tuple | leaves.Basis):
        raise ArgumentError(f"offset: {leaves.show(offset)} is not a single integer")
    return offset


@dataclass(frozen=True, init=False)
class PointerType:
    """`PointerType(other)` is a copy of `other`."""

    element_type: type[Numeric]
    address_space: AddressSpace
    alignment: int

    def __init__(self, element_type: Any, address_space: Any = None, alignment: int | None = None) -> None:
        fields = {"element_type": element_type, "address_space": address_space, "alignment": alignment}
        if address_space is None and not isinstance(element_type, PointerType):
            raise ArgumentError(f"{element_type!r} is not a pointer type; make one with PointerType.get")
        vars(self).update(vars(element_type) if address_space is None else fields)

    @classmethod
    def get(cls, elem_ty: Any, address_space: Any = AddressSpace.Global, alignment: int | None = None) -> PointerType:
        dtype = as_numeric_type(elem_ty, "elem_ty")
        natural = stored_bytes(dtype)
        return cls(dtype, as_address_space(address_space), natural if alignment is None else check_alignment(alignment))


@dataclass(frozen=True, eq=False, repr=False)
class Pointer:
    """Points `offset` elements past `base`, which is an LLVM pointer in a kernel and an i64 on the host.

    Static offsets only accumulate, so that each becomes the immediate of the access that finally uses it.
    """

    base: ir.Value
    dtype: type[Numeric]
    address_space: AddressSpace
    base_alignment: int
    offset: int = 0
    beyond_4gib: bool = False  # the tensor behind it is known to span more than a 32-bit byte offset can

    @property
    def element_type(self) -> type[Numeric]:
        return self.dtype

    value_type = element_type

    @property
    def memspace(self) -> AddressSpace:
        return self.address_space

    @property
    def alignment(self) -> int:
        """In bytes, as far as is known while tracing."""
        return math.gcd(self.base_alignment, self.offset * stored_bits(self.dtype) // 8)

    def _stepped(self, address: ir.Value, offset: Any) -> ir.Value:
        bits = stored_bits(self.dtype)
        if bits % 8:
            offset = leaves.mul(offset, bits)
            leaves.require(leaves.mod(offset, 8) == 0, f"an offset into {self.dtype} elements is not whole bytes")
            offset, bits = leaves.div(offset, 8), 8
        if not trace.current().is_kernel:
            return (Int64.wrap(address) + Int64(offset) * (bits // 8)).ir_value()
        if type(offset) is int and abs(offset) < 2**28:
            index, operands = offset, []
        else:
            offset = as_numeric(offset)
            index, operands = _RUN_TIME_INDEX, [(offset if offset.signed else offset.to(Int64)).ir_value()]
        indices, element = trace.parse_attribute(f"array<i32: {index}>"), trace.parse_attribute(f"i{bits}")
        return trace.op(
            "llvm.getelementptr", address.type, address, *operands, rawConstantIndices=indices, elem_type=element
        )

    def ir_value(self) -> ir.Value:
        return self._stepped(self.base, self.offset) if self.offset else self.base

    @property
    def llvm_ptr(self) -> ir.Value:
        return to_llvm_ptr(self)

    def with_address(self, address: ir.Value) -> Self:
        """A pointer like this one, to an address that is aligned at least as well."""
        return replace(self, base=address, base_alignment=self.alignment, offset=0)

    def advanced(self, offset: Any, multiple: int = 1) -> Self:
        """Moves by `offset` elements. A run-time offset is known to be a multiple of `multiple`."""
        if type(offset) is int:
            return replace(self, offset=self.offset + offset) if offset else self
        alignment = math.gcd(self.base_alignment, stored_bytes(self.dtype, multiple))
        return replace(self._moved(offset), base_alignment=alignment)

    def _moved(self, offset: Any) -> Self:
        return replace(self, base=self._stepped(self.base, offset))

    def _settled(self) -> Self:
        """The same place with no static offset."""
        return self.with_address(self.ir_value())

    def recast(self, dtype: type[Numeric]) -> Self:
        return replace(self._settled(), dtype=dtype)

    def __add__(self, offset: Any) -> Self:
        return self.advanced(as_offset(offset))

    __radd__ = __add__

    def __sub__(self, offset: Any) -> Self:
        return self.advanced(-leaves.widen(as_offset(offset)))

    def read(self, dtype: type[Numeric], count: int | None, alignment: int, **attributes: ir.Attribute) -> Any:
        """`fetch`, for a type that is whole bytes."""
        result = dtype.ir_type if count is None else trace.parse_type(f"vector<{count}x{dtype.ir_name}>")
        value = trace.op(
            "llvm.load", result, self.ir_value(), alignment=trace.parse_attribute(str(alignment)), **attributes
        )
        return dtype.wrap(value) if count is None else Vector.wrap(value, count, dtype)

    def write(self, value: Any, alignment: int, **attributes: ir.Attribute) -> None:
        """`put`, for a type that is whole bytes."""
        attributes["alignment"] = trace.parse_attribute(str(alignment))
        trace.create("llvm.store", (), (value.ir_value(), self.ir_value()), attributes)

    def fetch(self, dtype: type[Numeric], count: int | None, alignment: int, **attributes: ir.Attribute) -> Any:
        """A scalar, or a vector of `count` elements, in one access. `attributes` are those of `llvm.load`."""
        trace.current_kernel("a load from memory")
        if dtype is Boolean:
            return self.fetch(Int8, count, alignment, **attributes) != Int8(0)
        if dtype.width % 8:
            return self.fetch(Int8, _packed_bytes(dtype, count), alignment, **attributes).bitcast(dtype)
        return self.read(dtype, count, alignment, **attributes)

    def put(self, value: Any, alignment: int, **attributes: ir.Attribute) -> None:
        """Stores a scalar or a vector as its own type."""
        trace.current_kernel("a store to memory")
        if value.dtype is Boolean:
            value = value.to(Int8)
        elif value.dtype.width % 8:
            _packed_bytes(value.dtype, getattr(value, "numel", None))
            value = value.bitcast(Int8)
        self.write(value, alignment, **attributes)

    def converted(self, value: Any) -> Any:
        """`value` as this pointer's element type."""
        if isinstance(value, Vector) and self.dtype in (Int8, Uint8) and value.dtype.width > 8:
            raise ArgumentError(
                f"value: storing {value!r} through a pointer to bytes could mean two things; "
                f"convert it with .to({self.dtype}), or keep its bits with fx.recast_iter({value.dtype}, pointer)"
            )
        return arithmetic.cast(value, self.dtype)

    def load(self, dtype: Any = None) -> Any:
        """One element; or whatever a scalar or vector type `dtype` finds at this address."""
        return self.fetch(*loaded_type(self.dtype if dtype is None else dtype), self.alignment)

    def store(self, value: Any) -> None:
        """Converts a scalar or a vector to the element type, and stores it."""
        self.put(self.converted(value), self.alignment)

    def _address_of(self, offset: Any) -> Pointer:
        return self + offset

    def _store_vector(self, vector: Vector, alignment: int | None = None) -> None:
        self.put(self.converted(vector), self.alignment if alignment is None else check_alignment(alignment))

    def __getitem__(self, offset: Any) -> Any:
        return (self + offset).load()

    def __setitem__(self, offset: Any, value: Any) -> None:
        (self + offset).store(value)

    def __iter__(self) -> Any:
        raise ArgumentError("a pointer has no length to iterate over; make a tensor of it with .view(layout)")

    def view(self, layout: Any) -> Tensor:
        return operations.make_view(self, layout)

    def __fly_settled__(self) -> Self:
        return self._settled() if self.offset else self

    def __fly_carried__(self) -> Self:
        natural = min(self.alignment, stored_bytes(self.dtype))
        return replace(self._settled(), base_alignment=natural)

    def __repr__(self) -> str:
        return f"Pointer<{self.notation()}{self.alignment_note()}>"

    def notation(self) -> str:
        return f"{type_name(self.dtype)}, {self.address_space.name.lower()}"

    def alignment_note(self) -> str:
        is_news = self.alignment != stored_bytes(self.dtype) and self.address_space is not AddressSpace.Register
        return f", align<{self.alignment}>" if is_news else ""

    @property
    def type(self) -> PointerType:
        return PointerType(self.dtype, self.address_space, self.alignment)


def _packed_bytes(dtype: type[Numeric], count: int | None) -> int:
    if count is None or count * dtype.width % 8:
        raise ArgumentError(f"{count or 1} {dtype} is not a whole number of bytes; load and store them as vectors")
    return count * dtype.width // 8


def loaded_type(dtype: Any) -> tuple[type[Numeric], int | None]:
    """The element type and the vector length (None for a scalar) that a type names."""
    if isinstance(dtype, VectorAlias):
        return dtype.dtype, dtype.lanes
    if not isinstance(dtype, NumericMeta):
        dtype = getattr(dtype, "ir_type", dtype)
    if trace.is_ir_type(dtype) and isinstance(dtype, trace.ir.VectorType):
        return as_numeric_type(dtype.element_type), dtype.shape[0]
    return as_numeric_type(dtype), None


@dataclass(frozen=True, eq=False, repr=False)
class SwizzledPointer:
    """Points at `pointer + swizzle(offset)`."""

    pointer: Pointer
    swizzle: Swizzle
    offset: Any = 0

    def resolved(self) -> Pointer:
        return self.pointer + self.swizzle(self.offset)

    def _address_of(self, offset: Any) -> Pointer:
        return self.resolved() + offset

    def __add__(self, offset: Any) -> SwizzledPointer:
        return replace(self, offset=leaves.add(self.offset, as_offset(offset)))

    def __sub__(self, offset: Any) -> SwizzledPointer:
        return replace(self, offset=leaves.sub(self.offset, as_offset(offset)))

    def __getitem__(self, offset: Any) -> Any:
        return (self + offset).load()

    def __setitem__(self, offset: Any, value: Any) -> None:
        (self + offset).store(value)

    def load(self, dtype: Any = None) -> Any:
        return self.resolved().load(dtype)

    def store(self, value: Any) -> None:
        self.resolved().store(value)

    def view(self, layout: Any) -> Tensor:
        return operations.make_view(self, layout)

    def __repr__(self) -> str:
        return f"Pointer<{self.pointer.notation()}, {self.swizzle}>"


def as_pointer(value: Any, argument: str = "ptr") -> Pointer:
    if isinstance(value, SwizzledPointer):
        return value.resolved()
    if not isinstance(value, Pointer):
        hint = "; fx.get_iter gives a tensor's" if hasattr(value, "layout") else ""
        raise ArgumentError(f"{argument}: expected a pointer, but found {value!r}{hint}")
    return value


def pointer_from_spec(spec: PointerSpec, ir_value: ir.Value) -> Pointer:
    return Pointer(ir_value, as_numeric_type(spec.dtype), as_address_space(spec.address_space), spec.alignment)


def add_offset(ptr: Any, offset: Any) -> Any:
    if isinstance(ptr, Pointer | SwizzledPointer):
        return ptr + offset
    return int_tuple_add(ptr, offset)


def ptr_load(ptr: Any, result_type: Any = None) -> Any:
    return as_pointer(ptr).load(result_type)


def ptr_store(value: Any, ptr: Any) -> None:
    as_pointer(ptr).store(value)


def recast_iter(result_type: Any, src: Any) -> Pointer:
    """The same address as a pointer to another scalar class. A `PointerType` also asserts an alignment."""
    pointer = as_pointer(src, "src")
    if not isinstance(result_type, PointerType):
        return pointer.recast(as_numeric_type(result_type, "result_type"))
    if result_type.address_space is not pointer.address_space:
        raise ArgumentError(f"result_type: it is in {result_type.address_space.name} memory, but src is {pointer}")
    return replace(pointer.recast(result_type.element_type), base_alignment=result_type.alignment)


def ptrtoint(ptr: Any) -> Numeric:
    """The address: an Int32 in shared memory, and otherwise an Int64."""
    pointer = as_pointer(ptr)
    if pointer.address_space is AddressSpace.Register:
        raise ArgumentError("ptr: registers have no address")
    if not trace.current().is_kernel:
        return Int64.wrap(pointer.ir_value())
    dtype = Int32 if pointer.address_space is AddressSpace.Shared else Int64
    return dtype.wrap(trace.op("llvm.ptrtoint", dtype.ir_type, pointer.ir_value()))


def inttoptr(result_type: Any, src: Any) -> Pointer:
    if not isinstance(result_type, PointerType) or result_type.address_space is AddressSpace.Register:
        raise ArgumentError(f"result_type: expected an fx.PointerType outside registers, but found {result_type!r}")
    address = Int64(as_offset(src)).ir_value()
    if trace.current().is_kernel:
        address = trace.op("llvm.inttoptr", llvm_pointer_type(result_type.address_space), address)
    return Pointer(address, result_type.element_type, result_type.address_space, result_type.alignment)


def to_llvm_ptr(ptr: Any) -> ir.Value:
    trace.current_kernel("to_llvm_ptr")
    return as_pointer(ptr).ir_value()


def apply_swizzle(ptr: Any, swizzle: Any) -> SwizzledPointer:
    """A pointer whose offsets from here, in elements, pass through `swizzle`."""
    if not isinstance(swizzle, Swizzle):
        raise ArgumentError(f"swizzle: expected a swizzle, but found {swizzle!r}")
    return SwizzledPointer(as_pointer(ptr), swizzle)


def allocate_registers(dtype: type[Numeric], count: int) -> Pointer:
    """Room for `count` elements, which LLVM turns into registers if every offset into it is static."""
    prologue, alignment = trace.current_kernel("a register tensor").prologue, 16
    bits = stored_bits(dtype)
    if count * bits > 8 * _MOST_PRIVATE_BYTES:
        raise ArgumentError(
            f"a register tensor of {count:,} {dtype} is more than the {_MOST_PRIVATE_BYTES:,} B that a thread can spill"
        )
    element, count = (dtype.ir_name, count) if dtype.width % 8 == 0 else ("i8", -(-count * bits // 8))
    attributes = {
        "elem_type": trace.parse_attribute(f"!llvm.array<{max(count, 1)} x {element}>"),
        "alignment": trace.parse_attribute(str(alignment)),
    }
    result = llvm_pointer_type(AddressSpace.Register)
    address = trace.create("llvm.alloca", [result], [trace.constant(1, "i32")], attributes, point=prologue).result
    return Pointer(address, dtype, AddressSpace.Register, alignment)
