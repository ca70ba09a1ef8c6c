"""Convolution and pooling over (batch, channels, *space). The windows are index arithmetic, and are never stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.ir.core import Number
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.checks import as_extents, as_int, as_ints, as_shape
from flydsl.graph.ops.combiners import worst
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.indexing import gather
from flydsl.graph.ops.manipulation import moveaxis, pad, reshape
from flydsl.graph.ops.products import dot_general, product_dtype
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import most

PerAxis = int | Sequence[int]


def _positive(value: Any, rank: int, argument: str, *, dynamic: bool = False) -> tuple[int, ...]:
    numbers = (as_extents if dynamic else as_ints)(value, argument) * (1 if isinstance(value, Sequence) else rank)
    if len(numbers) != rank or any(number < 1 for number in numbers):
        raise ArgumentError(f"{argument}: expected a positive integer, or {rank} of them, got {value!r}")
    return numbers


def _margins(padding: Any, spans: Sequence[int]) -> list[tuple[int, ...]]:
    if padding == "same":
        return [((span - 1) // 2, span // 2) for span in spans]
    padding = 0 if padding == "valid" else padding
    each = padding if isinstance(padding, tuple | list) else [padding] * len(spans)
    margins = [as_shape(item if isinstance(item, tuple | list) else (item, item), "padding") for item in each]
    if len(margins) != len(spans) or any(len(margin) != 2 for margin in margins):
        raise ArgumentError(f"padding: expected an integer or a pair for each of {len(spans)} axes, got {padding!r}")
    return margins


def _space_rank(x: Tensor) -> int:
    if x.ndim < 3:
        raise ArgumentError(f"x: expected the axes (batch, channels, *space), got shape {x.shape}")
    return x.ndim - 2


def _windows(x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, fill: Number) -> Tensor:
    """(batch, channels, *positions, *window)."""
    rank = _space_rank(x)
    window, stride = _positive(window, rank, "window", dynamic=True), _positive(stride, rank, "stride")
    dilation = _positive(dilation, rank, "dilation")
    spans = [(extent - 1) * gap + 1 for extent, gap in zip(window, dilation, strict=True)]
    x = pad(x, [(0, 0), (0, 0), *_margins(padding, spans)], fill)
    counts = [(extent - span) // step + 1 for extent, span, step in zip(x.shape[2:], spans, stride, strict=True)]
    if any(count < 1 for count in counts):
        raise ArgumentError(f"a window that spans {tuple(spans)} does not fit the padded extents {x.shape[2:]}")
    shape = (*x.shape[:2], *counts, *window)
    at = [positions(x.graph, shape, axis, reach=max(map(most, x.shape))) for axis in range(len(shape))]
    space = [at[2 + k] * stride[k] + at[2 + rank + k] * dilation[k] for k in range(rank)]
    return gather(x, [*at[:2], *space], shape)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Any = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    precision: str | None = None,
) -> Tensor:
    """PyTorch's convolution, with `weight` of shape (out channels, channels / groups, *window).

    `padding` is an integer, an integer or a (before, after) pair for each axis, "same" or "valid".
    """
    graph = graph_of(x, weight, bias)
    x, weight, groups = as_tensor(x, graph), as_tensor(weight, graph, "weight"), as_int(groups, "groups")
    rank = _space_rank(x)
    if weight.ndim != x.ndim or groups < 1 or weight.shape[1] * groups != x.shape[1] or weight.shape[0] % groups:
        raise ArgumentError(f"weight: shape {weight.shape} with groups={groups} does not fit x of shape {x.shape}")
    channels, dtype = weight.shape[0], product_dtype(x, weight)
    patches = _windows(x, weight.shape[2:], stride, padding, dilation, 0)
    places = patches.shape[2 : 2 + rank]
    patches = reshape(patches, (x.shape[0], groups, weight.shape[1], *patches.shape[2:]))
    filters = reshape(weight, (groups, channels // groups, *weight.shape[1:]))
    summed = (2, *range(-rank, 0))
    product = dot_general(
        patches, filters, (summed, summed), ((1,), (0,)), precision=precision, out_dtype=widened(dtype)
    )
    result = reshape(moveaxis(product, (0, -1), (1, 2)), (x.shape[0], channels, *places))
    if bias is not None:
        bias = as_tensor(bias, graph, "bias")
        if bias.shape != (channels,):
            raise ArgumentError(f"bias: expected shape {(channels,)}, got {bias.shape}")
        result = result + reshape(astype(bias, result.dtype), (channels,) + (1,) * rank)
    return astype(result, dtype)


def max_pool(
    x: Any, window: PerAxis, *, stride: PerAxis | None = None, padding: Any = 0, dilation: PerAxis = 1
) -> Tensor:
    """The stride is the window's extent unless it is given."""
    x = as_tensor(x)
    lowest = worst(x.dtype, largest=True)
    wide = astype(x, widened(x.dtype))  # most 8-bit floats have no infinity to pad with
    patches = _windows(wide, window, window if stride is None else stride, padding, dilation, lowest)
    return astype(reductions.max(patches, range(x.ndim, patches.ndim)), x.dtype)


def avg_pool(x: Any, window: PerAxis, *, stride: PerAxis | None = None, padding: Any = 0) -> Tensor:
    """The padding counts as zeros."""
    x = as_tensor(x)
    patches = _windows(x, window, window if stride is None else stride, padding, 1, 0)
    return reductions.mean(patches, range(x.ndim, patches.ndim))
