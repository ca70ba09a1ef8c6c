"""Dynamic sizes as numbers in a graph, as in `x / x.shape[0]`."""

from __future__ import annotations

import operator
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.core import Shape
from flydsl.graph.ops.elementwise import sqrt
from flydsl.graph.ops.manipulation import broadcast_to
from flydsl.graph.ops.promotion import astype, index_dtype
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Real, Size

_EXACT = (operator.add, operator.sub, operator.mul, operator.truediv)


def size_value(graph: Graph, value: Size | Real, shape: Shape, dtype: DType) -> Tensor:
    """A graph that is not given the size at run time, such as a combiner, fixes it. So does a value beyond 64 bits."""
    if isinstance(value, Size) and value.domain is graph.domain and value.domain.fits_kernels(value):
        scalar = graph.emit("size", (), (), index_dtype(value.peak), value=value)
    elif isinstance(value, Real) and (computed := _in_float64(graph, value)) is not None:
        scalar = computed
    else:
        return graph.constant(value.fixed(), shape, dtype)
    return broadcast_to(astype(scalar, dtype), shape)


def _in_float64(graph: Graph, value: Real) -> Tensor | None:
    def wide(number: Any) -> Tensor:
        return graph.constant(number if isinstance(number, Size | Real) else float(number), (), dtypes.float64)

    left, right = value.operands
    if value.function in _EXACT:
        result: Tensor = value.function(wide(left), wide(right))
        return result
    if value.function is operator.pow and not isinstance(right, Size | Real) and abs(right) in (0.5, 1):
        power = wide(left) if abs(right) == 1 else sqrt(wide(left))
        return power if right > 0 else 1 / power
    return None
