"""The few operations of ROCm/FlyDSL's own dialects that kernels call directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flydsl.compat.raw.builders import as_type, giving_raw
from flydsl.compat.types import TargetAddressSpace
from flydsl.dsl import arithmetic, trace
from flydsl.dsl.copies.atom import copy
from flydsl.dsl.mma.atom import MmaOperand, as_mma_atom
from flydsl.dsl.mma.gemm import gemm
from flydsl.dsl.pointer import as_pointer, loaded_type
from flydsl.dsl.rocdl.buffer import BufferPointer
from flydsl.dsl.tensor import Tensor, make_rmem_tensor
from flydsl.dsl.vector import Vector


def extract_aligned_pointer_as_index(result: Any, source: Any) -> Any:
    """The address of a tensor's first element, as an LLVM pointer or an integer of the type `result`."""
    address = source[0] if isinstance(source, list) else source  # what `as_ir_value` leaves of a tensor
    if not trace.is_ir_value(address):
        pointer = as_pointer(address.iter_at(0) if isinstance(address, Tensor) else address, "source")
        address = (pointer.unchecked()[0] if isinstance(pointer, BufferPointer) else pointer).ir_value()
    if (result := as_type(result)) == address.type:
        return address
    return trace.op("llvm.addrspacecast" if str(result).startswith("!") else "llvm.ptrtoint", result, address)


def _in_registers(value: Any, dtype: Any = None) -> Tensor:
    """A value's bits in a register tensor. The elements of a matrix operand may come packed in integers."""
    vector = arithmetic.as_operand(value)
    vector = vector if isinstance(vector, Vector) else Vector.from_elements([vector])
    vector = vector.bitcast(dtype) if dtype and dtype.width >= 8 and not vector.dtype.is_float else vector
    registers = make_rmem_tensor(vector.numel, vector.dtype)
    registers.store(vector)
    return registers


def _loaded(registers: Tensor, result: Any) -> Any:
    dtype, count = loaded_type(result)
    vector = registers.load().bitcast(dtype)
    return vector if count else vector[0]


def copy_atom_call_ssa(results_: Sequence[Any], copy_atom: Any, src: Any, *, dst: Any = None, pred: Any = None) -> Any:
    """One atom call that gives a value in place of writing registers, or takes one in place of reading them."""
    source = src if isinstance(src, Tensor) else _in_registers(src)
    if not results_:
        return copy(copy_atom, source, dst, pred=pred)
    dtype, count = loaded_type(results_[0])
    registers = make_rmem_tensor((count or 1) * dtype.width // source.dtype.width, source.dtype)
    if dst is not None:  # what a false predicate leaves
        registers.store(_in_registers(dst).load().bitcast(source.dtype))
    copy(copy_atom, source, registers, pred=pred)
    return _loaded(registers, results_[0])


def mma_atom_call_ssa(results_: Sequence[Any], mma_atom: Any, a: Any, b: Any, c: Any) -> Any:
    operation = as_mma_atom(mma_atom).op
    values = zip((a, b, c), MmaOperand, strict=False)
    left, right, sums = (_in_registers(value, operation.operand(which).dtype) for value, which in values)
    gemm(mma_atom, sums, left, right, sums)
    return _loaded(sums, results_[0])


OPERATIONS: dict[str, Any] = {
    function.__name__: giving_raw(function)
    for function in (extract_aligned_pointer_as_index, copy_atom_call_ssa, mma_atom_call_ssa)
}
ROCDL_TYPES: dict[str, Any] = {"TargetAddressSpace": TargetAddressSpace}
