"""The tile IR: what one thread of a kernel does, as loops, loads, stores and barriers around scalar expressions.

A statement that is an expression computes it, once its inputs have been. Indices and guards are written in the
variables of the enclosing `Threads` and `Loop` statements, and in the program's block variables. The statements
on whole tiles are in `tile_ops`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from flydsl.dtypes import DType
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import Index, Variable
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.ir.tile_ops import TileStatement
from flydsl.sizes import Extent


@dataclass(frozen=True, eq=False)
class SharedTile:
    """A box of a func in shared memory, from `origin` on. Along `ring`, coordinates wrap around the extent instead."""

    name: str
    dtype: DType
    origin: tuple[Index, ...]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    ring: int | None = None

    @property
    def size(self) -> int:
        return max([1, *(n * stride for n, stride in zip(self.extents, self.strides, strict=True))])


Memory = Buffer | SharedTile


@dataclass(eq=False, kw_only=True)
class Fetch(Expr):
    """`width` neighbouring elements from the offset in `indices`, or zeros unless its operand, if any, is true."""

    memory: Memory
    width: int


@dataclass(eq=False, kw_only=True)
class Shuffle(Expr):
    """Its operand's value in the lane `distance` further along the wave."""

    distance: int


@dataclass(eq=False, kw_only=True)
class Carried(Expr):
    """A value that the loop over `counter` hands from one step to the next."""

    counter: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset({self.counter})


@dataclass(eq=False, kw_only=True)
class Write(Expr):
    """Stores its first `width` operands from the offset in `indices` on, if a further operand, if any, is true."""

    memory: Memory
    width: int


@dataclass(eq=False, kw_only=True)
class Loop(Expr):
    """A serial loop. Each carried value goes from its initial to its following value; `Part` picks a last one."""

    counter: Variable
    carried: list[Carried] = field(default_factory=list)
    initial: list[Expr] = field(default_factory=list)
    following: list[Expr] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Threads:
    """A parallel loop over `variables`, the last fastest: on one block's threads, or if `whole_grid` on all blocks'.

    With a `halo`, waves overlap by that many lanes at their start and their end. Those lanes only feed `Shuffle`s, and
    the variable `LANE` tells them from the others.
    """

    variables: tuple[Variable, ...]
    body: list[Statement]
    whole_grid: bool = False
    halo: tuple[int, int] | None = None

    @property
    def count(self) -> Extent:
        return math.prod(v.extent for v in self.variables)


class Barrier:
    """Waits for the block's threads, and orders their accesses to shared memory."""


Statement = Expr | Threads | Barrier | TileStatement
LANE, POSITION = "lane", "position"  # of a thread in its wave, and in the loop of `Threads` with a halo


@dataclass(eq=False)
class TileProgram:
    """Each block has one value of `variables`, the last fastest. A tile starts at `places` in its dtype's memory."""

    blocks: Extent
    threads: Extent
    variables: tuple[Variable, ...] = ()
    places: dict[SharedTile, int] = field(default_factory=dict)
    body: list[Statement] = field(default_factory=list)
    registers: int = 0  # of each thread, by estimate
    cluster: int = 1
    blocks_per_unit: int | None = None  # for which the compiler has to leave registers

    @property
    def shared(self) -> dict[DType, int]:
        return shared_sizes(self.places)


def shared_sizes(places: dict[SharedTile, int]) -> dict[DType, int]:
    sizes: dict[DType, int] = {}
    for tile, start in places.items():
        sizes[tile.dtype] = max(sizes.get(tile.dtype, 0), start + tile.size)
    return sizes
