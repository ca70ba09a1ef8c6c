"""Single matrix instructions, and the loads of their operands, on vectors."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, splat


def _registers(value: Value) -> Any:
    count = len(value) if isinstance(value, fx.Vector) else 1
    tensor = fx.make_rmem_tensor(count, value.dtype)
    tensor.store(fx.Vector.from_elements([value]) if count == 1 else splat(value, count))
    return tensor


def multiply_add(operation: Any, a: Value, b: Value, sums: Value) -> Value:
    """A lane's part of a bᵀ + sums, from its parts of the three."""
    result = _registers(sums)
    fx.mma_atom_call(fx.make_mma_atom(operation), result, _registers(a), _registers(b), result)
    return result.load()


def load_matrices(pointer: Any, offset: int, transposed: bool) -> Value:
    """Four 8 x 8 matrices of 16-bit elements, by `ldmatrix`. Each lane points at one row."""
    registers = fx.make_rmem_tensor(8, pointer.dtype)
    atom = fx.make_copy_atom(fx.nvvm.LdMatrix(4, transposed=transposed), pointer.dtype)
    fx.copy(atom, fx.make_view(pointer + offset, fx.make_layout(8)), registers)
    return registers.load()
