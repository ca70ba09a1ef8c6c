"""Where a func's elements lie in memory, and how wide an access to them can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.funcs import Func, own_coordinates
from flydsl.schedule.ir.index import Index, Variable, dot, split_constant
from flydsl.schedule.ir.tiles import Memory, SharedTile
from flydsl.sizes import Extent, gcd


@dataclass(frozen=True, eq=False)
class Array:
    """`offset` is written in the variables `axes`, which run over `shape`."""

    memory: Memory
    offset: Index
    axes: tuple[str, ...]
    shape: tuple[Extent, ...]

    @staticmethod
    def of_input(func: Func) -> Array:
        assert func.load
        return Array(func.load.buffer, func.load.offset, func.axes, func.shape)

    @staticmethod
    def of_tile(func: Func, tile: SharedTile) -> Array:
        return Array(tile, dot(own_coordinates(func.name, tile.extents), tile.strides), func.axes, tile.extents)

    @cached_property
    def unit_axis(self) -> int | None:
        """The axis along which elements are neighbours."""
        divided = {v for atom, _ in self.offset.terms if not isinstance(atom, Variable) for v in atom.operand.variables}
        units = (atom for atom, scale in self.offset.terms if scale == 1 and isinstance(atom, Variable))
        return next((self.axes.index(atom.name) for atom in units if atom not in divided), None)

    def local(self, at: Sequence[Index]) -> tuple[Index, ...]:
        """A func's coordinates as the array's own."""
        if not isinstance(tile := self.memory, SharedTile):
            return tuple(at)
        return tuple(c % tile.extents[k] if k == tile.ring else c - tile.origin[k] for k, c in enumerate(at))

    def address(self, at: Sequence[Index]) -> Index:
        given = dict(zip(self.axes, at, strict=True))
        return self.offset.substitute(lambda v: given[v.name])

    def width(self, at: Sequence[Index], access_bytes: int) -> int:
        """The elements of the widest aligned vector around `at`. Such a vector is wholly inside or wholly outside."""
        if (axis := self.unit_axis) is None:
            return 1
        memory, size = self.memory, self.memory.dtype.itemsize
        origin, aligned = (memory.origin, memory.alignment) if isinstance(memory, Buffer) else (0, access_bytes)
        line = self.address(at) - at[axis] - origin
        start = split_constant(at[axis])[0]
        return gcd(access_bytes // size, max(aligned // size, 1), line.multiple_of, start.multiple_of, self.shape[axis])
