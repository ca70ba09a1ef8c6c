"""An operand's tiles in shared memory, laid out so that neither their stores nor their reads meet in a bank."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, shared_array
from flydsl.blocks.mma.operands import Along, Operand

CHUNK_BITS = 128  # what one thread moves at once, and a swizzle keeps together


def _log2(n: int) -> int:
    return n.bit_length() - 1


@dataclass(frozen=True)
class Staged:
    """Slots in shared memory, each for one tile. `plain` and then `swizzles` map (row, k) into a slot.

    A tile is contiguous `along` its rows or its columns.
    """

    pointer: Any
    plain: Any
    swizzles: tuple[Any, ...]
    along: Along
    size: int  # of a slot, in elements

    @staticmethod
    def skewed(allocator: Any, dtype: Any, shape: tuple[int, int], stages: int, source: Operand, skew: bool) -> Staged:
        """For the vector units: rows are contiguous. Each run of K that arrives as a vector starts in other banks."""
        (rows, bk), run, gap = shape, 1, 0
        if source.along == "cols" and skew:
            run = source.width
            gap = max(32 * fx.current_target().banks * run // bk // CHUNK_BITS, 1) * CHUNK_BITS // dtype.width
        layout = fx.make_layout((rows, (run, bk // run)), (1, (rows, run * rows + gap)))
        size = bk // run * (run * rows + gap)
        return Staged(shared_array(allocator, dtype, size * stages), layout, (), "rows", size)

    @staticmethod
    def swizzled(
        allocator: Any, dtype: Any, shape: tuple[int, int], stages: int, source: Operand, along: Along, swizzle: bool
    ) -> Staged:
        """For matrix instructions: lines are cut in strips no wider than the banks, and a strip's chunks are XORed."""
        target, chunk = fx.current_target(), CHUNK_BITS // dtype.width
        banks = target.banks * 32 // dtype.width  # in elements
        lines, length = shape if along == "cols" else reversed(shape)
        strip = math.gcd(length, banks)
        down, across = fx.make_layout(lines, strip), fx.make_layout((strip, length // strip), (1, lines * strip))
        bits, base, shift = _log2(strip // chunk), _log2(chunk), _log2(banks // chunk)
        swizzles = [(bits, base, shift)]
        if along == "rows" and target.vendor == "amd":
            # A transposing read takes two chunks from lines 0 to 3 and 8 to 11, so those become neighbours.
            down = fx.make_layout((4, 2, 2, lines // 16), (strip, 8 * strip, 4 * strip, 16 * strip))
            swizzles = [(bits - 1, base + 1, shift - 1)]
        elif dtype.width == 64 and target.vendor == "nvidia":
            swizzles = [(bits - 1, base + 1, shift - 1)]  # four lanes read two chunks of a line
        elif along != source.along and source.width * strip > banks:
            # Threads that transpose store rows which lie a vector apart, so the next bits of the row join in.
            swizzles.append((shift, base, _log2(source.width * strip) - base))
        modes = (down, across) if along == "cols" else (across, down)
        plain = fx.make_layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))
        chosen = tuple(fx.SwizzleType.get(*fields) for fields in swizzles if swizzle and fields[0] > 0)
        return Staged(shared_array(allocator, dtype, lines * length * stages), plain, chosen, along, lines * length)

    @property
    def layout(self) -> Any:
        layout = self.plain
        for swizzle in self.swizzles:
            layout = fx.make_composed_layout(fx.static(swizzle), layout)
        return layout

    def tile(self, slot: Value) -> Any:
        return fx.make_view(self.pointer + slot * self.size, self.layout)

    def offset(self, row: Value, k: Value) -> Value:
        return fx.get_scalar(fx.crd2idx((row, k), self.layout))

    def coordinates(self, offset: Value) -> tuple[Value, Value]:
        """The row and the k that lie at an offset of a swizzled tile."""
        for swizzle in reversed(self.swizzles):
            offset = swizzle(offset)
        number, rows = fx.get_scalar(fx.crd2idx(offset, fx.right_inverse(self.plain))), int(fx.size(self.plain[0]))
        return number % rows, number // rows
