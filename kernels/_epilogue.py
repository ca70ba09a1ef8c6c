"""The bias and the activation that end a product."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flydsl.expr as fx
import flydsl.graph as fg
from flydsl.kernels import mma
from flydsl.kernels._checks import one_of
from flydsl.kernels.common import load, shape_of, store

ACTIVATIONS: dict[str | None, Callable[[fg.Tensor], fg.Tensor]] = {
    None: lambda x: x,
    "relu": fg.relu,
    "silu": fg.silu,
    "gelu": fg.gelu,
    "gelu_tanh": partial(fg.gelu, approximate="tanh"),
}


def _times_sigmoid(x: Any, argument: Any) -> Any:
    return x * fx.reciprocal(1.0 + fx.exp2(argument * -math.log2(math.e)))


# The same, on float32 values of a hand-written kernel.
IN_KERNELS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": lambda x: x * (fx.erf(x * math.sqrt(0.5)) * 0.5 + 0.5),
    "gelu_tanh": lambda x: _times_sigmoid(x, x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi))),
    "relu": lambda x: fx.max(x, 0.0),
}


def finish(sums: fg.Tensor, bias: fg.Tensor | None, activation: str | None, dtype: fg.DType) -> fg.Tensor:
    """Schedules know the result as "out"."""
    one_of("activation", activation, list(ACTIVATIONS))
    return ACTIVATIONS[activation](sums if bias is None else sums + bias).to(dtype).named("out")


def finish_by_hand(bias: Any, activation: str | None, out: Any, width: int) -> mma.Epilogue:
    """`finish` for an engine."""

    def column(at: mma.Spot) -> Any:
        return at.col * width

    def compute(at: mma.Spot, sums: Any, *biases: Any) -> list[Any]:
        return [IN_KERNELS[activation](sums + biases[0].to(fx.Float32) if biases else sums).to(out.dtype)]

    def write(at: mma.Spot, value: Any) -> None:
        store(out.iter, at.row * shape_of(out)[-1] + column(at), value, at.live)

    sources = [] if bias is None else [mma.Source(lambda at: load(bias.iter, column(at), at.live), (False, True))]
    return mma.Epilogue(width, compute, [write], sources)
