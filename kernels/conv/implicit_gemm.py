"""A convolution with the channels last, written by hand on the engines of the dot plans.

Rows are output pixels, columns are filters, and K runs over the taps and then the channels. On Hopper a tile's
pixels are a box, so each tap's operand is that box moved a little: one TMA load, padded by TMA's zeros. With strides,
the input is described once for each phase, which is every stride-th pixel from some corner on.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels import mma
from flydsl.kernels._epilogue import finish_by_hand
from flydsl.kernels.common import load, shape_of, strides_of

WIDTH = 8  # 16-bit elements in a vector
DEPTH = 64  # channels in a step on Hopper: one row of the widest swizzle
BAND = 16  # rows that a warp stores at once
MAX_PHASES = 16  # each takes a descriptor
_FEWEST_CHANNELS = 32  # with fewer, most of a step on Hopper would be padding
_HOPPER_TILES = ((128, 256), (256, 128), (128, 128), (256, 64), (128, 64))


@dataclass(frozen=True)
class Window:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def under(self, pixel: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
        """The (image, *space) of the input that a tap meets at an output pixel. It may lie in the padding."""
        axes = zip(pixel[1:], tap, self.stride, self.dilation, self.padding, strict=True)
        return [fx.Int32(pixel[0]), *(fx.Int32(p * step + t * gap) - margin for p, t, step, gap, margin in axes)]

    def in_phase(self, pixel: Sequence[Any], tap: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The row-major number of a tap's phase, and `under` counted in that phase."""
        image, *space = self.under(pixel, tap)
        phase, place = fx.Int32(0), [image]
        for position, step in zip(space, self.stride, strict=True):
            phase = phase * step + position % step
            place.append(position // step)
        return phase, place


def _digits(number: Any, extents: Sequence[int]) -> list[Any]:
    """Row-major. The first has no limit."""
    digits: list[Any] = []
    for extent in reversed(extents[1:]):
        number, digit = divmod(number, extent)
        digits.insert(0, digit)
    return [number, *digits]


@flyc.kernel
def conv_kernel(
    x: fx.Tensor, weight: fx.Tensor, bias: Any, out: fx.Tensor, tiling: Any, window: Any, activation: Any
) -> None:
    """Each group is a product of the batch."""
    (_, _, n, k), vectors = tiling.shape, shape_of(weight)[-1] // WIDTH

    def read(at: mma.Spot) -> Any:
        *tap, channel = _digits(at.col, (*shape_of(weight)[1:-1], vectors))
        channel += at.batch * vectors
        place = [fx.Uint32(i) for i in window.under(_digits(at.row, shape_of(out)[:-1]), tap)]
        live = at.live
        for index, extent in zip(place[1:], shape_of(x)[1:-1], strict=True):
            live = live.where(index < extent)  # a negative one has wrapped
        return load(x.iter, sum(i * n for i, n in zip(place, strides_of(x), strict=False)) + channel * WIDTH, live)

    mma.mma_tile(
        tiling,
        mma.Operand(x.dtype, "cols", WIDTH, [mma.Source(read)]),
        [mma.Operand.of(mma.Strided(weight.iter, (k, 1), lambda group: group * (n * k)), WIDTH)],
        finish_by_hand(bias, activation, out, mma.sum_width(), n),
        operation=mma.half_operation(x.dtype),
        warps=(2, 2),
    )


@dataclass(frozen=True)
class _Boxes:
    """Cuts `pixels` into boxes of powers of two. Rows count through one box, and then through the next."""

    pixels: tuple[int, ...]
    box: tuple[int, ...]

    @staticmethod
    def fewest(pixels: tuple[int, ...], rows: int) -> _Boxes:
        sides = [1 << power for power in range(rows.bit_length())]
        boxes = (box for box in itertools.product(sides, repeat=len(pixels)) if math.prod(box) == rows)
        return min((_Boxes(pixels, box) for box in boxes), key=lambda boxes: math.prod(boxes.counts))

    @property
    def counts(self) -> list[int]:
        return [-(-extent // side) for extent, side in zip(self.pixels, self.box, strict=True)]

    def part(self, rows: int) -> tuple[int, ...]:
        """The box that some rows are, if they start at a multiple of their number."""
        return tuple(min(max(rows // math.prod(self.box[k + 1 :]), 1), side) for k, side in enumerate(self.box))

    def pixel(self, row: Any) -> list[Any]:
        number, within = divmod(fx.Uint32(row), math.prod(self.box))
        places = zip(_digits(number, self.counts), self.box, _digits(within, self.box), strict=True)
        return [box * side + offset for box, side, offset in places]


def _box_atom(tensor: Any, box: tuple[int, ...]) -> Any:
    """Moves `DEPTH` channels of a box, whose pixels become the rows of an ordinary swizzled tile."""
    shape = (*box, DEPTH)
    plain = fx.make_layout(shape, tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))))
    return fx.nvvm.make_tma_atom(tensor, fx.make_composed_layout(fx.SwizzleType.get(3, 3, 3), plain))[0]


class _BoxMatrices:
    """Stands in for `Matrices`. `first(group, row, column)` gives the tensor's coordinates of a tile's corner."""

    contiguous = 1

    def __init__(self, atom: Any, box: tuple[int, ...], first: Callable[[Any, Any, Any], Sequence[Any]]) -> None:
        self.atom, self.dtype, self.box, self.first = atom, atom.op.dtype, box, first

    def tile(self, batch: Any, corner: tuple[Any, Any], shape: tuple[int, int], split: Any = 0) -> Any:
        rank = len(self.box)
        fastest_first = fx.select(fx.make_identity_layout((*self.box, DEPTH)), [*reversed(range(rank)), rank])
        return fx.make_view(fx.make_coord(*map(fx.Int32, self.first(batch, *corner))), fx.group(fastest_first, 0, rank))


class _PhasedTiles:
    """Stands in for `TmaTiles`, and loads each step from the source that `phase(step)` numbers."""

    def __init__(self, tiles: mma.TmaTiles, sources: Sequence[Any], phase: Callable[[Any], Any]) -> None:
        self.phase, self.phases = phase, [copy.copy(tiles) for _ in sources]
        for each, source in zip(self.phases, sources, strict=True):
            each.sources = [source]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.phases[0], name)

    def load(self, stage: Any, batch: Any, row: Any, step: Any, mbarrier: Any) -> None:
        phase = self.phase(step)
        for number, tiles in enumerate(self.phases):
            fx.branch(phase == number, partial(tiles.load, stage, batch, row, step, mbarrier))


def _phases(x: Any, stride: tuple[int, ...]) -> list[Any]:
    (images, *space, channels), (first, *steps, _), views = shape_of(x), strides_of(x), []
    strides = (first, *(step * gap for step, gap in zip(steps, stride, strict=True)), 1)
    for corner in itertools.product(*map(range, stride)):
        extents = (len(range(start, end, gap)) for start, end, gap in zip(corner, space, stride, strict=True))
        offset = sum(start * step for start, step in zip(corner, steps, strict=True))
        views.append(fx.make_view(x.iter + offset, fx.make_layout((images, *extents, channels), strides)))
    return views


@flyc.kernel
def conv_wgmma_kernel(
    atoms: Any, bias: Any, out: fx.Tensor, tiling: Any, boxes: Any, taps: Any, window: Any, activation: Any
) -> None:
    """Each group is a product of the batch."""
    (_, m, n, k), (_, bn, _) = tiling.shape, tiling.tile
    channels = k // math.prod(taps)

    def in_x(group: Any, row: Any, column: Any) -> list[Any]:
        *tap, channel = _digits(fx.Uint32(column), (*taps, channels))
        return [*window.in_phase(boxes.pixel(row), tap)[1], group * channels + channel]

    def in_weight(group: Any, row: Any, column: Any) -> list[Any]:
        return [group * n + row, *divmod(fx.Uint32(column), channels)]

    def in_out(group: Any, row: Any, column: Any) -> list[Any]:
        return [*boxes.pixel(row), group * n + column]

    def phase(step: Any) -> Any:
        return window.in_phase([0] * len(boxes.box), _digits(fx.Uint32(step) // (channels // DEPTH), taps))[0]

    lefts: list[Any] = [_BoxMatrices(atom, boxes.box, in_x) for atom in atoms[0]]
    right: Any = _BoxMatrices(atoms[1], (bn, 1), in_weight)
    outlet: Any = _BoxMatrices(atoms[2], boxes.part(BAND), in_out)
    shared, finish = fx.SharedAllocator(static=False), finish_by_hand(bias, activation, out, 2, n)
    epilogue = mma.FragmentEpilogue(
        shared, finish, [outlet], shape=(m, n), bn=bn, warps=4 * tiling.consumers, is_ragged=(False, n % bn != 0)
    )
    product: Any = mma.HopperProduct(shared, tiling, lefts[0], [right])
    product.left = _PhasedTiles(product.left, lefts, phase)
    product.run(epilogue)


@flyc.jit
def launch(
    x: fx.Tensor, weight: fx.Tensor, bias: Any, window: Any, activation: Any, out: fx.Tensor, stream: fx.Stream
) -> None:
    """`x` is (images, *space, channels), `weight` is (filters, *taps, channels / groups), and `out` is like `x`."""
    target, pixels, (n, *taps, channels) = fx.current_target(), shape_of(out)[:-1], shape_of(weight)
    groups, count = shape_of(x)[-1] // channels, math.prod(taps)
    has_phases = all(step <= extent for step, extent in zip(window.stride, shape_of(x)[1:-1], strict=True))
    has_boxes = has_phases and math.prod(window.stride) <= MAX_PHASES and channels >= _FEWEST_CHANNELS
    # Neither a step nor a tile may reach into the next group.
    tiles = [(bm, bn) for bm, bn in _HOPPER_TILES if groups == 1 or channels % DEPTH == n // groups % bn == 0]
    if target.matrix != "wgmma" or not has_boxes or not tiles:
        bm, bn, bk = mma.register_tile(128)
        tile = bm, min(bn, max(1 << (n // groups - 1).bit_length(), 32)), bk
        tiling = mma.Tiling((groups, math.prod(pixels), n // groups, count * channels), tile, group=8)
        conv_kernel(x, weight, bias, out, tiling, window, activation).launch(
            grid=tiling.places, block=4 * target.wave, stream=stream
        )
        return

    cuts, k = {bm: _Boxes.fewest(pixels, bm) for bm, _ in tiles}, count * -(-channels // DEPTH) * DEPTH
    hopper = mma.quickest_tiling(
        [((groups, math.prod(cuts[bm].counts) * bm, n // groups, k), (bm, bn, DEPTH)) for bm, bn in tiles]
    )
    boxes, bn = cuts[hopper.tile[0]], hopper.tile[1]
    filters = fx.make_view(weight.iter, fx.make_layout((n, count, channels), (count * channels, channels, 1)))
    inputs = [_box_atom(view, boxes.box) for view in _phases(x, window.stride)]
    atoms = inputs, _box_atom(filters, (bn, 1)), _box_atom(out, boxes.part(BAND))
    conv_wgmma_kernel(atoms, bias, out, hopper, boxes, tuple(taps), window, activation).launch(
        grid=hopper.blocks, block=3 * 128, stream=stream, value_attrs={"min_blocks_per_unit": 1}
    )
