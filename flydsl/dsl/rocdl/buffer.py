"""Buffer tensors: global memory behind a descriptor, with which the hardware checks the range of each access."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.control import branch
from flydsl.dsl.elements import stored_bits, stored_bytes, type_name, words
from flydsl.dsl.layout import cosize, get_leaves, leaves
from flydsl.dsl.layout.types import ComposedLayout
from flydsl.dsl.numeric import Int8, Int32, Int64, Numeric, Uint32
from flydsl.dsl.pointer import AddressSpace, Pointer, as_offset, as_pointer
from flydsl.dsl.tensor import Tensor, as_tensor, concatenate
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, TargetError
from flydsl.isa import build
from flydsl.isa.buffer import NONTEMPORAL, cache_bits

if TYPE_CHECKING:
    from mlir import ir

MOST_RECORDS = 0xFFFFFFFF
_PIECES = (16, 12, 8, 4, 2, 1)  # the bytes that one instruction can move


class Operands(NamedTuple):
    """How a buffer instruction names an address."""

    descriptor: ir.Value
    offset: ir.Value
    soffset: ir.Value


def _saturating_sum(a: ir.Value, b: ir.Value) -> ir.Value:
    """An offset that is out of range stays so."""
    first, second = Uint32(Int32.wrap(a)), Uint32(Int32.wrap(b))
    return Int32(arithmetic.binary("min", first, ~second) + second).ir_value()


def _i32(value: Any) -> ir.Value:
    return Int32(value).ir_value()


@dataclass(frozen=True, eq=False, repr=False)
class BufferPointer(Pointer):
    """Points `position` bytes and `offset` elements into the `limit` bytes at `base`, which never moves."""

    limit: Any = MOST_RECORDS
    position: Any = 0

    def _bytes(self, elements: Any) -> Any:
        bits = stored_bits(self.dtype)
        elements = leaves.widen(as_offset(elements))
        return leaves.mul(elements, bits // 8) if bits % 8 == 0 else leaves.div(leaves.mul(elements, bits), 8)

    def byte_offset(self) -> Any:
        return leaves.add(as_offset(self.position), self._bytes(self.offset))

    def _moved(self, offset: Any) -> Self:
        return replace(self, position=leaves.add(self.position, self._bytes(offset)))

    def _settled(self) -> Self:
        return replace(self, position=self.byte_offset(), base_alignment=self.alignment, offset=0)

    def __fly_carried__(self) -> Self:
        settled = Pointer.__fly_carried__(self)
        return replace(settled, position=Int64(settled.position))

    def ir_value(self) -> ir.Value:
        raise ArgumentError(f"{self} has no plain address; use the atoms of fx.rocdl, or the tensor it was made from")

    def unchecked(self, soffset: Any = 0) -> tuple[Pointer, Any]:
        """The same place as an ordinary pointer, and how many bytes from there on are in range."""
        offset = leaves.add(self.byte_offset(), self._bytes(soffset))
        plain = Pointer(self.base, Int8, AddressSpace.Global, self.alignment).advanced(offset).recast(self.dtype)
        return plain, arithmetic.where(offset < 0, Int64(0), Int64(self.limit) - offset)

    def operands(self, soffset: Any = 0) -> Operands:
        """`soffset` counts elements, and is the same in all of a wave's lanes."""
        trace.current_kernel("an access to a buffer")
        if self.beyond_4gib:
            # No 32-bit offset reaches everywhere, so the descriptor moves. Lanes that differ then take turns.
            plain, room = self.unchecked(soffset)
            records = arithmetic.binary("min", arithmetic.binary("max", room, 0), MOST_RECORDS)
            (descriptor,) = trace.instruction("buffer_descriptor", plain.ir_value(), records.ir_value())
            return Operands(descriptor, _i32(0), _i32(0))
        message = "a buffer offset is beyond 4 GiB, where it would wrap; slice the tensor before make_buffer_tensor"
        leaves.require(self.byte_offset() <= MOST_RECORDS, message)
        (descriptor,) = trace.instruction("buffer_descriptor", self.base, Int64(self.limit).ir_value())
        lanes = Int32(self.position) + Int32(self._bytes(self.offset))
        return Operands(descriptor, lanes.ir_value(), _i32(self._bytes(soffset)))

    def _pieces(self, size: int) -> list[tuple[BufferPointer, int]]:
        pieces, start, bytewise = [], 0, self.recast(Int8)
        while start < size:
            pieces.append((bytewise + start, next(piece for piece in _PIECES if piece <= size - start)))
            start += pieces[-1][1]
        return pieces

    def load_bytes(self, size: int, soffset: Any = 0, cache_modifier: int = 0) -> Any:
        """One instruction, giving whole registers or one narrower integer."""
        dtype, count = words(size)
        result = dtype.ir_type if count is None else Vector.make_type(count, dtype)
        cache = _i32(cache_bits(trace.current().target, cache_modifier))
        (value,) = trace.instruction("buffer_load", *self.operands(soffset), cache, results=[result])
        return arithmetic.as_operand(value)

    def store_bytes(self, data: Any, soffset: Any = 0, cache_modifier: int = 0) -> None:
        cache = _i32(cache_bits(trace.current().target, cache_modifier))
        descriptor, lanes, wave = self.operands(soffset)
        is_wide = data.dtype.width * getattr(data, "numel", 1) > 64
        if is_wide and trace.current().target.matrix == "mfma" and build.constant_value(wave) != 0:
            # With `soffset` in a register, LLVM 22 lets the next instruction overwrite the data before it is read.
            lanes, wave = _saturating_sum(lanes, wave), _i32(0)
        trace.instruction("buffer_store", data.ir_value(), descriptor, lanes, wave, cache)

    def load_typed(self, dtype: type[Numeric], count: int | None, cache_modifier: int = 0) -> Any:
        parts = [
            place.load_bytes(size, 0, cache_modifier) for place, size in self._pieces(stored_bytes(dtype, count or 1))
        ]
        lanes = concatenate([_as_vector(part).bitcast(Int8 if dtype.width > 32 else dtype) for part in parts]).bitcast(
            dtype
        )
        return lanes[0] if count is None else lanes

    def read(self, dtype: type[Numeric], count: int | None, alignment: int, **attributes: ir.Attribute) -> Any:
        return self.load_typed(dtype, count, _modifier(attributes))

    def write(self, value: Any, alignment: int, **attributes: ir.Attribute) -> None:
        self.store_typed(value, _modifier(attributes))

    def store_typed(self, value: Any, cache_modifier: int = 0) -> None:
        data = _as_vector(value)
        size = stored_bytes(data.dtype, data.numel)
        for place, piece in self._pieces(size):
            part = data if piece == size else data.bitcast(Int8)[place.offset : place.offset + piece]
            dtype, count = words(piece)
            place.store_bytes(part.bitcast(dtype) if count else part.bitcast(dtype)[0], 0, cache_modifier)

    def notation(self) -> str:
        return f"{type_name(self.dtype)}, buffer"


def _as_vector(value: Any) -> Vector:
    return value if isinstance(value, Vector) else Vector.from_elements([value])


def _modifier(attributes: dict[str, ir.Attribute]) -> int:
    if attributes.keys() - {"nontemporal", "invariant"}:
        raise ArgumentError("ptr: an access through a buffer descriptor cannot be atomic or volatile")
    return NONTEMPORAL if "nontemporal" in attributes else 0


def as_buffer(pointer: Any, user: object) -> BufferPointer:
    if not isinstance(pointer, BufferPointer):
        raise ArgumentError(
            f"{user} needs a buffer tensor, but has {pointer!r}; call fx.rocdl.make_buffer_tensor on it"
        )
    return pointer


def make_buffer_ptr(ptr: Any, num_records_bytes: Any = None) -> BufferPointer:
    """A pointer from which loads give 0, and to which stores vanish, from `num_records_bytes` on."""
    pointer, target = as_pointer(ptr), trace.current_target()
    if target.vendor != "amd":
        raise TargetError(f"{target} has no buffer descriptors; use fx.UniversalCopy with pred= instead")
    if isinstance(pointer, BufferPointer) or pointer.address_space is not AddressSpace.Global:
        raise ArgumentError(f"ptr: a buffer is made from plain global memory, not from {pointer}")
    limit = None if num_records_bytes is None else as_offset(num_records_bytes)
    if type(limit) is int and limit < 0:
        raise ArgumentError(f"num_records_bytes: {limit} is negative")
    huge = limit > MOST_RECORDS if type(limit) is int else pointer.beyond_4gib
    if limit is None:
        limit = 2**62 if huge else MOST_RECORDS
    elif type(limit) is not int:
        limit = arithmetic.binary("max", limit.to(Int64), 0)
        limit = limit if huge else arithmetic.binary("min", limit, MOST_RECORDS)
    return BufferPointer(pointer.ir_value(), pointer.dtype, AddressSpace.Global, pointer.alignment, 0, huge, limit)


def make_buffer_tensor(tensor: Any, max_size: bool = True, *, num_records_bytes: Any = None) -> Tensor:
    """The same tensor behind a descriptor. By default nothing is out of range; `max_size=False` ends it at `cosize`."""
    pointer, layout = as_pointer(as_tensor(tensor, "tensor").iter, "tensor"), tensor.layout
    if layout.is_static and not isinstance(layout, ComposedLayout):
        huge = stored_bytes(pointer.dtype, cosize(layout)) > MOST_RECORDS
        pointer = replace(pointer, beyond_4gib=huge)
    if num_records_bytes is None and not max_size:
        elements = leaves.widen(cosize(layout).unpack())
        for extent in get_leaves(layout.extents, dynamic_only=True):
            elements = arithmetic.where(extent == 0, Int64(0), elements)
        num_records_bytes = leaves.ceil_div(leaves.mul(elements, stored_bits(pointer.dtype)), 8)
    return Tensor(make_buffer_ptr(pointer, num_records_bytes), layout)


def s_buffer_load(ptr: Any, offset: Any, *, count: int = 1, cache_modifier: int = 0) -> Any:
    """`count` elements from a place that is the same in all of a wave's lanes, and that the kernel does not write."""
    pointer = as_buffer(ptr, "s_buffer_load") + offset
    size = stored_bytes(pointer.dtype, count) if isinstance(count, int) else None
    if size not in (4, 8, 16, 32, 64):
        raise ArgumentError(f"count: {count!r} of {pointer.dtype} are not 4, 8, 16, 32 or 64 bytes")
    # An invariant load from a uniform address is one that LLVM gives to the scalar unit.
    plain, room = pointer.unchecked()
    lanes = count if count > 1 else None

    def load() -> Any:
        return plain.fetch(pointer.dtype, lanes, 4, invariant=trace.parse_attribute("unit"))

    return branch(room >= size, load, lambda: pointer.load_typed(pointer.dtype, lanes, cache_modifier))
