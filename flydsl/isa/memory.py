"""Global loads and stores that carry a predicate or a cache policy, which LLVM cannot express for NVIDIA.

Data moves as registers: one i16 for one or two bytes, else an i32 for every four.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flydsl.isa.meaning import GLOBAL, Array, Effect, Lanes, vector
from flydsl.isa.table import NVIDIA, ptx

SIZES = (1, 2, 4, 8, 16)


def _define(size: int) -> None:
    count = max(size // 4, 1)
    element = np.dtype(f"i{min(size, 4)}")
    types = ("i16" if size < 4 else "i32",) * count
    suffix = (f".v{count}" if count > 1 else "") + f".b{8 * element.itemsize}"
    data = "{" + ", ".join(f"${number}" for number in range(count)) + "}"
    passed = tuple(range(count))

    def fetch(lanes: Lanes, address: Array, where: Array = None) -> list[Array]:
        return list(lanes.load(GLOBAL, address, element, count, where=where))

    def results(registers: list[Array]) -> Any:
        return tuple(registers) if count > 1 else registers[0]

    def load(lanes: Lanes, address: Array, cache: str) -> Any:
        return results(fetch(lanes, address))

    def load_if(lanes: Lanes, *operands: Array, cache: str) -> Any:
        *kept, address, where = operands
        return results([np.where(where, new, old) for new, old in zip(fetch(lanes, address, where), kept, strict=True)])

    def store_if(lanes: Lanes, *operands: Array, cache: str) -> None:
        *registers, address, where = operands
        lanes.store(GLOBAL, address, vector(*registers).astype(element), where=where)

    def store(lanes: Lanes, *operands: Array, cache: str) -> None:
        store_if(lanes, *operands, None, cache=cache)

    # Operands: the registers (for a load, what a false predicate leaves), the address, then any predicate.
    read, write = f"ld.global<cache>{suffix} {data}, ", f"st.global<cache>{suffix} [${count}], {data};"
    ptx(f"load.{size}", NVIDIA, f"{read}[${count}];", types, Effect(load))
    text = f"@${2 * count + 1} {read}[${2 * count}];"
    ptx(f"load_if.{size}", NVIDIA, text, types, Effect(load_if, data=passed), tied=count)
    ptx(f"store.{size}", NVIDIA, write, (), Effect(store, data=passed))
    ptx(f"store_if.{size}", NVIDIA, f"@${count + 1} {write}", (), Effect(store_if, data=passed))


for _size in SIZES:
    _define(_size)
