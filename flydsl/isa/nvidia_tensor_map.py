"""What a TMA descriptor says. A GPU gets the driver's encoding of it; `bytes()` gives the simulator's own."""

from __future__ import annotations

import struct
from typing import NamedTuple

from flydsl.errors import ArgumentError

IR_TYPE = "!llvm.array<128 x i8>"
MAX_RANK, MAX_BOX = 5, 256
# Only NaN filling depends on the type; everything else travels as unsigned integers.
NAN_TYPES = ("float16", "bfloat16", "float32", "float64")
_ENCODING = struct.Struct("<qBBBB5q5q5H26x")


class TensorMap(NamedTuple):
    """Dimension 0 is the contiguous one. Strides count bytes."""

    address: int
    itemsize: int
    swizzle: int  # the bytes in a swizzled row, or 0
    nan_type: int  # what lies outside the tensor reads as 0, or as the NaN of NAN_TYPES[nan_type - 1]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def of(cls, *numbers: int) -> TensorMap:
        """From the four scalars, then each dimension's extent, stride and box."""
        return cls(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4::3], numbers[5::3], numbers[6::3])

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
        return _ENCODING.pack(*valid[:4], len(valid.box), *columns)

    @classmethod
    def decode(cls, data: bytes) -> TensorMap:
        address, itemsize, swizzle, nan_type, rank, *columns = _ENCODING.unpack(data)
        extents, strides, box = (tuple(columns[start : start + rank]) for start in (0, MAX_RANK, 2 * MAX_RANK))
        return cls(address, itemsize, swizzle, nan_type, extents, strides, box)
