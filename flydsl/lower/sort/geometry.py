"""How the threads divide the rows of a sort."""

from __future__ import annotations

from typing import Any, NamedTuple

from flydsl import dtypes
from flydsl.blocks.sort.radix import DIGIT_BITS, DIGITS
from flydsl.graph.ir.core import Shape, Value
from flydsl.sizes import Extent, upper_bound
from flydsl.targets import Target

THREADS = 128  # in a block, unless one tile has more
MAX_ITEMS, MAX_ITEMS_OF_FEW_ROWS = 17, 9  # for each thread of a merge sort
MAX_LANES, MAX_LANES_OF_LONG_ROWS = 512, 256
BUSY_THREADS = 512  # for each compute unit
RADIX_ITEMS, RADIX_BYTES = 16, 144  # at most, for each thread; with indices, a tile then fits 64 KiB
MANY_ELEMENTS = 1 << 21  # with fewer, the launches take most of the time, and a radix pass has three


class Geometry(NamedTuple):
    """`lanes` threads with `items` each sort one of a row's `parts`."""

    length: int
    kept: int  # the places of the result
    descending: bool
    has_values: bool
    has_indices: bool
    word_bits: tuple[int, ...]
    lanes: int
    items: int

    @classmethod
    def of(cls, fields: Any) -> Geometry:
        return cls(*fields)

    @property
    def threads(self) -> int:
        return max(self.lanes, THREADS)

    @property
    def parts(self) -> int:
        return -(-self.length // (self.lanes * self.items))

    @property
    def merges(self) -> int:
        """The launches after the first, each of which merges pairs of sorted runs."""
        return (self.parts - 1).bit_length()

    def scratch(self, rows: Extent) -> list[tuple[Shape, dtypes.DType]]:
        """The one or two arrays between which the merges move the items."""
        shape = (rows, len(self.word_bits), self.length)
        return [(shape, dtypes.BY_NAME[f"uint{self.word_bits[0]}"])] * min(self.merges, 2)


class Radix(NamedTuple):
    """A pass of a radix sort, which keeps the first elements of each row."""

    length: int
    kept: int  # the places of the result
    descending: bool
    has_values: bool
    has_indices: bool
    items: int  # for each thread
    takes_indices: bool = False  # from an earlier pass

    @classmethod
    def of(cls, fields: Any) -> Radix:
        return cls(*fields)

    @property
    def parts(self) -> int:
        return -(-self.length // (DIGITS * self.items))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _merge_threads(rows: int, length: int, item_bytes: int, target: Target) -> tuple[int, int]:
    is_few = rows * length < target.units * BUSY_THREADS * MAX_ITEMS_OF_FEW_ROWS
    for items in (MAX_ITEMS_OF_FEW_ROWS, MAX_ITEMS)[not is_few :]:
        lanes = _power_of_two(-(-length // items))
        if lanes <= MAX_LANES and lanes * items * item_bytes <= target.shared_bytes:
            return lanes, -(-length // lanes) | 1
    all_lanes = _power_of_two(-(-length // (MAX_ITEMS_OF_FEW_ROWS if is_few else MAX_ITEMS)))
    return MAX_LANES_OF_LONG_ROWS, -(-length // all_lanes) | 1


def _is_radix_faster(merging: Geometry, rows: int, bits: int) -> bool:
    passes = bits // DIGIT_BITS
    return merging.merges > passes if rows * merging.length >= MANY_ELEMENTS else merging.merges >= max(2 * passes, 3)


def choose_geometry(
    x: Value, count: int, descending: bool, wanted: tuple[bool, bool], target: Target
) -> Geometry | Radix:
    rows, length = upper_bound(x.shape[0]), int(x.shape[1])
    word_bits = (64, 32) if x.dtype.bits == 64 else (32,) if x.dtype.bits + length.bit_length() <= 32 else (64,)
    threads = _merge_threads(rows, length, sum(word_bits) // 8, target)
    geometry = Geometry(length, count, descending, *wanted, word_bits, *threads)
    if _is_radix_faster(geometry, rows, x.dtype.bits):
        return Radix(length, count, descending, *wanted, min(RADIX_ITEMS, RADIX_BYTES // (x.dtype.itemsize + 4)))
    return geometry
