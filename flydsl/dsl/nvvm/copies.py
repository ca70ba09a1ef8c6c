"""Copies that each thread or warp makes for itself: `cp.async`, `ldmatrix` and `stmatrix`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.copies.atom import AtomLayouts, CopyAtom, CopyOp, when
from flydsl.dsl.elements import stored_bits
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.numeric import Boolean, Int32
from flydsl.dsl.nvvm.operands import execute, integer, pointer_in, require, static_integer
from flydsl.dsl.pointer import AddressSpace, Pointer
from flydsl.dsl.tensor import Tensor, contiguous_run
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir


@dataclass(frozen=True, repr=False)
class CpAsync(CopyOp):
    """From global to shared memory. The data is there once `cp_async_wait` has passed the next `cp_async_commit`.

    With `zero_fill`, a call whose `pred` is false writes zeros. `src_bytes` reads only so many, and fills the rest.
    """

    bit_size: int
    zero_fill: bool = False

    fields: ClassVar[Mapping[str, Any]] = {"src_bytes": None}

    def __post_init__(self) -> None:
        if self.bit_size not in (32, 64, 128):
            raise ArgumentError(f"bit_size: cp.async moves 32, 64 or 128 bits, not {self.bit_size!r}")

    def __repr__(self) -> str:
        return f"CpAsync{self.bit_size}b"

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        require(self, "cp_async_commit")
        if self.zero_fill and pred is not None:  # a call that is statically off still has zeros to write
            entries = pred if isinstance(pred, Tensor | Vector | tuple | list) else [pred]
            pred = [Boolean.wrap(arithmetic.truth(entry).ir_value()) for entry in entries]
        super().copy(atom, src, dst, pred)

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        size, given = self.bit_size // 8, atom.state["src_bytes"]
        name = f"cp_async.{size}"
        operands = [
            pointer_in(AddressSpace.Shared, destination, "dst").ir_value(),
            pointer_in(AddressSpace.Global, source, "src").ir_value(),
        ]
        if given is not None or (self.zero_fill and pred is not None):
            present = integer(size if given is None else given, "src_bytes", 0, size)
            if self.zero_fill and pred is not None:
                present, pred = pred.select(present, Int32(0)), None
            name, operands = f"cp_async_fill.{size}", [*operands, present.ir_value()]
        when(pred, lambda: trace.instruction(name, *operands))


CpAsync32b, CpAsync64b, CpAsync128b = (partial(CpAsync, bits) for bits in (32, 64, 128))


def cp_async_commit() -> None:
    """Closes this thread's group of `CpAsync` copies."""
    execute("cp_async_commit", "cp_async_commit")


def cp_async_wait(pending: int = 0) -> None:
    """Waits until at most this thread's `pending` newest groups are unfinished."""
    require("cp_async_wait", "cp_async_wait")
    trace.instruction("cp_async_wait", Int32(static_integer(pending, "pending", 0, 63)).ir_value())


@dataclass(frozen=True, init=False, repr=False)
class _MatrixCopy(CopyOp):
    """A warp moves `count` matrices of 8 rows of 16 bytes. A lane names one row, and holds 4 bytes of each matrix."""

    count: int
    transposed: bool
    bit_size: int

    def __init__(self, count: int = 4, transposed: bool = False) -> None:
        if count not in (1, 2, 4):
            raise ArgumentError(f"count: a warp moves 1, 2 or 4 matrices at once, not {count!r}")
        vars(self).update(count=int(count), transposed=bool(transposed), bit_size=32 * int(count))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.count}{', transposed=True' * self.transposed})"

    @property
    def _instruction(self) -> str:
        return f"{type(self).__name__.lower()}.x{self.count}{'.trans' * self.transposed}"

    def _rows_and_registers(self, val_bits: int) -> tuple[Layout, Layout]:
        if val_bits not in ((16,) if self.transposed else (8, 16, 32)):
            raise ArgumentError(f"elem_type: {self} cannot move {val_bits}-bit elements")
        row, packed = 128 // val_bits, 32 // val_bits
        rows = Layout(((8 * self.count, 4 // self.count), row), ((row, 0), 1))
        if self.transposed:
            return rows, Layout(((4, 8), (2, self.count)), ((16, 1), (8, 64)))
        return rows, Layout((32, (packed, self.count)), (packed, (1, 8 * row)))

    def _addresses(self, memory: Tensor, registers: Tensor, pred: Any, names: tuple[str, str]) -> list[ir.Value]:
        """This lane's row, for each call."""
        require(self, self._instruction)
        if pred is not None:
            raise ArgumentError(f"pred: {self} needs every lane of the warp, so it takes no predicate")
        pointer_in(AddressSpace.Shared, memory.iter, names[0])
        pointer_in(AddressSpace.Register, registers.iter, names[1])
        if memory.dtype is not registers.dtype:
            raise ArgumentError(f"a copy moves bits, but {names[0]} is {memory.dtype} and {names[1]} {registers.dtype}")
        bits = stored_bits(memory.dtype)
        self._rows_and_registers(bits)
        row, (calls, surplus) = 128 // bits, divmod(registers.static_size("a copy") * bits, self.bit_size)
        if surplus or memory.static_size("a copy") != calls * row or contiguous_run(memory.layout) % row:
            raise ArgumentError(
                f"{names[0]}: {self} needs 16 contiguous bytes for each {self.bit_size // 8} of {registers}, "
                f"which {memory} does not have"
            )
        return [memory.iter_at(call * row).ir_value() for call in range(calls)]


class LdMatrix(_MatrixCopy):
    """From shared memory to the registers of a matrix instruction's operand."""

    def layouts(self, val_bits: int) -> AtomLayouts:
        rows, registers = self._rows_and_registers(val_bits)
        return AtomLayouts(rows, registers, registers)

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        addresses = self._addresses(src, dst, pred, ("src", "dst"))
        words = [Int32.wrap(word) for address in addresses for word in trace.instruction(self._instruction, address)]
        dst.store(Vector.from_elements(words).bitcast(dst.dtype))


class StMatrix(_MatrixCopy):
    """From registers that are laid out like a matrix instruction's result, to shared memory."""

    def layouts(self, val_bits: int) -> AtomLayouts:
        rows, registers = self._rows_and_registers(val_bits)
        return AtomLayouts(registers, rows, registers)

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        addresses = self._addresses(dst, src, pred, ("dst", "src"))
        words = [word.ir_value() for word in src.load().bitcast(Int32)]
        for call, address in enumerate(addresses):
            trace.instruction(self._instruction, address, *words[call * self.count : (call + 1) * self.count])
