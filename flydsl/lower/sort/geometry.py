"""How the threads divide the rows of a sort."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from flydsl import dtypes
from flydsl.blocks.sort.radix import DIGIT_BITS, DIGITS
from flydsl.graph.ir.core import Node, Shape, Value
from flydsl.sizes import Extent, upper_bound
from flydsl.targets import Target

THREADS = 128  # in a block, unless one tile has more
MAX_KEPT = 16  # the largest top-k that stays in registers
MAX_TURNS = 8  # of a thread over a row in such a top-k, while there are too few rows to fill the chip
MIN_LANES = 4  # on a row, so that a warp's loads use whole sectors
MAX_ITEMS, MAX_ITEMS_OF_FEW_ROWS = 17, 9  # for each thread of a merge sort
MAX_LANES, MAX_LANES_OF_LONG_ROWS = 512, 256
BUSY_THREADS = 512  # for each compute unit
RADIX_ITEMS, RADIX_BYTES = 16, 144  # at most, for each thread; with indices, a tile then fits 64 KiB
MANY_ELEMENTS = 1 << 21  # with fewer, the launches take most of the time, and a radix pass has three


class Geometry(NamedTuple):
    """`lanes` threads with `items` each keep a row's top-k `in_registers`, or else sort one of its `parts`."""

    length: int
    group: int  # 0 if the whole row competes
    candidates: int
    kept: int  # the places of the result
    descending: bool
    has_values: bool
    has_indices: bool
    word_bits: tuple[int, ...]
    in_registers: bool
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
        return 1 if self.in_registers else -(-self.candidates // (self.lanes * self.items))

    @property
    def merges(self) -> int:
        """The launches after the first, each of which merges pairs of sorted runs."""
        return (self.parts - 1).bit_length()

    def scratch(self, rows: Extent) -> list[tuple[Shape, dtypes.DType]]:
        """The one or two arrays between which the merges move the items."""
        shape = (rows, len(self.word_bits), self.candidates)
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


def _top_k_threads(rows: int, candidates: int, count: int, target: Target) -> tuple[int, int] | None:
    """Few lanes do the least work, and many finish soonest."""
    items = max(_power_of_two(count), 4)
    pieces, filling = -(-candidates // items), -(-target.units * BUSY_THREADS // rows)
    if count > MAX_KEPT or (filling > target.wave and pieces > target.wave * MAX_TURNS):
        return None
    return min(_power_of_two(pieces), _power_of_two(max(filling, MIN_LANES)), target.wave), items


def _merge_threads(rows: int, candidates: int, item_bytes: int, target: Target) -> tuple[int, int]:
    is_few = rows * candidates < target.units * BUSY_THREADS * MAX_ITEMS_OF_FEW_ROWS
    for items in (MAX_ITEMS_OF_FEW_ROWS, MAX_ITEMS)[not is_few :]:
        lanes = _power_of_two(-(-candidates // items))
        if lanes <= MAX_LANES and lanes * items * item_bytes <= target.shared_bytes:
            return lanes, -(-candidates // lanes) | 1
    all_lanes = _power_of_two(-(-candidates // (MAX_ITEMS_OF_FEW_ROWS if is_few else MAX_ITEMS)))
    return MAX_LANES_OF_LONG_ROWS, -(-candidates // all_lanes) | 1


def _is_radix_faster(merging: Geometry, rows: int, bits: int) -> bool:
    passes = bits // DIGIT_BITS
    return merging.merges > passes if rows * merging.length >= MANY_ELEMENTS else merging.merges >= max(2 * passes, 3)


def choose_geometry(node: Node, wanted: Sequence[Value], target: Target) -> Geometry | Radix:
    (x, *groups), group = node.operands, node.attrs["group"]
    rows, length, count = upper_bound(x.shape[0]), int(x.shape[1]), int(node.results[0].shape[1])
    candidates = int(groups[0].shape[1]) * group if groups else length
    word_bits = (64, 32) if x.dtype.bits == 64 else (32,) if x.dtype.bits + length.bit_length() <= 32 else (64,)
    top_k = _top_k_threads(rows, candidates, count, target)
    threads = top_k or _merge_threads(rows, candidates, sum(word_bits) // 8, target)
    flags = node.attrs["descending"], node.results[0] in wanted, node.results[1] in wanted
    geometry = Geometry(length, group, candidates, count, *flags, word_bits, bool(top_k), *threads)
    if not group and _is_radix_faster(geometry, rows, x.dtype.bits):
        return Radix(length, count, *flags, min(RADIX_ITEMS, RADIX_BYTES // (x.dtype.itemsize + 4)))
    return geometry
