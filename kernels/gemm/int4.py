"""A few rows times an int4 weight, on the engine for few rows. It is bound by reading the weight, and by unpacking it.

A lane loads 32 codes at a time. Two codes that lie 16 bits apart become a pair of floats in one logical operation, as
the last bits of a mantissa, and the pair is centred and scaled in 16 bits. The terms of `x` are put in that order too.
"""

from __future__ import annotations

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels import mma
from flydsl.kernels._epilogue import finish_by_hand
from flydsl.kernels.common import Live, load, shape_of

NIBBLES, WORDS = 8, 4  # in a word, and in a load
RUN = NIBBLES * WORDS  # codes that share a scale, at least
# The power of two from which a float's last bit counts 1, and the bits of a pair of those.
_BASES = {fx.Float16: (1024, 0x6400_6400), fx.BFloat16: (128, 0x4300_4300)}
_PAIRED = [first + half for first in range(NIBBLES // 2) for half in (0, NIBBLES // 2)]


def _weights(dtype: Any, packed: Any, scales: Any, zeros: Any) -> mma.Operand:
    words, groups = shape_of(packed)[1], shape_of(scales)[1]
    base, bits = _BASES[dtype]
    # The grid has one row. An instruction has room for one constant, the mask, so the compiler must not see a second.
    exponents = fx.where(fx.block_idx.y == 0, bits, 0)

    def read(at: mma.Spot) -> Any:
        return load(packed.iter, at.row * words + at.col * WORDS, Live(WORDS).where(at.live.some), cache="readonly")

    def of_group(tensor: Any) -> mma.Source:
        runs = words // (WORDS * groups)
        return mma.Source(lambda at: load(tensor.iter, at.row * groups + at.col // runs, Live().where(at.live.some)))

    def unpack(at: mma.Spot, codes: Any, scale: Any, zero: Any = None) -> Any:
        pairs = [word >> shift & 0x000F_000F | exponents for word in codes for shift in range(0, 16, 4)]
        raised = fx.Vector.from_elements(pairs).bitcast(dtype)
        return (raised - dtype(base + 8) if zero is None else raised - dtype(base) - zero.to(dtype)) * scale

    sources = [mma.Source(read), *(of_group(tensor) for tensor in (scales, zeros) if tensor is not None)]
    return mma.Operand(dtype, "cols", RUN, sources, unpack)


@flyc.kernel
def int4_kernel(
    x: fx.Tensor, weight: Any, bias: Any, out: fx.Tensor, activation: Any, tiling: Any, warps: Any, stages: Any
) -> None:
    plain = mma.Operand.of(mma.Strided(x.iter, (tiling.shape[3], 1)), NIBBLES)
    paired = mma.Operand(x.dtype, "cols", NIBBLES, plain.sources, lambda at, terms: terms.shuffle(terms, _PAIRED))
    width = min(4, tiling.tile[0] * tiling.tile[1] // fx.known_block_size()[0])
    mma.few_rows(
        tiling,
        paired,
        [_weights(x.dtype, *weight)],
        finish_by_hand(bias, activation, out, width),
        operation=mma.half_operation(x.dtype),
        warps=warps,
        stages=stages,
    )


def _geometry(rows: int, n: int, units: int) -> tuple[int, tuple[int, int], int]:
    """A tile's columns, the warps that share those and its terms, and the stages. Wide tiles read `x` less often."""
    columns = next((size for size in (128, 64, 32) if 4 * -(-n // size) >= 3 * units), 16)
    across = max(columns // 32, 1)
    return columns, (across, 8 // across), 2 if rows <= 16 else 1


@flyc.jit
def launch(
    x: fx.Tensor,
    packed: fx.Tensor,
    scales: fx.Tensor,
    zeros: Any,
    bias: Any,
    activation: Any,
    out: fx.Tensor,
    stream: fx.Stream,
) -> None:
    """For NVIDIA. `scales` have x's dtype, `zeros` are bytes, and a group is a multiple of `RUN` codes."""
    target, (*rows, k), n = fx.current_target(), shape_of(x), shape_of(packed)[0]
    m = math.prod(rows)
    columns, warps, stages = _geometry(m, n, target.units)
    tiling = mma.Tiling((1, m, n, k), (16 if m <= 16 else 32, columns, warps[1] * 4 * RUN))
    int4_kernel(x, (packed, scales, zeros), bias, out, activation, tiling, warps, stages).launch(
        grid=tiling.places, block=warps[0] * warps[1] * target.wave, stream=stream
    )
