"""The layers of the random programs, in the functional forms that `torch.nn` modules call.

Each function draws a layer's options for a tensor, and gives its name and a function of that tensor and its parameters.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Layer = Callable[..., Tensor]
Made = tuple[str, Layer]


@dataclass
class Draw:
    rng: random.Random
    dtype: torch.dtype
    inputs: list[tuple[tuple[int, ...], torch.dtype, Any]] = field(default_factory=list)

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def named(self, **options: Layer) -> Made:
        return self.pick(*options.items())

    def extent(self, low: float, high: float) -> int:
        """A power of two, a round number or any number, about evenly in the logarithm."""
        n = math.exp(self.rng.uniform(math.log(low), math.log(high)))
        step = self.pick(1 << round(math.log2(n)), *[1 << max(int(math.log2(n)) - 2, 0)] * 2, 1)
        return max(round(n / step), 1) * step

    def axis(self, x: Tensor) -> int:
        return self.pick(x.ndim - 1, self.rng.randrange(x.ndim), self.rng.randrange(x.ndim))

    def divisor(self, n: int, *wanted: int) -> int:
        return math.gcd(n, self.pick(*wanted))

    def parameter(self, *shapes: Sequence[int], std: float = 1.0) -> None:
        self.inputs += [(tuple(shape), self.dtype, std) for shape in shapes]

    def indices(self, shape: Sequence[int], bound: int) -> None:
        self.inputs.append((tuple(shape), torch.int64, bound))


class Entry(NamedTuple):
    make: Callable[[Draw, Tensor], Made]
    weight: float
    ranks: Container[int]


LAYERS: list[Entry] = []


def layer(weight: float, ranks: Container[int] = range(1, 6)) -> Callable[[Any], Any]:
    return lambda make: LAYERS.append(Entry(make, weight, ranks))


@layer(8, (2, 3))
def linear(draw: Draw, x: Tensor) -> Made:
    k = x.shape[-1]
    n = draw.extent(16, 8192) if draw.chance(0.85) else draw.pick(1, 2, 10)
    if draw.chance(0.25):
        draw.parameter((k, n), std=k**-0.5)
        return f"matmul({n})", torch.matmul
    draw.parameter((n, k), *[(n,)] * draw.chance(0.7), std=k**-0.5)
    return f"linear({n})", F.linear


@layer(2, (2, 3))
def product(draw: Draw, x: Tensor) -> Made:
    (*batch, m, k), n = x.shape, draw.extent(16, 2048)
    if draw.chance(0.3):
        return "gram", lambda x: x.mT @ x / m
    transposes = draw.chance(0.5)
    draw.parameter((*batch, n, k) if transposes else (*batch, k, n), std=k**-0.5)
    return f"bmm({n}{', transposed' * transposes})", (lambda x, w: x @ w.mT) if transposes else torch.matmul


@layer(7, (4, 5))
def convolution(draw: Draw, x: Tensor) -> Made:
    rank, channels = x.ndim - 2, x.shape[1]
    taps, stride, dilation = draw.pick(1, 3, 3, 3, 4, 5, 7), draw.pick(1, 1, 1, 2), draw.pick(*[1] * 7, 2)
    groups = draw.pick(*[1] * 5, channels, draw.divisor(channels, 2, 4, 32))
    count = channels if groups == channels else math.ceil(draw.extent(8, 256) / groups) * groups
    options = {"stride": stride, "padding": draw.pick(0, taps // 2, taps // 2), "dilation": dilation, "groups": groups}
    name = f"conv{'_transpose' * draw.chance(0.25)}{rank}d"
    outer, inner = (channels, count) if "transpose" in name else (count, channels)
    shapes = (outer, inner // groups, *[taps] * rank), *[(count,)] * draw.chance(0.6)
    draw.parameter(*shapes, std=(channels // groups * taps**rank) ** -0.5)
    function = getattr(F, name)
    return f"{name}({count}, {taps}, {list(options.values())})", lambda x, *rest: function(x, *rest, **options)


@layer(1.5, (3,))
def convolution_1d(draw: Draw, x: Tensor) -> Made:
    (_, channels, _), taps, stride = x.shape, draw.pick(1, 3, 5, 9), draw.pick(1, 1, 2, 3)
    count, groups = draw.pick((draw.extent(16, 512), 1), (draw.extent(16, 512), 1), (channels, channels))
    draw.parameter((count, channels // groups, taps), (count,), std=(channels // groups * taps) ** -0.5)
    return f"conv1d({count}, {taps}, {stride}, {groups})", lambda x, w, b: F.conv1d(x, w, b, stride, 1, 1, groups)


@layer(3, (3, 4, 5))
def pooling(draw: Draw, x: Tensor) -> Made:
    kind = draw.pick("max", "max", "avg", "avg", "adaptive_avg")
    options = draw.pick((1,), (1,), (2,), (7,)) if "adaptive" in kind else draw.pick((2,), (3, 2, 1), (3, 1, 1), (4,))
    function = getattr(F, f"{kind}_pool{x.ndim - 2}d")
    return f"{kind}_pool{list(options)}", lambda x: function(x, *options)


@layer(1.5, (4,))
def resampling(draw: Draw, x: Tensor) -> Made:
    return draw.named(
        nearest=lambda x: F.interpolate(x, scale_factor=2),
        bilinear=lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        shrink=lambda x: F.interpolate(x, size=(x.shape[2] * 2 // 3, x.shape[3] * 2 // 3), mode="bilinear"),
        pixel_shuffle=lambda x: F.pixel_shuffle(x, 2),
        reflect=lambda x: F.pad(x, (2, 2, 2, 2), mode="reflect"),
    )


@layer(3, range(2, 6))
def feature_norm(draw: Draw, x: Tensor) -> Made:
    shape = x.shape[-draw.pick(1, 1, 1, x.ndim - 1) :]
    name = draw.pick("layer_norm", "layer_norm", "rms_norm")
    draw.parameter(*[shape] * (2 if name == "layer_norm" else 1))
    function = getattr(F, name)
    return f"{name}({len(shape)})", lambda x, *rest: function(x, shape, *rest, eps=1e-5)


@layer(5, range(2, 6))
def channel_norm(draw: Draw, x: Tensor) -> Made:
    groups = draw.divisor(x.shape[1], 4, 8, 32)
    draw.parameter(x.shape[1:2], x.shape[1:2])
    return draw.named(
        batch_norm=lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        frozen_norm=lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().abs() + 1, w, b),
        **{f"group_norm({groups})": lambda x, w, b: F.group_norm(x, groups, w, b)},
        **({"instance_norm": lambda x, w, b: F.instance_norm(x, weight=w, bias=b)} if x.ndim > 2 else {}),
    )


@layer(4)
def normalisation(draw: Draw, x: Tensor) -> Made:
    axis = draw.axis(x)
    name, function = draw.named(
        softmax=lambda x: x.softmax(axis),
        log_softmax=lambda x: x.log_softmax(axis),
        normalize=lambda x: F.normalize(x, dim=axis),
        centre=lambda x: x - x.mean(axis, keepdim=True),
        rms=lambda x: x / (x.square().mean(axis, keepdim=True) + 1e-5).sqrt(),
        unit_norm=lambda x: x / x.norm(),
    )
    return f"{name}({axis})", function


@layer(9)
def activation(draw: Draw, x: Tensor) -> Made:
    names = "relu relu gelu silu sigmoid tanh elu selu mish softplus softsign hardswish hardtanh leaky_relu logsigmoid"
    return (name := draw.pick(*names.split())), getattr(F, name)


@layer(5)
def arithmetic(draw: Draw, x: Tensor) -> Made:
    axis = draw.axis(x)
    along = [n if k == axis else 1 for k, n in enumerate(x.shape)]
    across = [1 if k == axis else n for k, n in enumerate(x.shape)]
    draw.parameter(shape := draw.pick(along, along, across, list(x.shape)))
    name, function = draw.named(
        add=torch.add,
        mul=torch.mul,
        gate=lambda x, y: x * y.sigmoid(),
        mask=lambda x, y: torch.where(y > 0, x, 0.5 * y),
        divide=lambda x, y: x / (1 + y.square()),
    )
    return f"{name}{shape}", function


@layer(5)
def reduction(draw: Draw, x: Tensor) -> Made:
    axis = draw.axis(x)
    axes = draw.pick([axis], [axis], [axis], list(range(axis, x.ndim)), [k for k in range(x.ndim) if k != axis] or [0])
    name, keep = draw.pick("sum", "mean", "amax", "var", "logsumexp", "vector_norm"), draw.chance(0.4)
    function = getattr(torch.linalg if name == "vector_norm" else torch, name)
    return f"{name}{axes}", lambda x: function(x, dim=axes, keepdim=keep)


@layer(2)
def scan(draw: Draw, x: Tensor) -> Made:
    axis = draw.axis(x)
    name, function = draw.named(
        cumsum=lambda x: x.cumsum(axis),
        reverse_cumsum=lambda x: x.flip(axis).cumsum(axis).flip(axis),
        exclusive_cumsum=lambda x: x.cumsum(axis) - x,
        diff=lambda x: x.diff(dim=axis),
    )
    return f"{name}({axis})", function


@layer(2.5, (2, 3, 4))
def loss(draw: Draw, x: Tensor) -> Made:
    if draw.chance(0.35):
        draw.indices((x.shape[0], *x.shape[2:]), x.shape[1])
        return "cross_entropy", F.cross_entropy
    draw.parameter(x.shape)
    return draw.named(
        mse=F.mse_loss,
        huber=F.smooth_l1_loss,
        logistic=lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        kl=lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
        cosine=lambda x, y: 1 - F.cosine_similarity(x, y).mean(),
    )


@layer(3, (3,))
def attention(draw: Draw, x: Tensor) -> Made:
    heads, size, is_causal = draw.pick(2, 4, 8, 12), draw.pick(32, 64, 64, 80, 128), draw.chance(0.5)
    is_written_out = draw.chance(0.35)
    draw.parameter((3 * heads * size, x.shape[-1]), std=x.shape[-1] ** -0.5)
    if x.shape[0] * heads * x.shape[1] ** 2 > 1 << 27:  # the check in float64 stores the scores
        return "tanh", lambda x, w: (x @ w.mT).tanh()

    def attend(x: Tensor, weight: Tensor) -> Tensor:
        q, k, v = F.linear(x, weight).unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)
        if not is_written_out:
            return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)
        scores = q @ k.mT / math.sqrt(size)
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    return f"attention({heads}x{size}{', causal' * is_causal}{', written out' * is_written_out})", attend


@layer(2)
def indexing(draw: Draw, x: Tensor) -> Made:
    axis = draw.axis(x)
    extent, kind = x.shape[axis], draw.pick("index_select", "index_select", "gather", "index_add")
    count = draw.extent(max(extent / 4, 1), extent * 2)
    if kind == "gather":
        draw.indices([count if k == axis else n for k, n in enumerate(x.shape)], extent)
        return f"gather({axis}, {count})", lambda x, index: x.gather(axis, index)
    if kind == "index_select":
        draw.indices((count,), extent)
        return f"index_select({axis}, {count})", lambda x, index: x.index_select(axis, index)
    draw.indices((extent,), count)
    shape = [count if k == axis else n for k, n in enumerate(x.shape)]
    return f"index_add({axis}, {count})", lambda x, index: x.new_zeros(shape).index_add(axis, index, x)


@layer(4, range(2, 6))
def rearrangement(draw: Draw, x: Tensor) -> Made:
    axis, other = draw.axis(x), draw.rng.randrange(x.ndim - 1)
    half = x.shape[axis] // 2
    name, function = draw.named(
        transpose=lambda x: x.transpose(other, -1).contiguous(),
        cat=lambda x: torch.cat([x, x.relu()], axis),
        glu=lambda x: F.glu(x.narrow(axis, 0, 2 * half), axis),
        roll=lambda x: x + x.roll(3, axis),
        every_other=lambda x: 2 * x[(slice(None),) * axis + (slice(None, None, 2),)],
        pad=lambda x: F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (1, 2)),
        stack=lambda x: torch.stack([x.sin(), x.cos()], -1).flatten(-2),
    )
    return f"{name}({other if name == 'transpose' else axis})", function
