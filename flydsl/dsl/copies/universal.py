"""The copy operations that every target has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from flydsl.dsl import atomics, trace
from flydsl.dsl.atomics import AtomicOp
from flydsl.dsl.control import branch
from flydsl.dsl.copies.atom import CopyAtom, CopyOp, when
from flydsl.dsl.elements import stored_bits, words
from flydsl.dsl.numeric import Boolean, Int8, Int16, Int32, Numeric, as_numeric_type
from flydsl.dsl.pointer import AddressSpace, Pointer
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir

# For each cache policy, what NVIDIA's loads and stores add to their names.
_PTX_POLICIES = {None: ("", ""), "streaming": (".nc.L1::no_allocate", ".cs"), "readonly": (".nc", "")}
_WIDEST_BITS = 128


def _ptx_registers(data: Any) -> list[ir.Value]:
    parts = list(data) if isinstance(data, Vector) else [data.to(Int16) if data.dtype is Int8 else data]
    return [part.ir_value() for part in parts]


@dataclass(frozen=True, repr=False)
class UniversalCopy(CopyOp):
    """One access of `bit_size` bits, which must be aligned to its size, between global, shared and register memory.

    `cache` is "streaming" for global data that is touched once, or "readonly". With either, nothing that a load reads
    may have been written earlier in the same kernel; with "readonly", nor later.
    """

    bit_size: int
    cache: str | None = None

    def __post_init__(self) -> None:
        if self.bit_size not in (8, 16, 32, 64, 128, 256, 512):
            raise ArgumentError(f"bit_size: {self.bit_size!r} is not a power of two from 8 to 512")
        if self.cache not in _PTX_POLICIES:
            raise ArgumentError(f"cache: {self.cache!r} is not None, 'streaming' or 'readonly'")

    def __repr__(self) -> str:
        return f"UniversalCopy{self.bit_size}b"

    def narrowed(self, bits: int) -> CopyOp:
        return replace(self, bit_size=bits)

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        if pred is not None and destination.address_space is AddressSpace.Register and self._has_ptx(source):
            self._write(destination, self._read_ptx(source, self._read(destination), pred))
        elif pred is not None and source.address_space is AddressSpace.Register and self._has_ptx(destination):
            self._write_ptx(destination, self._read(source), pred)
        elif pred is not None and destination.address_space is AddressSpace.Register:
            self._write(destination, self._read_or_keep(source, self._read(destination), pred))
        else:
            when(pred, lambda: self._write(destination, self._read(source)))

    def _has_ptx(self, pointer: Pointer) -> bool:
        is_global = pointer.address_space is AddressSpace.Global
        return is_global and self.bit_size <= _WIDEST_BITS and trace.current().target.vendor == "nvidia"

    def _alignment(self, pointer: Pointer) -> int:
        size = min(self.bit_size, _WIDEST_BITS) // 8
        return min(size, pointer.alignment) if pointer.address_space is AddressSpace.Register else size

    def _hint(self, pointer: Pointer, *, loading: bool) -> dict[str, ir.Attribute]:
        name = "nontemporal" if self.cache == "streaming" else "invariant" if self.cache and loading else None
        return {name: trace.parse_attribute("unit")} if name and pointer.address_space is AddressSpace.Global else {}

    def _read(self, pointer: Pointer) -> Any:
        if self.cache == "streaming" and self._has_ptx(pointer):
            return self._read_ptx(pointer, None, None)
        return pointer.fetch(*words(self.bit_size // 8), self._alignment(pointer), **self._hint(pointer, loading=True))

    def _write(self, pointer: Pointer, data: Any) -> None:
        if self.cache == "streaming" and self._has_ptx(pointer):
            self._write_ptx(pointer, data, None)
        else:
            pointer.put(data, self._alignment(pointer), **self._hint(pointer, loading=False))

    def _read_or_keep(self, pointer: Pointer, kept: Any, pred: Boolean) -> Any:
        """Registers leave the branch one by one. As a vector, LLVM may unpack them inside it, and so wait there."""
        if not isinstance(kept, Vector):
            return branch(pred, lambda: self._read(pointer), lambda: kept)
        old = list(kept)
        return Vector.from_elements(branch(pred, lambda: list(self._read(pointer)), lambda: old))

    def _read_ptx(self, pointer: Pointer, kept: Any, pred: Boolean | None) -> Any:
        size, policy = self.bit_size // 8, _PTX_POLICIES[self.cache][0]
        if pred is None:
            registers = trace.instruction(f"load.{size}", pointer.ir_value(), cache=policy)
        else:
            operands = (*_ptx_registers(kept), pointer.ir_value(), pred.ir_value())
            registers = trace.instruction(f"load_if.{size}", *operands, cache=policy)
        dtype, count = words(self.bit_size // 8)
        if count is None:
            return (Int32 if dtype is Int32 else Int16).wrap(registers[0]).to(dtype)
        return Vector.wrap(trace.op("vector.from_elements", Vector.make_type(count, dtype), *registers), count, dtype)

    def _write_ptx(self, pointer: Pointer, data: Any, pred: Boolean | None) -> None:
        name, guard = ("store", []) if pred is None else ("store_if", [pred.ir_value()])
        operands = (*_ptx_registers(data), pointer.ir_value(), *guard)
        trace.instruction(f"{name}.{self.bit_size // 8}", *operands, cache=_PTX_POLICIES[self.cache][1])


def _of_width(bits: int) -> Callable[..., UniversalCopy]:
    def make(cache: str | None = None) -> UniversalCopy:
        return UniversalCopy(bits, cache)

    make.__name__ = make.__qualname__ = f"UniversalCopy{bits}b"
    return make


UniversalCopy8b, UniversalCopy16b, UniversalCopy32b = map(_of_width, (8, 16, 32))
UniversalCopy64b, UniversalCopy128b = map(_of_width, (64, 128))


@dataclass(frozen=True, init=False)
class AtomicCopy(CopyOp):
    """Combines `lanes` values of the source into the destination."""

    atomic_op: AtomicOp
    val_type: type[Numeric]
    lanes: int
    syncscope: str

    def __init__(self, atomic_op: AtomicOp, val_type: Any, syncscope: str = "", *, lanes: int = 1) -> None:
        if not isinstance(atomic_op, AtomicOp):
            raise ArgumentError(f"atomic_op: {atomic_op!r} is not an fx.AtomicOp")
        dtype = as_numeric_type(val_type, "val_type")
        atomics.typed_operation(atomic_op.value, dtype)
        vars(self).update(
            atomic_op=atomic_op, val_type=dtype, lanes=lanes, syncscope=syncscope, bit_size=lanes * stored_bits(dtype)
        )

    def operand(self, source: Pointer, destination: Pointer) -> Any:
        for side, pointer in (("src", source), ("dst", destination)):
            if pointer.dtype.ir_name != self.val_type.ir_name:
                raise ArgumentError(f"{side}: its elements are {pointer.dtype}, but the atom's are {self.val_type}")
        # The destination decides the sign, which an MLIR type given as `val_type` cannot.
        return source.fetch(destination.dtype, self.lanes if self.lanes > 1 else None, source.alignment)


class UniversalAtomic(AtomicCopy):
    """Combines each value of the source into global or shared memory, atomically."""

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        operation = self.atomic_op.value
        when(pred, lambda: atomics.update(operation, destination, self.operand(source, destination), self.syncscope))


def _of_operation(atomic_op: AtomicOp) -> Callable[..., UniversalAtomic]:
    def make(val_type: Any, syncscope: str = "") -> UniversalAtomic:
        return UniversalAtomic(atomic_op, val_type, syncscope)

    make.__name__ = make.__qualname__ = f"UniversalAtomic{atomic_op.name}"
    return make


UniversalAtomicAdd = _of_operation(AtomicOp.Add)
UniversalAtomicMax = _of_operation(AtomicOp.Max)
UniversalAtomicMin = _of_operation(AtomicOp.Min)
UniversalAtomicAnd = _of_operation(AtomicOp.And)
UniversalAtomicOr = _of_operation(AtomicOp.Or)
UniversalAtomicInc = _of_operation(AtomicOp.Inc)
UniversalAtomicDec = _of_operation(AtomicOp.Dec)
