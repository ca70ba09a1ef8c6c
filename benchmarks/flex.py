"""FlexAttention with block masks, under flydsl and under Inductor. Needs a GPU.

python -m benchmarks.flex [VARIANT ...]
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flydsl.torch  # noqa: F401  (registers the backend)
from benchmarks import timing
from benchmarks.accuracy import error_over_bar
from benchmarks.isolation import JobFailed
from benchmarks.sharing import JOBS, alone, side_by_side

SHAPE = (2, 16, 8192, 128)
GOAL = 1.5  # times Inductor's speed
VARIANTS = ("alibi", "soft_cap", "sliding_window", "documents")
_CHECKED = 2048  # the first tokens, whose results and gradients a float64 run can hold


def callbacks(name: str) -> tuple[Callable[..., Any] | None, Callable[..., Any]]:
    """`score_mod` and `mask_mod`. All the masks are causal too."""
    _, heads, length, _ = SHAPE
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    documents = torch.bucketize(torch.arange(length), torch.tensor([700, 2900, 3300, 6500])).cuda()
    return {
        "alibi": (lambda s, b, h, q, k: s + slopes[h] * (k - q), lambda b, h, q, k: q >= k),
        "soft_cap": (lambda s, b, h, q, k: 30 * torch.tanh(s / 30), lambda b, h, q, k: q >= k),
        "sliding_window": (None, lambda b, h, q, k: (q >= k) & (q - k < 1024)),
        "documents": (None, lambda b, h, q, k: (q >= k) & (documents[q] == documents[k])),
    }[name]


def _step(attend: Callable[..., Any], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    *operands, cotangent = inputs
    operands = [x.detach().requires_grad_() for x in operands]
    result = attend(*operands)
    return result.detach(), *torch.autograd.grad(result, operands, cotangent)


def _exact(name: str, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    score_mod, mask_mod = callbacks(name)
    at = torch.meshgrid(*(torch.arange(n, device="cuda") for n in (1, SHAPE[1], _CHECKED, _CHECKED)), indexing="ij")

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = q @ k.mT * SHAPE[3] ** -0.5
        return (score_mod(scores, *at) if score_mod else scores).where(mask_mod(*at), -torch.inf).softmax(-1) @ v

    return _step(attend, *(x[:1, :, :_CHECKED].double() for x in inputs))


def measure(name: str, backends: Sequence[str] = ("flydsl", "inductor")) -> dict[str, Any]:
    """Microseconds by pass and backend, and the error, for which Inductor stands in for eager mode."""
    torch._dynamo.reset()
    score_mod, mask_mod = callbacks(name)
    mask = create_block_mask(mask_mod, None, None, SHAPE[2], SHAPE[2], "cuda")
    inputs = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(4)]

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return flex_attention(q, k, v, score_mod, mask)

    contenders = {}
    for backend in backends:
        options = {"fallback": False} if backend == "flydsl" else None
        compiled = torch.compile(attend, backend=backend, dynamic=False, options=options)
        contenders[f"forward {backend}"] = timing.capture(compiled, inputs[:3])
        contenders[f"step {backend}"] = timing.capture(lambda *xs, compiled=compiled: _step(compiled, *xs), inputs)
    found: dict[str, Any] = timing.median_microseconds(contenders)
    with alone():
        inputs[3][:, :, _CHECKED:] = 0  # later queries then add nothing to the gradients of the first keys
        steps = [contenders[f"step {backend}"] for backend in backends]
        for step in steps:
            step.replay_poisoned()
        ours, theirs = (tuple(x[:1, :, :_CHECKED] for x in steps[k].outputs) for k in (0, -1))
        return found | {"error": error_over_bar(ours, theirs, _exact(name, inputs))}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flex", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=VARIANTS, metavar="VARIANT")
    names = parser.parse_args(argv).names
    if unknown := set(names) - set(VARIANTS):
        parser.error(f"unknown {', '.join(sorted(unknown))}; use {', '.join(VARIANTS)}")
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing is timed.")
        return 0
    from benchmarks import flex  # a worker cannot import `__main__`

    passes = True
    for name, found in side_by_side(flex.measure, {name: (name,) for name in names}, JOBS, 300):
        if isinstance(found, JobFailed):
            print(f"{name}: {found}")
            passes = False
            continue
        for part in ("forward", "step"):
            ours, theirs = found[f"{part} flydsl"], found[f"{part} inductor"]
            print(f"{name:<16}{part:<9}{ours:8.0f} µs{theirs:8.0f} µs with Inductor{theirs / ours:6.2f}x", flush=True)
            passes &= theirs / ours >= GOAL
        print(f"{name:<16}error over the bar {found['error']:.2f}", flush=True)
        passes &= found["error"] <= 1
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
