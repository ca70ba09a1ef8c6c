"""The checks before a program writes into its arguments. An optimiser's step makes them on hundreds at each call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.errors import ArgumentError
from flydsl.runtime.arrays.description import Array, span, view

if TYPE_CHECKING:
    from flydsl.schedule.ir.buffers import Buffer

_MOST_REMEMBERED = 256


class Updates:
    """For arguments that are laid out as `inputs`, of which those at `slots` are written."""

    def __init__(self, inputs: Sequence[Buffer], slots: Sequence[int], names: Sequence[str]) -> None:
        self._slots, self._written, self._names = slots, set(slots), names
        spans = (span(buffer.dtype, buffer.shape, buffer.strides) for buffer in inputs)
        self._spans = [(slot, offset, offset + size) for slot, (offset, size) in enumerate(spans) if size]
        self._tangled = [(names[slot], inputs[slot].strides) for slot in slots if _overlaps_itself(inputs[slot])]
        self._apart: set[tuple[int, ...]] = set()  # addresses that have passed the check
        self._tensors: list[int] | None = None  # the slots that hold torch's

    def prepare(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        torch = sys.modules.get("torch")
        if self._tensors is None:  # the kinds of the arguments are the same in every call
            self._tensors = [slot for slot in self._slots if torch and isinstance(values[slot], torch.Tensor)]
        for slot in self._slots if len(self._tensors) < len(self._slots) else ():
            if slot not in self._tensors and not view(values[slot], self._names[slot]).writable:
                raise ArgumentError(f"{self._names[slot]}: is read-only, and the program writes into it")
        for name, strides in self._tangled:
            raise ArgumentError(f"{name}: the program writes into it, and its strides {strides} overlap")
        if (where := tuple(addresses)) not in self._apart:
            self._check_apart(values, addresses)
            self._apart = self._apart if len(self._apart) < _MOST_REMEMBERED else set()
            self._apart.add(where)
        if torch is not None and self._tensors:
            torch.autograd.graph.increment_version([values[slot] for slot in self._tensors])

    def _check_apart(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        """Only arrays whose stretches of memory meet need the exact test."""
        stretches = sorted([(addresses[slot] + low, addresses[slot] + high, slot) for slot, low, high in self._spans])
        reach, met = 0, []
        for start, end, slot in stretches:
            if start >= reach:
                reach, met = end, [(end, slot)]
                continue
            met = [(other_end, other) for other_end, other in met if other_end > start]
            for _, other in met:
                written, second = sorted((slot, other), key=lambda each: (each not in self._written, each))
                if written in self._written and _share_memory(
                    *(view(values[k], self._names[k]) for k in (slot, other))
                ):
                    message = f"overlaps {self._names[written]}, which the program writes; pass a copy"
                    raise ArgumentError(f"{self._names[second]}: {message}")
            reach = max(reach, end)
            met.append((end, slot))


def _overlaps_itself(buffer: Buffer) -> bool:
    """True unless each axis steps over all the smaller ones."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, buffer.strides), buffer.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return 0 not in buffer.shape
        reach += stride * (extent - 1)
    return False


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first.bits(), second.bits(), max_work=100_000))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
