"""A depthwise causal filter along time. A thread keeps some channels' taps in registers, and slides them over steps."""

from __future__ import annotations

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels._epilogue import IN_KERNELS
from flydsl.kernels.common import VECTOR_BYTES, Live, load, shape_of, store

STEPS = 8  # of each thread
MAX_TAPS = 8
THREADS = 128


@flyc.kernel
def sliding_filter_kernel(
    x: fx.Tensor, weight: fx.Tensor, bias: Any, state: Any, activation: Any, out: fx.Tensor
) -> None:
    (batches, time, channels), taps, width = shape_of(x), shape_of(weight)[1], 8 * VECTOR_BYTES // x.dtype.width
    rest, vector = divmod(fx.Uint32(fx.block_idx.x) * THREADS + fx.Uint32(fx.thread_idx.x), channels // width)
    batch, run = divmod(rest, -(-time // STEPS))
    if batch >= batches:
        return
    whole, first = Live(width), fx.Int32(run) * STEPS

    def place(step: Any, steps: int) -> Any:
        return ((batch * steps + fx.Uint32(step)) * (channels // width) + vector) * width

    def read(offset: int) -> Any:
        step = first + offset
        values = load(x.iter, place(step, time), whole.where(fx.Uint32(step) < time))  # a negative one has wrapped
        if state is not None and offset < 0:
            earlier = load(state.iter, place(step + (taps - 1), taps - 1), whole.where(step < 0))
            values = fx.where(step < 0, earlier, values)
        return values.to(fx.Float32)

    history = [read(offset) for offset in fx.range_constexpr(1 - taps, STEPS)]
    parts = [load(weight.iter, (vector * taps + part) * width, whole) for part in fx.range_constexpr(taps)]
    flat = [value for part in parts for value in part.to(fx.Float32)]
    filters = [fx.Vector.from_elements(flat[tap::taps]) for tap in fx.range_constexpr(taps)]
    start = fx.full(width, 0.0, fx.Float32) if bias is None else load(bias.iter, vector * width, whole).to(fx.Float32)
    for offset in fx.range_constexpr(STEPS):
        sums = start
        for tap, factors in enumerate(filters):
            sums = fx.fma(history[offset + tap], factors, sums)
        result = IN_KERNELS[activation](sums).to(out.dtype)
        store(out.iter, place(first + offset, time), result, whole.where(first + offset < time))


@flyc.jit
def launch(
    x: fx.Tensor, weight: fx.Tensor, bias: Any, state: Any, activation: Any, out: fx.Tensor, stream: fx.Stream
) -> None:
    """`x` is (batch, time, channels), with whole vectors of channels, and `weight` is (channels, taps)."""
    batches, time, channels = shape_of(x)
    threads = batches * -(-time // STEPS) * (channels * x.dtype.width // (8 * VECTOR_BYTES))
    sliding_filter_kernel(x, weight, bias, state, activation, out).launch(
        grid=-(-threads // THREADS), block=THREADS, stream=stream
    )
