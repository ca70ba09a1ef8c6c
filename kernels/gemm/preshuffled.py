"""A product on CDNA's matrix cores, written by hand, whose weight is stored in the order that the lanes want it.

The weight goes from memory straight to registers, and only x passes through LDS. The kernel moves 32-bit words, so it
serves every type: a lane's 16 bytes of a row are one or two instructions' worth, and in MXFP4 exactly one scale's.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.errors import TargetError
from flydsl.kernels.common import Live, load, shape_of, shared_array, store, strides_of
from flydsl.kernels.mma import Tiling

TILE, SIDE, WAVE, WAVES = 128, 16, 64, 4  # a wave has all of the tile's rows, and a quarter of its columns
DOWN, ACROSS = TILE // SIDE, TILE // SIDE // WAVES  # a wave's instructions in each direction
CHUNK, SLICE, STEP = 4, 16, 32  # words of a row: for a lane, for a wave's one load, and between two barriers
SLICES, THREADS = STEP // SLICE, WAVES * WAVE
PASSES = tuple(range(0, TILE, THREADS * CHUNK // STEP))  # the first row of each of a thread's loads of x
BURST = 2  # groups of rows that are read from LDS together
SCALED_ROWS = 32  # whose scales for one step are a word in each lane


class _Stream:
    """Loads through a buffer descriptor, so that a step changes only a scalar offset."""

    def __init__(self, tensor: Any, start: Any, offsets: list[Any], width: int, advance: int) -> None:
        self.buffer = fx.rocdl.make_buffer_ptr(fx.recast_iter(fx.Int32, tensor.iter) + start)
        self.offsets, self.width, self.advance = offsets, width, advance

    def fetch(self, step: Any, which: slice | None = None) -> list[Any]:
        atom, loaded = fx.make_copy_atom(fx.rocdl.BufferCopy(32 * self.width), fx.Int32), []
        for offset in self.offsets[which or slice(None)]:
            registers = fx.make_rmem_tensor(self.width, fx.Int32)
            source = fx.make_view(self.buffer + offset, fx.make_layout(self.width, 1))
            fx.copy(atom, source, registers, soffset=step * self.advance)
            loaded.append(registers.load() if self.width > 1 else registers[0])
        return loaded


def _in_lane_order(tensor: Any, first: Any, groups: list[Any], width: int, loads: int) -> _Stream:
    """For groups of rows from `first` on, each stored as (steps, loads, lanes, width). Missing ones repeat the last."""
    advance, last = loads * WAVE * width, shape_of(tensor)[0] - 1 - first
    pitch = strides_of(tensor)[0] * tensor.dtype.width // 32
    starts = [fx.min(group, last) * pitch + fx.Uint32(fx.lane_id()) * width for group in groups]
    offsets = [start + number * WAVE * width for number in range(loads) for start in starts]
    return _Stream(tensor, fx.Int64(first) * pitch, offsets, width, advance)


class _Product:
    """A wave's sums. The weight is the instruction's first operand, so a lane holds four neighbouring columns."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.calls = dtype, 1 if fx.current_target().isa == "gfx950" else 2
        self.sums = fx.make_rmem_tensor((4, ACROSS, DOWN), fx.Float32)
        self.sums.fill(0)

    def multiply(self, lefts: dict[int, Any], rights: list[Any], number: int, scales: list[Any]) -> None:
        """Slice `number` of some groups of rows. A word of scales has a byte for each of two groups in each slice."""
        depth, words = SLICE * 32 // self.dtype.width // self.calls, CHUNK // self.calls
        # The newest read goes first, so that one wait covers them all.
        for call, down, across in itertools.product(range(self.calls), reversed(lefts), reversed(range(ACROSS))):
            if scales:
                selectors = {"opsel_a": 2 * number + across, "opsel_b": 2 * number + down % 2}
                operation: Any = fx.rocdl.cdna4.MFMAScale(SIDE, SIDE, depth, self.dtype, **selectors)
                fields = {"scale_a": scales[0], "scale_b": scales[1 + down // 2]}
            else:
                operation, fields = fx.rocdl.MFMA(SIDE, SIDE, depth, self.dtype), {}
            a, b = (self._fragment(x[call * words : (call + 1) * words]) for x in (rights[across], lefts[down]))
            sums = self.sums[None, across, down]
            fx.gemm(fx.make_mma_atom(operation), sums, a, b, sums, **fields)

    def _fragment(self, words: Any) -> Any:
        values = words.bitcast(self.dtype) if self.dtype.width == 16 else words
        fragment = fx.make_rmem_tensor(len(values), values.dtype)
        fragment.store(values)
        return fragment


class _Tiles:
    """Two tiles of x in LDS. The chunks of a row are XORed with its number, so no two lanes meet in a bank."""

    def __init__(self) -> None:
        self.pointer = shared_array(fx.SharedAllocator(), fx.Int32, 2 * TILE * STEP)
        self.swizzle = fx.SwizzleType.get(3, 2, int(math.log2(fx.current_target().banks // CHUNK)))

    def _at(self, slot: int, first_row: int, row: Any, word: Any) -> Any:
        """`first_row` is a multiple of the swizzle's period, and becomes part of the instruction."""
        return self.pointer + self.swizzle(row * STEP + word) + (slot * TILE + first_row) * STEP

    def read(self, slot: int, down: int, number: int) -> Any:
        group, line = divmod(fx.Uint32(fx.lane_id()), SIDE)
        return load(self._at(slot, down * SIDE, line, number * SLICE + group * CHUNK), 0, Live(CHUNK))

    def write(self, slot: int, first_row: int, words: Any) -> None:
        row, chunk = divmod(fx.Uint32(fx.thread_idx.x), STEP // CHUNK)
        store(self._at(slot, first_row, row, chunk * CHUNK), 0, words, Live(CHUNK))


class _Steps:
    """The order of a step's instructions. Each register is loaded again as soon as it has been used."""

    def __init__(self, count: int, rows: _Stream, weight: _Stream, scales: list[_Stream], product: _Product) -> None:
        self.count, self.rows, self.weight, self.scales = count, rows, weight, scales
        self.tiles, self.product = _Tiles(), product

    def _clamped(self, step: Any) -> Any:
        """Past the end the last step is loaded again, which spares the loop a branch."""
        return fx.min(fx.Uint32(step), self.count - 1)

    def _scale_words(self, step: Any) -> list[Any]:
        return [word for stream in self.scales for word in stream.fetch(step)]

    def start(self) -> Any:
        """Fills slot 0. Returns what a step needs in registers: the next step's x, and its own weight and scales."""
        zero = fx.Uint32(0)
        first_tile = self.rows.fetch(zero)
        carried = self.rows.fetch(self._clamped(1)), self.weight.fetch(zero), self._scale_words(zero)
        for first, words in zip(PASSES, first_tile, strict=True):
            self.tiles.write(0, first, words)
        return carried

    def take(self, step: Any, slot: int, carried: Any) -> Any:
        held, rights, scales = map(list, carried)
        following, after = self._clamped(step + 1), self._clamped(step + 2)
        bursts = list(itertools.product(range(SLICES), range(0, DOWN, BURST)))

        def read(number: int, first: int) -> dict[int, Any]:
            return {down: self.tiles.read(slot, down, number) for down in range(first, first + BURST)}

        fx.barrier()
        ahead, next_scales = read(*bursts[0]), self._scale_words(following)
        for turn, (number, first) in enumerate(bursts):
            lefts, own = ahead, slice(number * ACROSS, (number + 1) * ACROSS)
            ahead = read(*bursts[turn + 1]) if turn + 1 < len(bursts) else {}
            if turn < len(held):
                self.tiles.write(1 - slot, PASSES[turn], held[turn])
                held[turn : turn + 1] = self.rows.fetch(after, slice(turn, turn + 1))
            fx.rocdl.sched_barrier(0)
            self.product.multiply(lefts, rights[own], number, scales)
            fx.rocdl.sched_barrier(0)
            if first + BURST == DOWN:
                rights[own] = self.weight.fetch(following, own)
        return held, rights, next_scales


@flyc.kernel
def preshuffled_gemm_kernel(
    x: fx.Tensor, weight: fx.Tensor, scales: Any, out: fx.Tensor, tiling: Any, dtype: Any
) -> None:
    (m, n), steps, place = shape_of(out), tiling.counts[2], tiling.place(fx.block_idx.x)
    thread, lane = fx.Uint32(fx.thread_idx.x), fx.Uint32(fx.lane_id())
    wave, (group, line), (row, chunk) = thread // WAVE, divmod(lane, SIDE), divmod(thread, STEP // CHUNK)
    top, pitch = place.row * TILE, strides_of(x)[0] * x.dtype.width // 32
    offsets = [fx.min(row + first, m - 1 - top) * pitch + chunk * CHUNK for first in PASSES]
    rows = _Stream(x, fx.Int64(top) * pitch, offsets, CHUNK, STEP)
    groups = [wave * ACROSS + across for across in fx.range_constexpr(ACROSS)]
    weights, factors = _in_lane_order(weight, place.col * DOWN, groups, CHUNK, SLICES), []
    if scales:
        count = TILE // SCALED_ROWS
        factors.append(_in_lane_order(scales[1], place.col * count, [wave], 1, 1))
        factors.append(_in_lane_order(scales[0], place.row * count, list(fx.range_constexpr(count)), 1, 1))
    product = _Product(dtype)
    loop = _Steps(steps, rows, weights, factors, product)
    carried = loop.start()
    # With two steps to a turn, the slots are constants.
    for step in range(0, steps - 1, 2, unroll=1):  # type: ignore[call-overload]
        carried = loop.take(step + 1, 1, loop.take(step, 0, carried))
    if steps % 2:
        loop.take(steps - 1, 0, carried)

    for down, across in itertools.product(fx.range_constexpr(DOWN), fx.range_constexpr(ACROSS)):
        i, j = top + down * SIDE + line, place.col * TILE + groups[across] * SIDE + group * 4
        live = Live(4).where(i < m if m % TILE else True).where(j < n if n % TILE else True)
        store(out.iter + fx.Int64(i) * n, j, product.sums[None, across, down].load().to(out.dtype), live)


def _launch(x: Any, weight: Any, scales: list[Any], out: Any, dtype: Any, stream: Any) -> None:
    target, supported = fx.current_target(), ("gfx950",) if scales else ("gfx942", "gfx950")
    if target.isa not in supported:
        raise TargetError(f"this product runs on {' and '.join(supported)}, not on {target}")
    (m, n), words = shape_of(out), shape_of(x)[1] * x.dtype.width // 32
    tiling = Tiling((1, m, n, words), (TILE, TILE, STEP), group=8, chiplets=8)
    preshuffled_gemm_kernel(x, weight, scales, out, tiling, dtype).launch(
        grid=tiling.places, block=THREADS, stream=stream, value_attrs={"min_blocks_per_unit": 2}
    )


@flyc.jit
def launch(x: fx.Tensor, weight: fx.Tensor, out: fx.Tensor, stream: fx.Stream) -> None:
    _launch(x, weight, [], out, x.dtype, stream)


@flyc.jit
def launch_mxfp4(
    x: fx.Tensor, weight: fx.Tensor, x_scales: fx.Tensor, weight_scales: fx.Tensor, out: fx.Tensor, stream: fx.Stream
) -> None:
    _launch(x, weight, [x_scales, weight_scales], out, fx.Float4E2M1FN, stream)
