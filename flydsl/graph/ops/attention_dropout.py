"""Dropout of attention's weights, at one multiplication for each, in any order of the elements.

Philox gives each row and each column an odd 32-bit number, and a weight survives if their product, modulo 2³², is large
enough. Multiplying by an odd number permutes the odd numbers. So the draws along any row are independent and uniform,
and so are those down any column.
"""

from __future__ import annotations

from typing import Any

from flydsl.graph.ir.core import Shape
from flydsl.graph.ops.random import bits
from flydsl.graph.tracing.tensor import Tensor


def draws(seed: Any, shape: Shape) -> tuple[Tensor, Tensor]:
    """The numbers of the rows and of the columns."""
    return bits(seed, (*shape[:-1], 1)) | 1, bits(seed, shape[-1:], stream=1) | 1


def survives(rows: Tensor, columns: Tensor, p: float) -> Tensor:
    return rows * columns >= min(int(p * 2**32), 2**32 - 1)
