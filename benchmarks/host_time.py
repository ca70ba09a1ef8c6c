"""The host's time for one cached call, output allocation included, beside Inductor's and eager mode's. Needs a GPU.

python -m benchmarks.host_time
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
import flydsl.torch

CALLS, ROUNDS, SIZE = 200, 25, 1024  # few enough calls that the GPU's queue never fills and holds the host up
GOAL = "one eager operator"


def function(x: Any, y: Any) -> Any:
    return x * y + 1


@flyc.kernel
def by_hand_kernel(x: fx.Tensor, y: fx.Tensor, out: fx.Tensor) -> None:
    i = fx.thread_idx.x
    out[i] = x[i] * y[i] + 1


@flyc.jit
def by_hand(x: fx.Tensor, y: fx.Tensor, out: fx.Tensor) -> None:
    by_hand_kernel(x, y, out).launch(block=SIZE)


def call_by_hand(x: Any, y: Any) -> Any:
    out = torch.empty_like(x)
    by_hand(x, y, out)
    return out


def measure() -> dict[str, float]:
    """Median microseconds, with the contenders interleaved."""
    x, y = torch.randn(SIZE, device="cuda"), torch.randn(SIZE, device="cuda")
    contenders: dict[str, Callable[[Any, Any], Any]] = {
        "inductor": torch.compile(lambda x, y: function(x, y)),
        "fg.jit": fg.jit(function),
        "program": fg.jit(function).compile(x, y),
        "flyc.jit": call_by_hand,
        "torch.compile(backend='flydsl')": torch.compile(lambda a, b: function(a, b), backend=flydsl.torch.backend),
        "eager": function,
        GOAL: lambda x, y: x + 1,
    }
    for name in contenders.keys() - {GOAL}:
        torch.testing.assert_close(contenders[name](x, y), function(x, y))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            contender(x, y)
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                contender(x, y)
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def report(times: dict[str, float]) -> str:
    lines = [f"  {name:34}{us:6.1f} us  {us / times['inductor']:.2f}x Inductor" for name, us in times.items()]
    verdict = f"fg.jit takes {times['fg.jit'] / times[GOAL]:.2f} times as long as {GOAL}."
    return "\n".join(["Host time of one call of x * y + 1", *lines, verdict])


def main() -> int:
    if not torch.cuda.is_available():
        print("There is no GPU here, so no call is timed.")
        return 0
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n{report(measure())}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
