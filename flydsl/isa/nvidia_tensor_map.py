"""What a TMA descriptor says. A GPU gets the driver's encoding of it; `bytes()` gives the simulator's own."""

from __future__ import annotations

import struct
from typing import NamedTuple

from flydsl.errors import ArgumentError

IR_TYPE = "!llvm.array<128 x i8>"
MAX_RANK, MAX_BOX = 5, 256
# Only NaN filling depends on the type; everything else travels as unsigned integers.
NAN_TYPES = ("float16", "bfloat16", "float32", "float64")
ROUNDS_TO_TF32 = 1 + len(NAN_TYPES)  # a `nan_type` that fills with 0, and rounds what it loads to the nearest TF32
_ENCODING = struct.Struct("<qBBBB5q5q5HH9h6x")
MAX_TRAVERSAL_STRIDE = 8
IM2COL_BITS = {1: 16, 2: 8, 3: 5}  # of a corner and of a tap's offset, by the number of spatial axes


class TensorMap(NamedTuple):
    """Dimension 0 is the contiguous one. Strides count bytes.

    With `pixels` it is in im2col mode: its dimensions are the channels, the spatial axes and the images, and a load
    takes `box[0]` channels of that many pixels. `walk` has three numbers for each spatial axis: the first position,
    how far past the tensor's end the positions stop, and their stride.
    """

    address: int
    itemsize: int
    swizzle: int  # the bytes in a swizzled row, or 0
    nan_type: int  # what lies outside the tensor reads as 0, or as the NaN of NAN_TYPES[nan_type - 1]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    pixels: int = 0
    walk: tuple[int, ...] = ()

    @classmethod
    def of(cls, *numbers: int) -> TensorMap:
        """From the four scalars, then each dimension's extent, stride and box; for im2col, `walk` and `pixels`."""
        rest = numbers[4:]
        pixels = rest[-1] if len(rest) % 3 else 0
        end = len(rest) // 6 * 3 + 3 if pixels else len(rest)  # two dimensions are not spatial
        dimensions = rest[0:end:3], rest[1:end:3], rest[2:end:3]
        return cls(numbers[0], numbers[1], numbers[2], numbers[3], *dimensions, pixels, rest[end:-1])

    @property
    def nan_name(self) -> str | None:
        """The type whose NaN fills what lies outside the tensor, if any."""
        return NAN_TYPES[self.nan_type - 1] if 0 < self.nan_type <= len(NAN_TYPES) else None

    def checked(self) -> TensorMap:
        """Refuses what the hardware cannot describe. The stride of a dimension of one element is never used."""
        if self.address % 16:
            raise ArgumentError(f"tensor: TMA needs an address that is a multiple of 16, not {self.address:#x}")
        if not all(1 <= extent < 2**31 for extent in self.extents):
            raise ArgumentError(f"tensor: TMA needs extents from 1 to 2**31 - 1, not {self.extents[::-1]}")
        first, *rest = (
            stride if extent > 1 else None for extent, stride in zip(self.extents, self.strides, strict=True)
        )
        if first not in (None, self.itemsize):
            raise ArgumentError(f"tensor: TMA needs the tile's fastest mode contiguous, but its stride is {first} B")
        for stride in rest:
            if stride is not None and (stride % 16 or not 0 <= stride < 2**40):
                raise ArgumentError(f"tensor: TMA needs strides that are multiples of 16 B below 2**40, not {stride} B")
        return self._replace(strides=(self.itemsize, *(16 if stride is None else stride for stride in rest)))

    def __bytes__(self) -> bytes:
        valid, padding = self.checked(), (0,) * (MAX_RANK - len(self.box))
        columns = (*valid.extents, *padding, *valid.strides, *padding, *valid.box, *padding)
        return _ENCODING.pack(*valid[:4], len(valid.box), *columns, valid.pixels, *(*valid.walk, *[0] * 9)[:9])

    @classmethod
    def decode(cls, data: bytes) -> TensorMap:
        address, itemsize, swizzle, nan_type, rank, *columns = _ENCODING.unpack(data)
        extents, strides, box = (tuple(columns[start : start + rank]) for start in (0, MAX_RANK, 2 * MAX_RANK))
        pixels, *walk = columns[3 * MAX_RANK :]
        used = tuple(walk[: 3 * (rank - 2)]) if pixels else ()
        return cls(address, itemsize, swizzle, nan_type, extents, strides, box, pixels, used)
