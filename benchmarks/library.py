"""Times `flydsl.kernels` beside PyTorch on the GPU, and checks the results: `python -m benchmarks.library [names]`."""

from __future__ import annotations

import argparse
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from benchmarks.accuracy import as_tuple
from benchmarks.isolation import describe_error
from flydsl.kernels import attention, conv, gemm, moe, norm

Function = Callable[..., Any]
FP8 = torch.float8_e4m3fn
TOLERANCE = 0.01  # for the norm of the difference from a peer, which rounds too, over the norm of its result


@dataclass
class Case:
    """The first peer, in eager PyTorch, also gives the expected result. `compiled` adds it under Inductor."""

    ours: Function
    inputs: Sequence[Tensor]
    peers: dict[str, Function]
    goal: tuple[str, float] | None = None  # the least speed, as a share of the floor's or of the best peer's
    flops: float = 0
    compiled: bool = False


def randn(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _quantized(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = _rms(x.float(), weight.float())
    scale = h.abs().amax(-1, keepdim=True) / 448
    return (h / scale).to(FP8), scale


def _rms_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    normed, scaled = x * rstd, grad.float() * weight
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (grad * normed).sum(0).to(x.dtype)


def rows(ours: Function, peer: Function, matrices: int = 1, vectors: int = 1) -> Case:
    inputs = [randn(16384, 8192) for _ in range(matrices)] + [randn(8192) for _ in range(vectors)]
    return Case(ours, inputs, {"eager": peer}, ("floor", 0.85), compiled=True)


def cross_entropy() -> Case:
    inputs = [randn(8192, 32000), torch.randint(32000, (8192,), device="cuda")]
    peers = {"eager": lambda logits, labels: F.cross_entropy(logits.float(), labels)}
    return Case(norm.cross_entropy, inputs, peers, ("floor", 0.85), compiled=True)


def linear(n: int = 4096) -> Case:
    return Case(gemm.linear, [randn(n, n), randn(n, n), randn(n)], {"cuBLAS": F.linear}, flops=2 * n**3)


def fp8_linear(n: int) -> Case:
    def peer(x: Tensor, weight: Tensor, down: Tensor, across: Tensor) -> Tensor:
        return torch._scaled_mm(x, weight.T, down, across.T, out_dtype=torch.bfloat16)

    inputs = [randn(n, n, dtype=FP8) for _ in range(2)] + [torch.rand(n, 1, device="cuda") + 0.5 for _ in range(2)]
    return Case(gemm.scaled_linear, inputs, {"_scaled_mm": peer}, ("peer", 0.9), flops=n**3)  # at twice bfloat16's rate


def block_scaled_linear(n: int = 4096) -> Case:
    def peer(x: Tensor, weight: Tensor, down: Tensor, across: Tensor) -> Tensor:
        across = across.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return F.linear((x.float() * down.repeat_interleave(128, 1)).bfloat16(), (weight.float() * across).bfloat16())

    scales = [torch.rand(size, n // 128, device="cuda") + 0.5 for size in (n, n // 128)]
    inputs = [randn(n, n, dtype=FP8), randn(n, n, dtype=FP8), *scales]
    return Case(gemm.block_scaled_linear, inputs, {"eager": peer}, flops=n**3, compiled=True)


def int8_linear(n: int = 16384) -> Case:
    inputs = [randn(16, n), torch.randint(-128, 128, (n, n), dtype=torch.int8, device="cuda"), randn(n)]
    peers = {"eager": lambda x, weight, scale: F.linear(x, weight.to(x.dtype)) * scale}
    return Case(gemm.int8_linear, inputs, peers, compiled=True)


def int4_linear(n: int = 16384) -> Case:
    def peer(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        codes = packed[..., None] >> torch.arange(0, 32, 4, device="cuda", dtype=torch.int32) & 15
        return F.linear(x, ((codes.view(n, -1, 128) - 8) * scales[..., None]).view(n, n))

    packed = torch.randint(-(2**31), 2**31 - 1, (n, n // 8), dtype=torch.int32, device="cuda")
    return Case(gemm.int4_linear, [randn(16, n), packed, randn(n, n // 128)], {"eager": peer}, compiled=True)


def convolution(images: int, space: tuple[int, ...], channels: int, filters: int, stride: int = 1) -> Case:
    ours, theirs = (conv.conv2d, F.conv2d) if len(space) == 2 else (conv.conv3d, F.conv3d)
    x, weight = randn(images, *space, channels), randn(filters, *[3] * len(space), channels)

    def peer(x: Tensor, weight: Tensor) -> Tensor:
        return theirs(x.movedim(-1, 1), weight.movedim(-1, 1), None, stride, 1).movedim(1, -1)

    flops = 2 * x[..., 0].numel() / stride ** len(space) * weight.numel()
    ours = partial(ours, stride=stride, padding=1, channels_last=True)
    return Case(ours, [x, weight], {"cuDNN": peer}, ("peer", 0.8), flops)


def causal_conv1d(time: int = 4096, channels: int = 4096) -> Case:
    def peer(x: Tensor, weight: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, 3, 0)).float()
        return sum(padded[:, tap : tap + time] * weight[:, tap] for tap in range(4)).to(x.dtype)

    return Case(conv.causal_conv1d, [randn(8, time, channels), randn(channels, 4)], {"eager": peer}, compiled=True)


def moe_layer(tokens: int, experts: int = 64, k: int = 8, hidden: int = 2048, inner: int = 1024) -> Case:
    def peer(x: Tensor, logits: Tensor, up: Tensor, down: Tensor) -> Tensor:
        best, chosen = logits.topk(k)
        owners, order = chosen.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(experts, device="cuda"), right=True, out_int32=True)
        gate, value = torch._grouped_mm(x[order // k], up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * value, down.mT, ends)
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
        return (y[slots].view(tokens, k, hidden) * best.softmax(-1)[..., None].to(x.dtype)).sum(1)

    weights = randn(experts, 2 * inner, hidden, scale=hidden**-0.5), randn(experts, hidden, inner, scale=inner**-0.5)
    inputs = [randn(tokens, hidden), randn(tokens, experts, dtype=torch.float32), *weights]
    flops = 6 * tokens * k * hidden * inner
    return Case(partial(moe.moe, k=k), inputs, {"_grouped_mm": peer}, ("peer", 1.2), flops, compiled=True)


def prefill(tokens: int = 4096) -> Case:
    def peer(*operands: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), is_causal=True).transpose(1, 2)

    inputs = [randn(4, tokens, 32, 128) for _ in range(3)]
    return Case(attention.prefill, inputs, {"SDPA": peer}, flops=2 * tokens * inputs[0].numel())


def paged_decode(sequences: int, length: int, page: int = 16) -> Case:
    """PyTorch has no paged form, so its peer is given the same keys already gathered."""
    q, caches = randn(sequences, 32, 128), [randn(sequences * length // page, page, 8, 128) for _ in range(2)]
    table = torch.randperm(len(caches[0]), device="cuda", dtype=torch.int32).view(sequences, -1)
    dense = [cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches]
    peers = {
        "SDPA, unpaged": lambda q, *_: F.scaled_dot_product_attention(q[:, :, None], *dense, enable_gqa=True)[:, :, 0]
    }
    lengths = torch.full((sequences,), length, dtype=torch.int32, device="cuda")
    return Case(attention.paged_decode, [q, *caches, table, lengths], peers, ("floor", 0.8))


def rope(tokens: int = 4096) -> Case:
    def peer(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    angles = randn(tokens, 64, dtype=torch.float32)
    return Case(attention.rope, [randn(8, tokens, 32, 128), angles.cos(), angles.sin()], {"eager": peer}, compiled=True)


CASES: dict[str, Callable[[], Case]] = {
    "moe_4096": partial(moe_layer, 4096),
    "moe_256": partial(moe_layer, 256),
    "paged_decode_64x4k": partial(paged_decode, 64, 4096),
    "paged_decode_4x32k": partial(paged_decode, 4, 32768),
    "conv2d_56": partial(convolution, 64, (56, 56), 128, 128),
    "conv2d_14": partial(convolution, 128, (14, 14), 512, 512),
    "conv2d_stride_2": partial(convolution, 64, (56, 56), 128, 256, 2),
    "conv3d": partial(convolution, 4, (16, 32, 32), 128, 256),
    "fp8_linear_4k": partial(fp8_linear, 4096),
    "fp8_linear_8k": partial(fp8_linear, 8192),
    "rms_norm": partial(rows, norm.rms_norm, _rms),
    "layer_norm": partial(rows, norm.layer_norm, lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine), vectors=2),
    "add_rms_norm": partial(rows, norm.add_rms_norm, lambda x, y, weight: (_rms(x + y, weight), x + y), matrices=2),
    "rms_norm_fp8": partial(rows, norm.rms_norm_fp8, _quantized),
    "rms_norm_backward": partial(rows, norm.rms_norm_backward, _rms_backward, matrices=2),
    "softmax": partial(rows, norm.softmax, lambda x: x.softmax(-1), vectors=0),
    "cross_entropy": cross_entropy,
    "linear": linear,
    "block_scaled_linear": block_scaled_linear,
    "int8_linear": int8_linear,
    "int4_linear": int4_linear,
    "causal_conv1d": causal_conv1d,
    "rope": rope,
    "prefill": prefill,
}


def _error(case: Case, captured: timing.Captured) -> float:
    """Of the very replay that was timed, with its outputs poisoned first."""
    for output in captured.outputs:
        output.view(getattr(torch, f"int{8 * output.itemsize}")).fill_(-1)
    captured.graph.replay()
    pairs = zip(captured.outputs, as_tuple(next(iter(case.peers.values()))(*case.inputs)), strict=True)
    return float(torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max())


def measure(case: Case, quick: bool) -> str:
    """The cells of a row."""
    peers, notes = dict(case.peers), []
    if case.compiled and not quick:
        torch._dynamo.reset()
        peers["Inductor"] = torch.compile(next(iter(peers.values())), dynamic=False)
    contenders = {"flydsl": timing.capture(case.ours, case.inputs)}
    for name, peer in peers.items():
        try:
            contenders[name] = timing.capture(peer, case.inputs)
        except Exception as error:
            notes.append(f"{name} failed: {describe_error(error)}")
    times = timing.median_microseconds(contenders)
    ours, best = times.pop("flydsl"), min(times, key=times.__getitem__)
    moved = sum(x.nbytes for x in (*case.inputs, *contenders["flydsl"].outputs))
    floor = 1e6 * max(moved / timing.copy_bandwidth(), case.flops / timing.matrix_flops())
    error, speeds = _error(case, contenders["flydsl"]), {"floor": floor / ours, "peer": times[best] / ours}
    if not error <= TOLERANCE:
        notes.append("WRONG")
    elif case.goal:
        notes.append(f"{'meets' if speeds[case.goal[0]] >= case.goal[1] else 'misses'} {case.goal[1]} x {case.goal[0]}")
    peers_cell = ", ".join(f"{name} {time:.0f}" for name, time in times.items())
    figures = f"{floor:.0f} | {speeds['peer']:.2f} | {speeds['floor']:.2f} | {error:.1e}"
    return f"{ours:.0f} | {peers_cell} | {figures} | {'; '.join(notes)}"


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"beginnings of: {', '.join(CASES)}")
    parser.add_argument("--quick", action="store_true", help="leave Inductor out")
    options = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(options.names or [""]))]
    if not names or not torch.cuda.is_available():
        parser.error("it needs a GPU" if names else f"no case begins with {' or '.join(options.names)}")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds.\n")
    print("| Case | flydsl | Peers | Floor | Best peer / flydsl | Floor / flydsl | Error | |\n" + "|---" * 8 + "|")
    status = 0
    for name in names:
        torch.manual_seed(0)
        try:
            cells = measure(CASES[name](), options.quick)
        except Exception as error:
            cells = f"| | | | | | FAILED: {describe_error(error)}"
        status |= "WRONG" in cells or "FAILED" in cells
        print(f"| {name} | {cells} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return status


if __name__ == "__main__":
    raise SystemExit(main())
