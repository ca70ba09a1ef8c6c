"""Ordinary work in shapes and spellings where a default plan has been slow. The form is that of workloads.py."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.workloads import F32, Workload, _bf16, _gemm, layernorm, softmax


def shifted_cumsum(x):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)


def gravity(position, mass):
    gap = position[None] - position[:, None]
    return (gap * (mass * (gap.square().sum(-1) + 0.01).rsqrt() ** 3)[..., None]).sum(1)


def packed_swiglu(x, weight):
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


def counts(bins):
    return torch.zeros(256, device=bins.device).index_add(0, bins, torch.ones_like(bins, dtype=F32))


W = Workload
WORKLOADS = [
    W("few_huge_rows", "row", layernorm, (((12, 5000000), F32), ((5000000,), F32), ((5000000,), F32))),
    W("rows_of_53", "row", softmax, _bf16((2000000, 53))),
    W("batch_norm_wide", "row", lambda x: F.batch_norm(x, None, None, training=True), (((48, 48, 400, 400), F32),)),
    W("middle_max_odd", "reduction", lambda x: x.amax(1), _bf16((96, 2048, 3001))),
    W("shifted_cumsum", "scan", shifted_cumsum, (((16384, 20000), F32),)),
    W("long_odd_cumsum", "scan", lambda x: x.cumsum(-1), (((29, 3000001), F32),)),
    W("elu", "elementwise", F.elu, _bf16((16384, 32768))),
    W("gemm_f32_few_rows", "dot", F.linear, _gemm(96, 12288, 12288, F32), 2 * 96 * 12288**2),
    W("linear_mish", "dot", lambda x, w: F.mish(F.mish(F.linear(x, w))), _gemm(2048, 6144, 6144), 2 * 2048 * 6144**2),
    W("linear_erf_gelu", "dot", lambda x, w: F.gelu(F.linear(x, w)), _gemm(25216, 3072, 768), 2 * 25216 * 3072 * 768),
    W("packed_swiglu", "dot", packed_swiglu, _gemm(8192, 8192, 1024), 2 * 8192**2 * 1024),
    W("gravity", "reduction", gravity, (((16384, 3), F32), ((16384,), F32))),
    W("counts", "scatter", counts, (((1 << 25,), torch.int64, 256),)),
]
