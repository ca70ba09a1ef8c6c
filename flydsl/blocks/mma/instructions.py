"""Single matrix instructions, and the loads of their operands, on vectors."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, splat
from flydsl.errors import ArgumentError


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
    """16-bit elements, of which each lane points at a run: by `ldmatrix.x4`, or on gfx950 by `ds_read_b64_tr_b16`."""
    is_nvidia = fx.current_target().vendor == "nvidia"
    if not (is_nvidia or transposed):
        raise ArgumentError("transposed: AMD's GPUs need no special load for a matrix that is not transposed")
    operation = fx.nvvm.LdMatrix(4, transposed=transposed) if is_nvidia else fx.rocdl.cdna4.LDSReadTrans16_64b()
    registers = fx.make_rmem_tensor(count := 8 if is_nvidia else 4, pointer.dtype)
    source = fx.make_view(pointer + offset, fx.make_layout(count))
    fx.copy(fx.make_copy_atom(operation, pointer.dtype), source, registers)
    return registers.load()
