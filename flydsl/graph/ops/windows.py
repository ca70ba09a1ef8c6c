"""Windows and pooling over (batch, channels, *space). The windows are index arithmetic, and are never stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Number
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.checks import as_extents, as_ints, as_shape, replaced
from flydsl.graph.ops.combiners import worst
from flydsl.graph.ops.manipulation import expand_dims, pad, pad_axis, reshape, sliced
from flydsl.graph.ops.patches import patches
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, same

PerAxis = int | Sequence[int]


def positive(value: Any, rank: int, argument: str, *, dynamic: bool = False) -> tuple[int, ...]:
    numbers = (as_extents if dynamic else as_ints)(value, argument) * (1 if isinstance(value, Sequence) else rank)
    if len(numbers) != rank or any(number < 1 for number in numbers):
        raise ArgumentError(f"{argument}: expected a positive integer, or {rank} of them, got {value!r}")
    return numbers


def margins_of(padding: Any, spans: Sequence[int]) -> list[tuple[int, ...]]:
    if padding == "same":
        return [((span - 1) // 2, span // 2) for span in spans]
    padding = 0 if padding == "valid" else padding
    each = padding if isinstance(padding, tuple | list) else [padding] * len(spans)
    margins = [as_shape(item if isinstance(item, tuple | list) else (item, item), "padding") for item in each]
    if len(margins) != len(spans) or any(len(margin) != 2 for margin in margins):
        raise ArgumentError(f"padding: expected an integer or a pair for each of {len(spans)} axes, got {padding!r}")
    return margins


def space_rank(x: Tensor) -> int:
    if x.ndim < 3:
        raise ArgumentError(f"x: expected the axes (batch, channels, *space), got shape {x.shape}")
    return x.ndim - 2


def windows_of(x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, fill: Number) -> Tensor:
    """(batch, channels, *positions, *window)."""
    rank = space_rank(x)
    window, stride = positive(window, rank, "window", dynamic=True), positive(stride, rank, "stride")
    dilation = positive(dilation, rank, "dilation")
    spans = [(extent - 1) * gap + 1 for extent, gap in zip(window, dilation, strict=True)]
    before, after = zip(*margins_of(padding, spans), strict=True)
    padded = tuple(map(sum, zip(x.shape[2:], before, after, strict=True)))
    counts = [(extent - span) // step + 1 for extent, span, step in zip(padded, spans, stride, strict=True)]
    if any(count < 1 for count in counts):
        raise ArgumentError(f"a window that spans {tuple(spans)} does not fit the padded extents {padded}")
    return patches(x, Window(window, stride, dilation, before, after), counts, fill)


def framed(x: Tensor, frames: Mapping[int, tuple[Extent, Extent]]) -> Tensor:
    """Pads with zeros, or crops. For some axes, `frames` has where x starts and how long the result is."""
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * x.ndim
    kept = {}
    for axis, (before, length) in frames.items():
        after, start = length - before - x.shape[axis], max(-before, 0)
        widths[axis], kept[axis] = (max(before, 0), max(0, after)), slice(start, start + length)
    return sliced(x if all(same(pair, (0, 0)) for pair in widths) else pad(x, widths), kept)


def spaced(x: Tensor, steps: Mapping[int, int]) -> Tensor:
    """With `step - 1` zeros after each element, along some axes."""
    for axis, step in steps.items():
        if step > 1:
            apart = pad_axis(expand_dims(x, axis + 1), axis + 1, 0, step - 1, 0)
            x = reshape(apart, replaced(x.shape, axis, x.shape[axis] * step))
    return x


def max_pool(
    x: Any, window: PerAxis, *, stride: PerAxis | None = None, padding: Any = 0, dilation: PerAxis = 1
) -> Tensor:
    """The stride is the window's extent unless it is given."""
    x = as_tensor(x)
    lowest = worst(x.dtype, largest=True)
    wide = astype(x, widened(x.dtype))  # most 8-bit floats have no infinity to pad with
    patches = windows_of(wide, window, window if stride is None else stride, padding, dilation, lowest)
    return astype(reductions.max(patches, range(x.ndim, patches.ndim)), x.dtype)


def avg_pool(x: Any, window: PerAxis, *, stride: PerAxis | None = None, padding: Any = 0) -> Tensor:
    """The padding counts as zeros."""
    x = as_tensor(x)
    patches = windows_of(x, window, window if stride is None else stride, padding, 1, 0)
    return reductions.mean(patches, range(x.ndim, patches.ndim))
