"""The tile IR's statements on whole tiles. The statements on single elements are in `tiles`.

A `Distribute` gives each block a tile of a region's iteration space, and a layout deals that tile to the threads. The
statements in its body each cover the whole tile, and leave masks, unrolling and shuffles to `flydsl.blocks`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol

from flydsl.schedule.ir.scalar import Contraction, Expr, Load, Prefix, Reduction
from flydsl.sizes import Extent

if TYPE_CHECKING:
    from flydsl.schedule.ir.region import Region, Store
    from flydsl.schedule.ir.tiles import Statement

Level = Literal["registers", "shared"]
Scope = Literal["thread", "warp", "block", "cluster", "grid"]


class Layout(Protocol):
    """Which elements of a block's tile each thread takes.

    `PRINTER` names its printer in `flydsl.lower`, unless a matrix engine prints the whole kernel.
    """

    PRINTER: ClassVar[str]

    def describe(self) -> str: ...


@dataclass(eq=False)
class Distribute:
    """`blocks` blocks cover the region. Several of these in one program each take a range of its blocks."""

    region: Region
    layout: Layout
    blocks: Extent
    body: list[Statement]


@dataclass(eq=False)
class Keep:
    """Reads these values once into a tile, from which later statements take them."""

    values: tuple[Expr, ...]
    memory: Level


@dataclass(eq=False)
class Prefetch:
    """Asks the cache for what the block `distance` blocks later will load."""

    loads: tuple[Load, ...]
    distance: int


@dataclass(eq=False)
class Compute:
    """One pass over the tile, which stores elements and reduces rows. The threads of a `scope` share the results."""

    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...] = ()
    scope: Scope = "thread"


@dataclass(eq=False)
class ScanRows:
    """Scans along the tile's rows. What precedes the tile is carried by the loop, or comes from the grid by look-back.

    The results of a thread's first `parked` vectors wait in shared memory.
    """

    scans: tuple[Prefix, ...]
    carry: Literal["loop", "grid"] | None
    parked: int = 0


@dataclass(eq=False)
class Accumulate:
    """Adds the tile's terms to sums that the enclosing loop carries: down the columns, or those of a product."""

    sums: tuple[Reduction | Contraction, ...]


@dataclass(eq=False)
class StoreRows:
    """One thread on each row stores these."""

    stores: tuple[Store, ...]


@dataclass(eq=False)
class TileLoop:
    """A block takes `steps` tiles in turn.

    A "serial" loop moves along the rows, and a "persistent" one takes every n-th tile of a grid of n blocks. In a
    "pipelined" one, loads run some steps ahead. Each group in `carried` is one state, and `ahead` loads a step early.
    """

    kind: Literal["serial", "persistent", "pipelined"]
    steps: Extent
    body: list[Statement]
    carried: tuple[tuple[Expr, ...], ...] = ()
    ahead: tuple[Load, ...] = ()


@dataclass(eq=False)
class Privatize:
    """In the body, a scatter updates `copies` copies of its `size` places in shared memory. They are combined after."""

    store: Store
    size: int
    copies: int
    body: list[Statement]


TileStatement = Distribute | Keep | Prefetch | Compute | ScanRows | Accumulate | StoreRows | TileLoop | Privatize
