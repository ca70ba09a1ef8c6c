"""Convolution, its transpose and its gradients, over (batch, channels, *space)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError
from flydsl.graph.autodiff.custom_gradients import custom_vjp
from flydsl.graph.ir.convolution_nodes import ROLES, Role, Window
from flydsl.graph.ir.core import Shape
from flydsl.graph.ir.rounding import is_float8, widened
from flydsl.graph.ops import depthwise
from flydsl.graph.ops.checks import as_int, as_ints
from flydsl.graph.ops.manipulation import reshape
from flydsl.graph.ops.products import check_precision, multiplied, product_dtype
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.ops.windows import PerAxis, margins_of, positive, space_rank
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor

FEW_TERMS = 32  # an ungrouped float32 convolution with no more waits for memory, so TF32 would only lose precision
_DEPTHWISE = {"y": depthwise.output, "x": depthwise.input, "filter": depthwise.filter}


@dataclass(frozen=True)
class Convolution:
    """Relates x through a filter to y."""

    window: Window
    groups: int
    precision: str | None = None

    def give(self, role: Role, a: Tensor, b: Tensor, shape: Shape) -> Tensor:
        """One of x, the filter and y from the other two, which come in that order. The sums are not yet rounded."""
        dtype = widened(product_dtype(a, b))
        if not (a.size and b.size and math.prod(shape)):
            return a.graph.constant(0, shape, dtype)
        filter_shape = shape if role == "filter" else (a if role == "x" else b).shape
        if depthwise.is_depthwise(filter_shape, self.groups):
            # The gradient of its sums over windows would add up the filter's in one slow reduction.
            sums = functools.partial(_DEPTHWISE[role], shape=shape, window=self.window, groups=self.groups)
            return astype(custom_vjp(sums, lambda pair, _, g: self.gradients(role, pair[0], pair[1], g))(a, b), dtype)
        filters, channels = map(int, filter_shape[:2])  # the layout of the operands depends on them
        terms = {"y": channels, "x": filters // self.groups}.get(role, math.inf) * math.prod(self.window.taps)
        a, b, accumulator = multiplied(a, b, dtype)
        if "fnuz" in a.dtype.name + b.dtype.name and role != "filter" and max(self.groups, *self.window.stride) > 1:
            a, b = astype(a, dtypes.bfloat16), astype(b, dtypes.bfloat16)  # a filter with holes needs both zeros
        tf32 = self.precision == "tf32" and a.dtype == dtypes.float32 and (terms > FEW_TERMS or self.groups > 1)
        attrs = {"gives": role, "window": self.window, "groups": self.groups, "tf32": tf32}
        products = a.graph.emit("convolution", (a, b), shape, accumulator, **attrs)
        products.value.node.revised = "convolution"
        return astype(products, dtype)

    def gradients(self, role: Role, a: Tensor, b: Tensor, cotangent: Tensor) -> tuple[Tensor, ...]:
        """The cotangent takes the result's role, and each operand's gradient follows from the other two."""
        dtype = dtypes.bfloat16 if is_float8(a.dtype) else product_dtype(a, b)
        given = [other for other in ROLES if other != role]
        known = {each: astype(x, dtype) for each, x in zip((*given, role), (a, b, cotangent), strict=True)}
        pairs = ([known[other] for other in ROLES if other != each] for each in given)
        return tuple(self.give(each, p, q, known[each].shape) for each, (p, q) in zip(given, pairs, strict=True))


def window_of(taps: Sequence[int], stride: PerAxis, padding: Any, dilation: PerAxis) -> Window:
    """From the arguments of `conv`."""
    rank, taps = len(taps), as_ints(taps, "weight")
    plain = replace(Window.pointwise(rank), taps=taps, dilation=positive(dilation, rank, "dilation"))
    before, after = (as_ints(side, "padding") for side in zip(*margins_of(padding, plain.spans), strict=True))
    return replace(plain, stride=positive(stride, rank, "stride"), before=before, after=after)


def transposed_window(window: Window, output_padding: PerAxis) -> Window:
    """That of the convolution whose transpose has `output_padding` more elements at the far end of each axis."""
    extra = as_ints(output_padding, "output_padding") * (
        1 if isinstance(output_padding, Sequence) else len(window.taps)
    )
    limits = list(map(max, window.stride, window.dilation))
    if len(extra) != len(limits) or not all(0 <= count < limit for count, limit in zip(extra, limits, strict=True)):
        problem = f"expected an integer, or {len(limits)} of them, below the stride or the dilation"
        raise ArgumentError(f"output_padding: {problem}, got {output_padding!r}")
    return replace(window, after=tuple(zeros - count for zeros, count in zip(window.after, extra, strict=True)))


def with_bias(sums: Tensor, bias: Any, dtype: DType) -> Tensor:
    """Rounds once, after the bias."""
    if bias is not None:
        bias, channels = as_tensor(bias, sums.graph, "bias"), sums.shape[1]
        if bias.shape != (channels,):
            raise ArgumentError(f"bias: expected shape {(channels,)}, got {bias.shape}")
        sums = sums + reshape(astype(bias, sums.dtype), (channels,) + (1,) * (sums.ndim - 2))
    return astype(sums, dtype)


def _checked(x: Any, weight: Any, bias: Any, groups: Any, *, transposed: bool) -> tuple[Tensor, Tensor, int]:
    graph = graph_of(x, weight, bias)
    x, weight, groups = as_tensor(x, graph), as_tensor(weight, graph, "weight"), as_int(groups, "groups")
    fits = weight.ndim == space_rank(x) + 2 and groups > 0 and weight.shape[0] % groups == 0
    if not fits or x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups):
        raise ArgumentError(f"weight: shape {weight.shape} with groups={groups} does not fit x of shape {x.shape}")
    positive(weight.shape[2:], x.ndim - 2, "window")
    return x, weight, groups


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
    check_precision(precision)
    x, weight, groups = _checked(x, weight, bias, groups, transposed=False)
    window = window_of(weight.shape[2:], stride, padding, dilation)
    positions = window.positions(x.shape[2:])
    if any(count < 1 for count in positions):
        padded = tuple(map(sum, zip(x.shape[2:], window.before, window.after, strict=True)))
        raise ArgumentError(f"a window that spans {window.spans} does not fit the padded extents {padded}")
    sums = Convolution(window, groups, precision).give("y", x, weight, (x.shape[0], weight.shape[0], *positions))
    return with_bias(sums, bias, product_dtype(x, weight))


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Any = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    precision: str | None = None,
) -> Tensor:
    """PyTorch's transposed convolution, with `weight` of shape (channels, out channels / groups, *window).

    It is the gradient of `conv` by its input. `padding` crops the result, and `output_padding` adds to its far ends.
    """
    check_precision(precision)
    x, weight, groups = _checked(x, weight, bias, groups, transposed=True)
    window = transposed_window(window_of(weight.shape[2:], stride, padding, dilation), output_padding)
    axes = zip(x.shape[2:], window.stride, window.spans, window.before, window.after, strict=True)
    space = tuple((count - 1) * step + span - before - after for count, step, span, before, after in axes)
    if any(extent < 1 for extent in space):
        raise ArgumentError(f"padding: {padding!r} leaves a result with the extents {space}")
    sums = Convolution(window, groups, precision).give("x", weight, x, (x.shape[0], weight.shape[1] * groups, *space))
    return with_bias(sums, bias, product_dtype(x, weight))
