"""Workloads that carry a state through their tokens. PyTorch has them as Python loops over chunks."""

from __future__ import annotations

import torch
from torch import Tensor

import flydsl.graph as fg
from benchmarks.workloads import BF16, F32, Unrolled
from flydsl.kernels import linear_attention

CHUNK = 64


def _inverse_of_one_plus(lower: Tensor) -> Tensor:
    row = torch.arange(CHUNK, device=lower.device)[:, None]
    column = row.T
    inverse, block = torch.where(row == column, 1, torch.where(row // 2 == column // 2, -lower, 0)), 2
    while block < CHUNK:
        joins = (row // (2 * block) == column // (2 * block)) & (row // block > column // block)
        inverse, block = inverse - torch.where(joins, inverse @ lower, 0) @ inverse, 2 * block
    return inverse


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    """The algorithm of `flydsl.kernels`, with all that does not need the state taken out of the loop."""
    q, k, v, gate, beta = (x.unflatten(2, (-1, CHUNK)) for x in (q, k, v, -gate.abs(), beta.sigmoid()))
    total = gate.cumsum(-1)[..., None]
    between = (total - total.mT).tril().exp()
    overlaps = (k @ k.mT * between * beta[..., None]).tril(-1).to(k.dtype)
    solvers = (_inverse_of_one_plus(overlaps) * beta[..., None, :]).to(k.dtype)
    scores = (q @ k.mT * between).tril().to(q.dtype)
    q, early, late = (
        (x * power.exp()).to(k.dtype) for x, power in ((q, total), (k, total), (k, total[..., -1:, :] - total))
    )
    state, results = gate.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for n in range(q.shape[2]):
        narrow = state.to(q.dtype)
        written = solvers[:, :, n] @ (v[:, :, n] - early[:, :, n] @ narrow)
        results.append(q[:, :, n] @ narrow + scores[:, :, n] @ written)
        state = state * total[:, :, n, -1:].exp() + late[:, :, n].mT @ written
    return torch.cat(results, 2) * q.shape[-1] ** -0.5


@fg.jit
def _gated_delta_rule(q: fg.Tensor, k: fg.Tensor, v: fg.Tensor, gate: fg.Tensor, beta: fg.Tensor) -> fg.Tensor:
    return linear_attention.gated_delta_rule(q, k, v, -abs(gate), fg.sigmoid(beta), chunk=CHUNK)


def delta_rule_workload(name: str, batch: int, heads: int, tokens: int, features: int) -> Unrolled:
    gates, shape = (batch, heads, tokens), (batch, heads, tokens, features)
    inputs = (shape, BF16), (shape, BF16, features**-0.5), (shape, BF16), (gates, F32, 0.05), (gates, F32)
    flops = 2 * batch * heads * tokens * features * (4 * CHUNK + 3 * features)
    return Unrolled(name, "loops", gated_delta_rule, inputs, flops, _gated_delta_rule)


WORKLOADS = [delta_rule_workload("gated_delta_rule", 4, 32, 4096, 128)]
