"""Workloads whose best kernel has several stages: stencils, chains of dots, carried state, selection, training steps.

The form is that of workloads.py. Each is written as a PyTorch user would write it, with no hint of how to fuse it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.workloads import BF16, F32, Step, Workload, _bf16, causal_attention, rmsnorm, rope


def box3(x):
    rows = x[..., :-2] + x[..., 1:-1] + x[..., 2:]
    return rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :]


def harris(image):
    across, down = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    dx = across[:-2] + 2 * across[1:-1] + across[2:]
    dy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    xx, yy, xy = box3(dx * dx), box3(dy * dy), box3(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy).square()


def heat_steps(u):
    for _ in range(8):
        p = F.pad(u, (1, 1, 1, 1))
        u = 0.2 * (u + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])
    return u


def depthwise_layernorm(x, taps, weight, bias):
    y = F.conv2d(x.permute(0, 3, 1, 2), taps, padding=3, groups=x.shape[-1]).permute(0, 2, 3, 1)
    return F.layer_norm(y, y.shape[-1:], weight, bias)


def conv_relu_pool(x, taps, bias):
    return F.max_pool2d(F.conv2d(x.permute(0, 3, 1, 2), taps, bias, padding=1).relu(), 2)


def narrow_mlp(x, *weights):
    for weight in weights[:-1]:
        x = F.linear(x, weight).relu()
    return F.linear(x, weights[-1])


def lora(x, weight, down, up):
    return F.linear(x, weight) + 2.0 * F.linear(F.linear(x, down), up)


def linear_add_layernorm(x, weight, residual, scale, shift):
    return F.layer_norm(F.linear(x, weight) + residual, scale.shape, scale, shift)


def norm_linear_rope(x, scale, weight, cos, sin):
    return rope(F.linear(rmsnorm(x, scale), weight).unflatten(-1, (-1, 128)), cos, sin)


def sigmoid_attention(q, k, v):
    return torch.sigmoid((q @ k.mT) * q.shape[-1] ** -0.5 - 8.0) @ v


def latent_decode(q, cache):
    scores = (q @ cache.mT).float() * q.shape[-1] ** -0.5
    return torch.softmax(scores, -1).to(q.dtype) @ cache[..., :512]


def chunked_linear_attention(q, k, v):
    q, k, v = (t.unflatten(-2, (-1, 64)) for t in (q, k, v))
    updates = (k.mT @ v).float()
    before = (updates.cumsum(-3) - updates).to(q.dtype)
    return (q @ before + (q @ k.mT).tril() @ v).flatten(-3, -2)


def linear_cross_entropy(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target)


def dropout_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


def router(logits):
    weights, experts = torch.softmax(logits, -1).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts


def nucleus(logits):
    ordered, tokens = logits.sort(descending=True)
    p = torch.softmax(ordered, -1)
    return torch.zeros_like(p).scatter(-1, tokens, torch.where(p.cumsum(-1) - p < 0.9, p, 0.0))


def nearest_16(queries, points):
    return (F.linear(queries, points).float() - 0.5 * points.float().square().sum(-1)).topk(16).values


def _weight(n, k):
    return (n, k), BF16, k**-0.5


W = Workload
WORKLOADS = [
    W("harris", "stencil", harris, (((8192, 8192), F32),)),
    W("heat_steps", "stencil", heat_steps, (((8192, 8192), F32),)),
    W("depthwise_layernorm", "stencil", depthwise_layernorm, _bf16((256, 56, 56, 96), (96, 1, 7, 7), (96,), (96,))),
    W(
        "conv_relu_pool",
        "stencil",
        conv_relu_pool,
        _bf16((128, 112, 112, 64), (64, 64, 3, 3), (64,)),
        2 * 128 * 112**2 * 64 * 64 * 9,
    ),
    W("narrow_mlp", "dots", narrow_mlp, (*_bf16((1 << 21, 64)), *[_weight(64, 64)] * 4), 8 * (1 << 21) * 64**2),
    W(
        "lora",
        "dots",
        lora,
        (*_bf16((16384, 2048)), _weight(2048, 2048), _weight(16, 2048), _weight(2048, 16)),
        2 * 16384 * 2048 * 2080,
    ),
    W(
        "linear_add_layernorm",
        "dots",
        linear_add_layernorm,
        (*_bf16((65536, 768)), _weight(768, 768), *_bf16((65536, 768), (768,), (768,))),
        2 * 65536 * 768**2,
    ),
    W(
        "norm_linear_rope",
        "dots",
        norm_linear_rope,
        (*_bf16((8, 4096), (4096,)), _weight(5120, 4096), *_bf16((8, 1, 128), (8, 1, 128))),
        2 * 8 * 4096 * 5120,
    ),
    W("sigmoid_attention", "dots", sigmoid_attention, _bf16(*[(2, 16, 4096, 64)] * 3), 4 * 2 * 16 * 4096**2 * 64),
    W("latent_decode", "dots", latent_decode, _bf16((64, 16, 576), (64, 8192, 576)), 2 * 64 * 16 * 8192 * 1088),
    W(
        "chunked_linear_attention",
        "dots",
        chunked_linear_attention,
        _bf16(*[(8, 32, 4096, 64)] * 3),
        8 * 8 * 32 * 4096 * 64**2,
    ),
    W("top_50", "select", lambda x: x.topk(50), (((256, 131072), F32),)),
    W("router", "select", router, (((131072, 256), F32),)),
    W("sort_rows", "select", lambda x: x.sort(), (((8192, 2048), F32),)),
    W("sort_1d", "select", lambda x: x.sort().values, (((1 << 25,), F32),)),
    W("nucleus", "select", nucleus, (((64, 131072), F32, 3.0),)),
    W("nearest_16", "select", nearest_16, _bf16((8192, 128), (65536, 128)), 2 * 8192 * 65536 * 128),
    Step(
        "linear_cross_entropy",
        "step",
        linear_cross_entropy,
        (*_bf16((8192, 1024)), _weight(65536, 1024), ((8192,), torch.int64, 65536)),
        6 * 8192 * 65536 * 1024,
    ),
    Step("causal_step", "step", causal_attention, _bf16(*[(2, 32, 8192, 128)] * 3), 7 * 2 * 32 * 8192**2 * 128),
    Step("dropout_step", "step", dropout_attention, _bf16(*[(16, 12, 1024, 64)] * 3), 14 * 16 * 12 * 1024**2 * 64),
]
