"""The ready kernels' cases for `benchmarks.library`: arguments, and the same work in PyTorch's best forms."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flydsl.kernels import attention, conv, gemm, moe, norm

Function = Callable[..., Any]
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


@dataclass
class Case:
    """`ours` is a jit function, called with `inputs` and `options`. Peers get the inputs, and the first is trusted."""

    ours: Any
    inputs: Sequence[Tensor]
    peers: dict[str, Function]
    flops: float = 0  # at the rate of bfloat16
    options: dict[str, Any] = field(default_factory=dict)


class Entry(NamedTuple):
    make: Callable[..., Case]
    sizes: tuple[Any, ...]
    small_sizes: tuple[Any, ...]  # for the simulator
    goal: tuple[str, float] | None = None  # the least speed, as a share of the floor's or of the best peer's
    compiled: bool = False  # whether the first peer is also run under Inductor


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape: int, scale: float = 1.0, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, device=device()).mul_(scale).to(dtype)


def _scales(*shape: int) -> Tensor:
    return torch.rand(shape, device=device()) + 0.5


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _added(normalize: Function, x: Tensor, residual: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return normalize(h, *affine), h


def _quantized(normalize: Function, *operands: Tensor) -> tuple[Tensor, Tensor]:
    h = normalize(*(x.float() for x in operands))
    scale = h.abs().amax(-1, keepdim=True) / 448
    return (h / scale).to(FP8), scale


def _rms_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    normed, scaled = x * rstd, grad.float() * weight
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (grad * normed).sum(0).to(x.dtype)


def _layer_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + 1e-5)
    normed, scaled = (x - mean) * rstd, grad.float() * weight
    dx = (scaled - scaled.mean(-1, keepdim=True) - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (grad * normed).sum(0).to(x.dtype), grad.float().sum(0).to(x.dtype)


def _softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return (y * (grad.float() - (grad.float() * y).sum(-1, keepdim=True))).to(y.dtype)


def rows(ours: Any, peer: Function, matrices: int, vectors: int, count: int, features: int) -> Case:
    inputs = [randn(count, features) for _ in range(matrices)] + [randn(features) for _ in range(vectors)]
    return Case(ours, inputs, {"eager": peer})


def cross_entropy(count: int, classes: int) -> Case:
    inputs = [randn(count, classes), torch.randint(classes, (count,), device=device())]
    return Case(norm.cross_entropy, inputs, {"eager": lambda logits, labels: F.cross_entropy(logits.float(), labels)})


def cross_entropy_backward(count: int, classes: int) -> Case:
    def peer(grad: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        chances, is_label = logits.float().softmax(-1), torch.arange(classes, device=labels.device) == labels[:, None]
        return (torch.where(is_label, chances - 1, chances) * (grad / count)).to(logits.dtype)

    return Case(norm.cross_entropy_backward, [_scales(), *cross_entropy(count, classes).inputs], {"eager": peer})


def linear(n: int) -> Case:
    return Case(gemm.linear, [randn(n, n), randn(n, n), randn(n)], {"cuBLAS": F.linear}, 2 * n**3)


def batched(batch: int, n: int) -> Case:
    return Case(gemm.matmul, [randn(batch, n, n), randn(batch, n, n)], {"cuBLAS": torch.bmm}, 2 * batch * n**3)


def fp8_linear(n: int) -> Case:
    def peer(x: Tensor, weight: Tensor, down: Tensor, across: Tensor, fast: bool = False) -> Tensor:
        return torch._scaled_mm(x, weight.T, down, across.view(1, n), out_dtype=BF16, use_fast_accum=fast)

    inputs = [randn(n, n, dtype=FP8), randn(n, n, dtype=FP8), _scales(n, 1), _scales(n, 1)]
    peers: dict[str, Function] = {"_scaled_mm": peer, "with fast_accum": partial(peer, fast=True)}
    return Case(gemm.scaled_linear, inputs, peers, n**3)


def block_scaled_linear(n: int) -> Case:
    def plain(x: Tensor, weight: Tensor, down: Tensor, across: Tensor) -> Tensor:
        across = across.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return F.linear((x.float() * down.repeat_interleave(128, 1)).to(BF16), (weight.float() * across).to(BF16))

    def scaled_mm(x: Tensor, weight: Tensor, _: Tensor, across: Tensor) -> Tensor:
        return torch._scaled_mm(x, weight.T, by_column, across.T, out_dtype=BF16)

    inputs = [randn(n, n, dtype=FP8), randn(n, n, dtype=FP8), _scales(n, n // 128), _scales(n // 128, n // 128)]
    by_column = inputs[2].T.contiguous().T
    return Case(gemm.block_scaled_linear, inputs, {"eager": plain, "_scaled_mm": scaled_mm}, n**3)


def int8_linear(n: int) -> Case:
    inputs = [randn(16, n), torch.randint(-128, 128, (n, n), dtype=torch.int8, device=device()), randn(n)]
    return Case(gemm.int8_linear, inputs, {"eager": lambda x, weight, scale: F.linear(x, weight.to(x.dtype)) * scale})


def int4_linear(n: int) -> Case:
    def plain(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        codes = packed[..., None] >> torch.arange(0, 32, 4, device=x.device, dtype=torch.int32) & 15
        return F.linear(x, ((codes.view(n, -1, 128) - 8) * scales[..., None]).view(n, n))

    @functools.cache
    def repacked() -> tuple[Tensor, int, Tensor]:
        """PyTorch wants the first code of a byte in its high bits, and a zero beside each scale."""
        weight = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
        return weight, 128, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()

    pairs, scales = torch.randint(256, (n, n // 2), dtype=torch.uint8, device=device()), randn(n, n // 128)
    peers: dict[str, Function] = {"eager": plain, "int4pack": lambda x, *_: torch._weight_int4pack_mm(x, *repacked())}
    return Case(gemm.int4_linear, [randn(16, n), pairs.view(torch.int32), scales], peers)


def convolution(shape: tuple[int, ...], filters: int, taps: int = 3, last: bool = True, **options: int) -> Case:
    """`shape` has the channels last, and with `last` the tensors do too."""
    rank, options = len(shape) - 2, {"padding": taps // 2, **options}
    ours, theirs = (conv.conv2d, F.conv2d) if rank == 2 else (conv.conv3d, F.conv3d)
    x, weight = randn(*shape), randn(filters, *[taps] * rank, shape[-1] // options.get("groups", 1))
    flops = 2 * x[..., 0].numel() / options.get("stride", 1) ** rank * weight.numel()
    if not last:
        inputs = [t.movedim(-1, 1).contiguous() for t in (x, weight)]
        return Case(ours, inputs, {"cuDNN": partial(theirs, **options)}, flops, options)

    def peer(x: Tensor, weight: Tensor) -> Tensor:
        return theirs(x.movedim(-1, 1), weight.movedim(-1, 1), **options).movedim(1, -1)

    return Case(ours, [x, weight], {"cuDNN": peer}, flops, {"channels_last": True, **options})


def causal_conv1d(batch: int, time: int, channels: int) -> Case:
    def peer(x: Tensor, weight: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 3, 0)).float()
        return sum(padded[:, tap : tap + time] * weight[:, tap] for tap in range(4)).to(x.dtype)

    return Case(conv.causal_conv1d, [randn(batch, time, channels), randn(channels, 4)], {"eager": peer})


def moe_layer(tokens: int, experts: int = 64, k: int = 8, hidden: int = 2048, inner: int = 1024) -> Case:
    def peer(x: Tensor, logits: Tensor, up: Tensor, down: Tensor) -> Tensor:
        best, chosen = logits.topk(k)
        owners, order = chosen.flatten().short().sort()  # a radix sort of narrow keys has fewer passes
        numbers = torch.arange(experts, device=x.device, dtype=torch.int32)
        ends = torch.searchsorted(owners.int(), numbers, right=True, out_int32=True)
        gate, value = torch._grouped_mm(x[order // k], up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * value, down.mT, ends)
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (y[slots].view(tokens, k, hidden) * best.softmax(-1)[..., None].to(x.dtype)).sum(1)

    weights = randn(experts, 2 * inner, hidden, scale=hidden**-0.5), randn(experts, hidden, inner, scale=inner**-0.5)
    inputs = [randn(tokens, hidden), randn(tokens, experts, dtype=torch.float32), *weights]
    return Case(moe.moe, inputs, {"_grouped_mm": peer}, 6 * tokens * k * hidden * inner, {"k": k})


def _under_each_backend(name: str, function: Function) -> dict[str, Function]:
    def under(backend: SDPBackend, *inputs: Tensor) -> Any:
        with sdpa_kernel(backend):
            return function(*inputs)

    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {f"{name} {label}": partial(under, backend) for label, backend in backends.items()}


def _causal(*operands: Tensor) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in operands)
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)


def prefill(batch: int, tokens: int, heads: int) -> Case:
    inputs = [randn(batch, tokens, heads, 128) for _ in range(3)]
    return Case(attention.prefill, inputs, _under_each_backend("SDPA", _causal), 2 * tokens * inputs[0].numel())


def varlen_prefill(lengths: Sequence[int], key_heads: int) -> Case:
    def in_turn(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        sequences = zip(*(x[None].split(list(lengths), 1) for x in (q, k, v)), strict=True)
        return torch.cat([_causal(*operands)[0] for operands in sequences])

    def flash(*inputs: Tensor) -> Any:
        """What `torch.nn.attention.varlen` calls, whose own keywords change between releases."""
        return torch.ops.aten._flash_attention_forward(*inputs, max(lengths), max(lengths), 0.0, True, False)[0]

    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device())
    inputs = [*(randn(sum(lengths), key_heads * group, 128) for group in (4, 1, 1)), starts, starts.clone()]
    flops = 2 * inputs[0][0].numel() * sum(length**2 for length in lengths)
    return Case(attention.varlen_prefill, inputs, {"SDPA in turn": in_turn, "varlen flash": flash}, flops)


def paged_decode(sequences: int, length: int, key_heads: int = 8, page: int = 16) -> Case:
    """PyTorch has no paged form for such pages, so its peers are given the same keys already gathered."""
    caches = [randn(sequences * length // page, page, key_heads, 128) for _ in range(2)]
    table = torch.randperm(len(caches[0]), device=device(), dtype=torch.int32).view(sequences, -1)
    dense = [cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches]

    def peer(q: Tensor, *_: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q[:, :, None], *dense, enable_gqa=True)[:, :, 0]

    lengths = torch.full((sequences,), length, dtype=torch.int32, device=device())
    inputs = [randn(sequences, 4 * key_heads, 128), *caches, table, lengths]
    return Case(attention.paged_decode, inputs, _under_each_backend("unpaged", peer))


def rope(batch: int, tokens: int, heads: int) -> Case:
    def peer(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    angles = randn(tokens, 64, dtype=torch.float32)
    return Case(attention.rope, [randn(batch, tokens, heads, 128), angles.cos(), angles.sin()], {"eager": peer})


def _norm(ours: Any, peer: Function, matrices: int, vectors: int) -> Entry:
    return Entry(partial(rows, ours, peer, matrices, vectors), (16384, 8192), (4, 256), _NORMS, True)


_MOE, _DECODING, _CONV, _FP8, _NORMS = ("peer", 1.2), ("floor", 0.8), ("peer", 0.8), ("peer", 0.9), ("floor", 0.85)
_IMAGE, _LENGTHS = ((1, 6, 6, 32), 16), (3000, 77, 1500, 4096, 640, 1, 2222, 950, 333, 1800, 1765)

# Those with a goal come first, so that a run which is cut short has them.
CASES: dict[str, Entry] = {
    "moe_4096": Entry(moe_layer, (4096,), (110, 4, 2, 32, 16), _MOE, True),
    "moe_256": Entry(moe_layer, (256,), (8, 4, 2, 32, 16), _MOE, True),
    "paged_decode_64x4k": Entry(paged_decode, (64, 4096), (2, 32, 2), _DECODING),
    "paged_decode_4x32k": Entry(paged_decode, (4, 32768), (1, 512, 1), _DECODING),
    "conv2d_56": Entry(convolution, ((64, 56, 56, 128), 128), _IMAGE, _CONV),
    "conv2d_14": Entry(convolution, ((128, 14, 14, 512), 512), _IMAGE, _CONV),
    "conv2d_stride_2": Entry(partial(convolution, stride=2), ((64, 56, 56, 128), 256), _IMAGE, _CONV),
    "conv2d_channels_first": Entry(partial(convolution, last=False), ((64, 28, 28, 256), 256), _IMAGE, _CONV),
    "conv3d": Entry(convolution, ((4, 16, 32, 32, 128), 256), ((1, 2, 4, 4, 32), 16), _CONV),
    "fp8_linear_4k": Entry(fp8_linear, (4096,), (64,), _FP8),
    "fp8_linear_8k": Entry(fp8_linear, (8192,), (128,), _FP8),
    "rms_norm": _norm(norm.rms_norm, _rms, 1, 1),
    "layer_norm": _norm(norm.layer_norm, _layer, 1, 2),
    "add_rms_norm": _norm(norm.add_rms_norm, partial(_added, _rms), 2, 1),
    "add_layer_norm": _norm(norm.add_layer_norm, partial(_added, _layer), 2, 2),
    "rms_norm_fp8": _norm(norm.rms_norm_fp8, partial(_quantized, _rms), 1, 1),
    "layer_norm_fp8": _norm(norm.layer_norm_fp8, partial(_quantized, _layer), 1, 2),
    "rms_norm_backward": _norm(norm.rms_norm_backward, _rms_backward, 2, 1),
    "layer_norm_backward": _norm(norm.layer_norm_backward, _layer_backward, 2, 2),
    "softmax": _norm(norm.softmax, lambda x: x.softmax(-1), 1, 0),
    "softmax_backward": _norm(norm.softmax_backward, _softmax_backward, 2, 0),
    "cross_entropy": Entry(cross_entropy, (8192, 32000), (4, 200), _NORMS, True),
    "cross_entropy_backward": Entry(cross_entropy_backward, (8192, 32000), (4, 200), _NORMS, True),
    "block_scaled_linear": Entry(block_scaled_linear, (4096,), (128,)),
    "int4_linear": Entry(int4_linear, (16384,), (128,)),
    "varlen_prefill": Entry(varlen_prefill, (_LENGTHS, 8), ((9, 1, 20), 1)),
    "prefill": Entry(prefill, (4, 4096, 32), (1, 20, 1)),
    "linear": Entry(linear, (4096,), (64,)),
    "batched_matmul": Entry(batched, (32, 1024), (2, 32)),
    "conv2d_3_channels": Entry(partial(convolution, taps=7, stride=2), ((64, 224, 224, 3), 64), ((1, 8, 8, 3), 8)),
    "conv2d_4_groups": Entry(partial(convolution, groups=4), ((64, 28, 28, 256), 256), ((1, 6, 6, 32), 32)),
    "causal_conv1d": Entry(causal_conv1d, (8, 4096, 4096), (2, 9, 16), compiled=True),
    "int8_linear": Entry(int8_linear, (16384,), (64,), compiled=True),
    "rope": Entry(rope, (8, 4096, 32), (1, 4, 2), compiled=True),
}
