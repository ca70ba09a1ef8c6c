"""The host memory that a jit function's simulated kernels may touch."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flydsl.backend.devices.simulated import Region
from flydsl.errors import ArgumentError
from flydsl.runtime.arrays.description import Array, view

_LOWEST_ADDRESS = 1 << 16


def reachable(arrays: Sequence[Array], scalars: Iterable[Any]) -> list[Region]:
    """The array arguments, the session's `memory`, and what raw pointers and address-like `scalars` point into."""
    from flydsl.backend.simulator.sessions import current_session

    listed = [view(array, f"memory[{index}]") for index, array in enumerate(current_session().memory)]
    if on_gpu := [array.name for array in listed if array.gpu is not None]:
        raise ArgumentError(f"{on_gpu[0]}: the simulator cannot follow an address in GPU memory")
    exact = [Region(*array.span, array.writable, array.name) for array in (*arrays, *listed) if array.kind != "pointer"]

    def is_covered(address: int) -> bool:
        return any(0 <= address - region.address <= region.size for region in exact)

    regions = list(exact)
    for array in arrays:
        if array.kind == "pointer" and not is_covered(array.address):
            if (region := _mapping(array.address, array.name)) is None:
                raise ArgumentError(f"{array.name}: {array.address:#x} is not memory that the simulator can reach")
            regions.append(region)
    for value in scalars:
        if type(value) is int and value >= _LOWEST_ADDRESS and not is_covered(value):
            regions += filter(None, [_mapping(value, f"the memory around {value:#x}")])
    return regions


def _mapping(address: int, name: str) -> Region | None:
    """All that can be known of a raw address is the mapping that it lies in. That is enough to prevent a crash."""
    start = end = 0
    writable = False
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines() if sys.platform == "linux" else ():
        bounds, access = line.split()[:2]
        low, high = (int(bound, 16) for bound in bounds.split("-"))
        if low <= address < high and access[0] == "r":
            start, end, writable = low, high, access[1] == "w"
        elif end and low == end and access[:2] == ("rw" if writable else "r-"):  # one array may span several
            end = high
    return Region(start, end - start, writable, name) if end else None
