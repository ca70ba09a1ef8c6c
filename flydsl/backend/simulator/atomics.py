"""Atomic updates by many lanes at once, with the result of doing them one after another in the order of the lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from flydsl.isa.meaning import Array, unsigned

# Each gives the new value from the old. The order is that of `llvm.atomicrmw`'s enumeration.
OPERATIONS: dict[str, Callable[..., Array]] = {
    "xchg": lambda old, value: value,
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "nand": lambda old, value: ~(old & value),
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": np.maximum,
    "umin": np.minimum,
    "fadd": np.add,
    "fsub": np.subtract,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "uinc_wrap": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "udec_wrap": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "usub_cond": lambda old, value: np.where(old >= value, old - value, old),
    "usub_sat": lambda old, value: old - np.minimum(old, value),
    "fmaximum": np.maximum,
    "fminimum": np.minimum,
    "cmpxchg": lambda old, expected, new: np.where(old == expected, new, old),
}


def update(memory: Array, offsets: Array, operation: str, operands: Sequence[Array]) -> tuple[Array, bool]:
    """Gives the value that each lane found, and whether memory ended up different."""
    function, dtype = OPERATIONS[operation], operands[0].dtype
    if operation.startswith("u"):
        operands = [unsigned(operand) for operand in operands]
    cells = np.ndarray((len(memory) - dtype.itemsize + 1,), operands[0].dtype, memory, strides=(1,))
    order = np.argsort(offsets, kind="stable")
    places, starts, lengths = np.unique(offsets[order], return_index=True, return_counts=True)
    current = cells[places]
    initial, found = current.tobytes(), np.empty(len(offsets), cells.dtype)

    # Each turn serves one lane of every address. Once few addresses are left, each one's queue is served whole.
    queues, turn = np.arange(len(places)), 0
    while len(queues) and len(queues) >= lengths[queues].max() - turn:
        lanes = order[starts[queues] + turn]
        found[lanes] = current[queues]
        current[queues] = function(current[queues], *(operand[lanes] for operand in operands))
        turn += 1
        queues = queues[lengths[queues] > turn]
    for queue in queues:
        lanes = order[starts[queue] + turn : starts[queue] + lengths[queue]]
        history = np.concatenate([current[queue : queue + 1], operands[0][lanes]])
        if isinstance(function, np.ufunc):
            history = function.accumulate(history, dtype=cells.dtype)
        else:
            for number, lane in enumerate(lanes):
                history[number + 1] = function(history[number], *(operand[lane] for operand in operands))
        found[lanes], current[queue] = history[:-1], history[-1]

    cells[places] = current
    return found.view(dtype), current.tobytes() != initial
