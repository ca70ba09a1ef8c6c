"""Cumulative operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.torch.aten.pointwise import convert
from flydsl.torch.aten.table import Lowering, lowers


def _cumulative(function: Callable[..., Tensor]) -> Lowering:
    def lowering(out: Any, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        x = convert(x, out.dtype)
        return function(x, axis=dim) if x.ndim and x.size else x

    return lowering


lowers("cumsum")(_cumulative(fg.cumulative_sum))
lowers("cumprod")(_cumulative(fg.cumulative_prod))
lowers("logcumsumexp")(_cumulative(fg.logcumsumexp))


def _running_extremum(extremum: Callable[..., tuple[Tensor, Tensor]]) -> Lowering:
    def lowering(out: Any, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        if not (x.ndim and x.size):
            return x, fg.zeros(x.shape, dtype=fg.int64)
        return extremum(x, dim, return_indices=True)

    return lowering


lowers("cummax")(_running_extremum(fg.cummax))
lowers("cummin")(_running_extremum(fg.cummin))
