"""Copies and atomics between registers and a buffer tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from flydsl.dsl import atomics, trace
from flydsl.dsl.atomics import AtomicOp
from flydsl.dsl.copies.atom import CopyAtom, CopyOp, when
from flydsl.dsl.copies.universal import AtomicCopy
from flydsl.dsl.elements import words
from flydsl.dsl.numeric import Boolean, Int32, as_numeric_type
from flydsl.dsl.pointer import Pointer, as_offset
from flydsl.dsl.rocdl.buffer import BufferPointer, as_buffer
from flydsl.errors import ArgumentError
from flydsl.isa.buffer import has_buffer_atomic


@dataclass(frozen=True, repr=False)
class BufferCopy(CopyOp):
    """One load from a buffer tensor, or one store to it. A `cache_modifier` of 2 is non-temporal.

    The field `soffset` is an extra offset in elements, which must be the same in all of a wave's lanes.
    """

    bit_size: int
    cache_modifier: int = 0

    fields: ClassVar[Mapping[str, Any]] = {"soffset": 0}

    def __post_init__(self) -> None:
        if self.bit_size not in (8, 16, 32, 64, 96, 128):
            raise ArgumentError(f"bit_size: {self.bit_size!r} is not 8, 16, 32, 64, 96 or 128")
        if self.cache_modifier not in range(32):
            raise ArgumentError(f"cache_modifier: {self.cache_modifier!r} is not a set of cache bits, from 0 to 31")

    def __repr__(self) -> str:
        return f"BufferCopy{self.bit_size}b"

    def narrowed(self, bits: int) -> CopyOp:
        return replace(self, bit_size=bits)

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        if not isinstance(destination, BufferPointer):
            as_buffer(source if source.address_space <= destination.address_space else destination, self)
        size, soffset = self.bit_size // 8, as_offset(atom.state["soffset"])

        def move() -> None:
            if isinstance(source, BufferPointer):
                data = source.load_bytes(size, soffset, self.cache_modifier)
            else:
                data = source.fetch(*words(size), source.alignment)
            if isinstance(destination, BufferPointer):
                destination.store_bytes(data, soffset, self.cache_modifier)
            else:
                destination.put(data, destination.alignment)

        when(pred, move)


def _of_width(bits: int) -> Callable[..., BufferCopy]:
    def make(cache_modifier: int = 0) -> BufferCopy:
        return BufferCopy(bits, cache_modifier)

    make.__name__ = make.__qualname__ = f"BufferCopy{bits}b"
    return make


BufferCopy8b, BufferCopy16b, BufferCopy32b, BufferCopy64b, BufferCopy128b = map(_of_width, (8, 16, 32, 64, 128))


class BufferAtomic(AtomicCopy):
    """Combines each value of the source into a buffer tensor, atomically. Out of range, nothing happens."""

    fields: ClassVar[Mapping[str, Any]] = {"soffset": 0}

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        buffer, soffset = as_buffer(destination, "BufferAtomic"), as_offset(atom.state["soffset"])
        value = self.operand(source, buffer)
        operation = atomics.typed_operation(self.atomic_op.value, value.dtype)
        if has_buffer_atomic(trace.current().target, operation, value.type_text()):
            operands = (value.ir_value(), *buffer.operands(soffset), Int32(0).ir_value())
            when(pred, lambda: trace.instruction(f"buffer_atomic.{operation}", *operands))
            return
        # The chip has no such instruction, so the range is checked here and an ordinary atomic does the work.
        plain, room = buffer.unchecked(soffset)
        inside = room >= self.bit_size // 8
        when(
            inside if pred is None else inside & pred,
            lambda: atomics.update(self.atomic_op.value, plain, value, "agent"),
        )


def BufferAtomicAdd(val_type: Any) -> BufferAtomic:
    return BufferAtomic(AtomicOp.Add, val_type)


def BufferAtomicMax(val_type: Any) -> BufferAtomic:
    return BufferAtomic(AtomicOp.Max, val_type)


def BufferAtomicMin(val_type: Any) -> BufferAtomic:
    return BufferAtomic(AtomicOp.Min, val_type)


def BufferAtomicPkAdd(val_type: Any) -> BufferAtomic:
    """Adds two neighbouring 16-bit floats."""
    dtype = as_numeric_type(val_type, "val_type")
    if not dtype.is_float or dtype.width != 16:
        raise ArgumentError(f"val_type: a packed addition takes Float16 or BFloat16, not {dtype}")
    return BufferAtomic(AtomicOp.Add, dtype, lanes=2)
