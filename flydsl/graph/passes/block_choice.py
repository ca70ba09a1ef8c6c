"""Chooses how many pixels of a convolution share a row of its dot, from an estimate of each choice's time on Hopper.

TMA takes a few cycles for each tap of each row, however few filters there are. Times are a multiprocessor's cycles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Shape
from flydsl.graph.passes.patches import LINE_BYTES, SECTOR_BYTES, TMA_FILTERS, Patches
from flydsl.graph.passes.pixel_blocks import PixelBlock
from flydsl.sizes import Extent, is_dynamic, upper_bound
from flydsl.targets import Target

# These were fitted to the times of 60 layouts of 14 convolutions on an H200.
LOAD_CYCLES = {128: 3.7, 64: 2.3, 32: 1.7, 16: 1.5}  # by the bytes that one load takes of a pixel
UNALIGNED = 1.9  # what it costs if pixels do not start on sectors
OPERAND_BYTES = 3200  # multiply-adds in a cycle, times the bytes of an element
MEMORY_BYTES = 17  # in a cycle
SCATTERED = (2, 1.4)  # what float32 results cost with their channels first, stored singly and in pairs
COLUMN_CYCLES = 0.1  # of the epilogue
OVERLAP = 3  # the times add up as in a norm of this order
LAUNCH_CYCLES, TILE_ROWS = 4000, 128

GAIN = 0.85  # a block may cost the epilogue its reductions, so it has to bring the time down to this share
MOST_COLUMNS, MOST_PIXELS, MOST_PRODUCTS = 128, 16, 4
MOST_STRIDE, MOST_SPAN = 8, 16  # TMA takes these in any number of dimensions
COUNTS = (1, 2, 3, 4, 8)


@dataclass(frozen=True)
class Layer:
    """A convolution's sizes. `filters` and `channels` are one group's, and `size` counts an operand's bytes."""

    window: Window
    batch: Extent
    places: Shape
    groups: int
    filters: int
    channels: int
    size: int
    is_matrix: bool
    target: Target
    channels_first: bool = False  # of the result

    def best_block(self, allowed: Callable[[PixelBlock], bool] = lambda _: True) -> PixelBlock:
        single, most = PixelBlock(self.window, (1,) * len(self.places)), MOST_COLUMNS // self.filters
        # With fewer groups joined, a load takes less of a pixel, and memory is slow to give such pieces.
        joined = self._patches(self.window, self.filters).joined
        blocks = filter(allowed, self._blocks(min(most // joined, MOST_PIXELS)))
        if math.prod(self.window.taps) == 1 or (best := min(blocks, key=self._cycles, default=None)) is None:
            return single
        return best if self._cycles(best) + LAUNCH_CYCLES < GAIN * self._cycles(single) else single

    def gradient_block(self) -> PixelBlock:
        """For the filter's gradient, which takes blocks of the result's pixels only where they lie side by side."""

        def is_a_run(block: PixelBlock) -> bool:
            return math.prod(block.shape) == block.shape[-1] and self.places[-1] % block.shape[-1] == 0

        return self.best_block(lambda block: self.groups == 1 and self.size == 2 and is_a_run(block))

    def pooling_block(self, taps: Sequence[int]) -> PixelBlock | None:
        """The part of a pooling window that the epilogue should take, if any."""

        def pooling(share: int) -> float:
            """A kernel of its own, after the epilogue has joined so many pixels."""
            elements = self._pixels * self.groups * self.filters * (1 / share + 1 / math.prod(taps))
            return 0 if share == math.prod(taps) else LAUNCH_CYCLES + self._moving(elements)

        def cycles(block: PixelBlock) -> float:
            return self._cycles(block, pooled=True) + pooling(math.prod(block.shape))

        blocks = (b for b in self._blocks(MOST_PRODUCTS) if not any(map(int.__mod__, taps, b.shape)))
        best = min(blocks, key=cycles, default=None)
        return best if best and cycles(best) < 0.95 * (self._cycles(self.best_block()) + pooling(1)) else None

    def _blocks(self, most: int) -> Iterator[PixelBlock]:
        """Along the last two axes, where TMA can fetch their windows."""
        rank = len(self.places)
        if self.target.matrix != "wgmma" or not self.is_matrix or self.size == 1 or rank > 3:
            return
        free = [axis >= rank - 2 and not is_dynamic(extent) for axis, extent in enumerate(self.places)]
        options = [
            [n for n in COUNTS if n <= extent] if is_free else [1]
            for is_free, extent in zip(free, self.places, strict=True)
        ]
        for shape in (shape for shape in itertools.product(*options) if 1 < math.prod(shape) <= most):
            block = PixelBlock(self.window, shape)
            grown = (span for span, count in zip(block.window.spans, shape, strict=True) if count > 1)
            if max(block.window.stride) <= MOST_STRIDE and max(grown) <= MOST_SPAN:
                yield block

    @property
    def _pixels(self) -> int:
        return upper_bound(self.batch * math.prod(self.places))

    def _patches(self, window: Window, filters: int) -> Patches:
        return Patches(window, self.groups, filters, self.channels, self.size, self.is_matrix, self.target)

    def _moving(self, elements: float) -> float:
        return elements * self.size / MEMORY_BYTES / self.target.units

    def _cycles(self, block: PixelBlock, pooled: bool = False) -> float:
        count, (window, places) = math.prod(block.shape), block.covering(self.places)
        products, filters = (count, self.filters) if pooled else (1, count * self.filters)
        patches = self._patches(window, filters)
        columns = products * -(-patches.joined * filters // TMA_FILTERS) * TMA_FILTERS
        rows = max(upper_bound(self.batch * math.prod(places)) * patches.groups / self.target.units, TILE_ROWS)
        run = math.gcd(patches.depth * self.size, LINE_BYTES)
        pitch = patches.stored * self.size * (window.stride[-1] if patches.folded else 1)
        loads = (
            patches.terms * self.size / run * LOAD_CYCLES[run] * (UNALIGNED if pitch % min(run, SECTOR_BYTES) else 1)
        )
        images = self._pixels * math.prod(self.window.stride) * self.groups * self.channels
        copy = self._moving(images * (1 + patches.stored / (patches.stacked * patches.joined * self.channels)))
        stores = SCATTERED[block.shape[-1] > 1] if self.channels_first and self.size == 4 else 1
        times = (
            rows * loads * -(-columns // (2 * MOST_COLUMNS)),
            rows * columns * (patches.terms * self.size / OPERAND_BYTES + COLUMN_CYCLES),
            self._moving(images + self._pixels * self.groups * self.filters / products * stores),
        )
        total = float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP))
        return total + copy * patches.stacked**0.5 * (patches.folded or patches.stored > patches.joined * self.channels)
