"""The contenders: PyTorch's own ways to run a workload, and ours."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flydsl.torch  # noqa: F401  (registers the backend)
from benchmarks import chains, corners, recurrences, windows, workloads
from benchmarks.awkward import AWKWARD
from benchmarks.workloads import WORKLOADS, Step, Workload

SUITES = {
    "core": WORKLOADS,
    "awkward": AWKWARD,
    "windows": windows.WORKLOADS,
    "chains": chains.WORKLOADS,
    "corners": corners.WORKLOADS,
    "recurrences": recurrences.WORKLOADS,
}
BY_NAME = {workload.name: workload for suite in SUITES.values() for workload in suite}
SUITE_OF = {workload.name: name for name, suite in SUITES.items() for workload in suite}
INDUCTOR_MODES = {"inductor": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_SDPA_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


def compiled(workload: Workload, **options: Any) -> Callable[..., Any]:
    """With `fallback` off, so that no operator of PyTorch's is ever timed as ours."""
    return torch.compile(workload.fn, backend="flydsl", dynamic=False, options={"fallback": False, **options})


def inductor_peers(workload: Workload, level: str) -> list[str]:
    if isinstance(workload, workloads.Unrolled) and level not in ("none", "eager"):
        return ["inductor"]
    if level in ("none", "eager") or workload.graph:  # Inductor would unroll the Python loop for many minutes
        return []
    return ["inductor"] if level == "quick" or workload.is_attention else ["inductor", "max-autotune"]


def peers(workload: Workload, level: str) -> dict[str, Callable[..., Any]]:
    """`level` is "none", "eager", "quick" or "all"."""
    if level == "none":
        return {}
    found = {"eager": workload.fn}
    for name in inductor_peers(workload, level):
        found[name] = torch.compile(workload.fn, mode=INDUCTOR_MODES[name], dynamic=False)
    if workload.fn in (workloads.attention, workloads.causal_attention, workloads.causal_attention_backward):
        for backend in _SDPA_BACKENDS:
            found[f"sdpa-{backend.name.split('_')[0].lower()}"] = functools.partial(_with_sdpa, backend, workload.fn)
    if workload.is_attention and not isinstance(workload, Step):
        found["flex"] = _flex(workload)
    return found


def _with_sdpa(backend: SDPBackend, function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    with sdpa_kernel(backend):
        return function(*inputs)


def _flex(workload: Workload) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    score_mod, mask_mod = {
        workloads.attention: (None, None),
        workloads.causal_attention: (None, lambda b, h, q, k: q >= k),
        workloads.causal_attention_backward: (None, lambda b, h, q, k: q >= k),
        workloads.softcap_window_attention: (
            lambda score, b, h, q, k: 30.0 * torch.tanh(score / 30.0),
            lambda b, h, q, k: (q >= k) & (q - k < 1024),
        ),
    }[workload.fn]
    queries, keys = (shape[-2] for shape, *_ in workload.shapes[:2])
    mask = create_block_mask(mask_mod, None, None, queries, keys, device="cuda") if mask_mod else None
    compiled = torch.compile(flex_attention, dynamic=False)
    forward = functools.partial(compiled, score_mod=score_mod, block_mask=mask, enable_gqa=True)
    return functools.partial(workloads.with_gradients, forward) if workload.graph else forward
