"""Loads that read the windows of images, with the structure that an engine needs to fetch whole tiles of them."""

from __future__ import annotations

from dataclasses import dataclass

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.schedule.ir.scalar import Load
from flydsl.sizes import Extent


@dataclass(frozen=True)
class Images:
    """The operand of an `im2col` in memory: `shape` is (batch, *space, channels), and `start` the offset of element 0.

    The other fields are the node's.
    """

    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    start: Extent
    window: Window
    positions: tuple[Extent, ...]
    groups: int
    depth: int
    used: tuple[range, ...]
    loose: bool


@dataclass(eq=False, kw_only=True)
class WindowLoad(Load):
    """An element of the `im2col` of `images`, whose rows the variable `pixel` counts. `batch` counts its groups."""

    images: Images
    pixel: str


def own_coordinates(shape: tuple[Extent, ...]) -> tuple[Index, ...]:
    """A variable for each axis."""
    return tuple(variable(f"axis{axis}", extent) for axis, extent in enumerate(shape))


def strides_of(offset: Index, rank: int) -> tuple[Extent, ...] | None:
    """Those of an offset in `own_coordinates`, if it has any. An axis of one element has the stride 0."""
    scales = {atom.name: scale for atom, scale in offset.terms if isinstance(atom, Variable) and not atom.source}
    return tuple(scales.get(f"axis{axis}", 0) for axis in range(rank)) if len(scales) == len(offset.terms) else None
