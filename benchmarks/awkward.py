"""Workloads that no heuristic was fitted to: other chains, very short rows, odd widths and unusual head sizes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import BF16, F32, Workload, attention, causal_attention, layernorm, rmsnorm, softmax


def rgb_to_planes(image: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return ((image.float() / 255 - mean) / std).permute(0, 3, 1, 2).to(BF16).contiguous()


def stencil(u: Tensor) -> Tensor:
    centre = u[1:-1, 1:-1]
    return centre + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


def channel_statistics(x: Tensor) -> tuple[Tensor, ...]:
    return torch.var_mean(x.float(), (0, 2, 3), correction=0)


def unit_vectors(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def embedding_norm(tokens: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    return rmsnorm(F.embedding(tokens, table), weight)


def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    ours, theirs = (F.log_softmax(x.float(), -1) for x in (student, teacher))
    return (theirs.exp() * (theirs - ours)).sum(-1)


def transmittance(density: Tensor) -> Tensor:
    alpha = torch.sigmoid(density)
    return alpha * torch.cumprod(1 - alpha, -1)


def low_rank_update(x: Tensor, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return base + 2 * F.linear(F.linear(x, down), up)


W, FAMILY = Workload, "awkward"
AWKWARD = [
    W("rgb_to_planes", FAMILY, rgb_to_planes, (((512, 299, 299, 3), torch.uint8, 256), ((3,), F32), ((3,), F32))),
    W("stencil", FAMILY, stencil, (((8191, 8191), F32),)),
    W("channel_statistics", FAMILY, channel_statistics, (((256, 192, 55, 55), BF16),)),
    W("unit_vectors", FAMILY, unit_vectors, (((1 << 24, 3), F32),)),
    W("softmax_odd", FAMILY, softmax, (((2048, 50257), BF16),)),
    W("softmax_middle", FAMILY, lambda x: torch.softmax(x, 1), (((32, 21, 512, 512), BF16),)),
    W("layernorm_narrow", FAMILY, layernorm, (((1 << 20, 100), BF16), ((100,), BF16), ((100,), BF16))),
    W("group_norm_silu", FAMILY, group_norm_silu, (((32, 320, 96, 96), BF16), ((320,), BF16), ((320,), BF16))),
    W("embedding_norm", FAMILY, embedding_norm,
      (((32768,), torch.int64, 32768), ((32768, 2880), BF16), ((2880,), BF16))),
    W("kl_divergence", FAMILY, kl_divergence, (((4096, 32003), BF16),) * 2),
    W("transmittance", FAMILY, transmittance, (((1 << 19, 97), F32),)),
    W("low_rank_update", FAMILY, low_rank_update,
      (((16384, 4096), BF16), ((16384, 4096), BF16), ((24, 4096), BF16, 1 / 64), ((4096, 24), BF16, 0.2)),
      4 * 16384 * 4096 * 24),
    W("gemm_odd", FAMILY, F.linear, (((4099, 1027), BF16), ((5003, 1027), BF16, 1 / 32)), 2 * 4099 * 5003 * 1027),
    W("attention_d72", FAMILY, attention, (((64, 16, 729, 72), BF16),) * 3, 4 * 64 * 16 * 729**2 * 72),
    W("attention_d96", FAMILY, causal_attention, (((4, 32, 3001, 96), BF16),) * 3, 2 * 4 * 32 * 3001**2 * 96),
]  # fmt: skip
