"""Indices that come from data: they never reach outside their axis, and one that would is an error."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, element
from flydsl.blocks.memory.extents import Extent


class Check:
    """What a thread tests in its loops without a branch, and asserts once, at the kernel's end."""

    def __init__(self) -> None:
        self._wrong = fx.make_rmem_tensor(1, fx.Uint32)
        self._wrong[0] = fx.Uint32(0)

    def at_most(self, value: Value, limit: Value, live: Live | None = None) -> Value:
        """The smaller of two integers. A live `value` above the limit fails the check."""
        clamped = fx.min(value, limit)
        wrong = (clamped ^ value if value.dtype.width == 32 else clamped != value).to(fx.Uint32)
        wrong = live.select(wrong, fx.Uint32(0)) if live else wrong
        for k in range(len(wrong) if isinstance(wrong, fx.Vector) else 1):
            self._wrong[0] = self._wrong[0] | element(wrong, k)
        return clamped

    def report(self, message: str) -> None:
        fx.device_assert(self._wrong[0] == 0, message)


def _from_the_start(index: Value, axis: Extent) -> tuple[Value, Value]:
    """The index and the extent, in a signed type that holds both."""
    signed = fx.Int64 if index.dtype.width > 32 or axis.most >= 1 << 31 else fx.Int32
    wide, count = index.to(signed), axis.to(signed)
    return fx.where(wide < 0, wide + count, wide), count


def clamped_index(index: Value, extent: int | Extent, dtype: Any) -> Value:
    """An index as `dtype`: a negative one counts from the end, and one out of range gives the nearer end."""
    wide, count = _from_the_start(index, Extent.of(extent))
    return fx.min(fx.max(wide, 0), count - 1).to(dtype)


def checked_index(index: Value, extent: int | Extent, live: Live, dtype: Any, check: Check | None = None) -> Value:
    """An index as `dtype`: a negative one counts from the end, and one out of range gives the last.

    A live one that is out of range also fails `check`, or without that an assertion on the spot.
    """
    axis, own = Extent.of(extent), check or Check()
    wide, _ = _from_the_start(index, axis)
    unsigned = fx.Uint64 if wide.dtype.width > 32 else fx.Uint32
    clamped = own.at_most(wide.to(unsigned), axis.to(unsigned) - 1, live)
    if check is None:
        own.report("an index is out of range")
    return clamped.to(dtype)
