"""Times seeded random convolutions, with random neighbours, beside PyTorch's on a GPU.

python -m benchmarks.convolutions [--first 0] [--count 60] [--peers quick]
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from benchmarks.isolation import JobFailed
from benchmarks.sharing import JOBS, positive, side_by_side
from benchmarks.workloads import Step, Workload

MOST_ELEMENTS, MOST_PRODUCTS = 1 << 26, 1 << 36  # of either tensor of images, and multiply-adds
TIMEOUT_SECONDS = 300
NEIGHBOURS = {
    "plain": lambda y, vector: y,
    "relu": lambda y, vector: (y + vector).relu(),
    "gelu": lambda y, vector: F.gelu(y * vector),
    "batch_norm": lambda y, vector: F.batch_norm(y, None, None, vector.flatten(), training=True).relu(),
    "mean": lambda y, vector: (y + vector).tanh().mean(tuple(range(2, y.ndim))),
    "softmax": lambda y, vector: (y + vector).softmax(1),
}


def workload(seed: int) -> Workload:
    pick = random.Random(seed).choice
    rank, is_transposed, is_last, is_step = (
        pick((1, 2, 2, 2, 3)),
        pick(range(4)) == 0,
        pick((0, 1)),
        pick(range(4)) == 0,
    )
    groups, widths = pick((1, 1, 1, 1, 2, 4, 16)), (8, 16, 24, 32, 48, 64, 64, 96, 128, 128, 160, 256, 512)
    channels, filters = (max(pick(widths + odd) // groups, 2) * groups for odd in ((3, 3, 5, 30), (3, 10, 100)))
    taps, stride = pick((1, 2, 3, 3, 3, 4, 5, 7)[: 5 if rank == 3 else 8]), pick((1, 1, 2, 2 if is_transposed else 1))
    dilation = pick((1, 1, 1, 2, 3)) if stride == 1 else 1
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": pick((0, 1, 1)) * (taps // 2 * dilation),
        "groups": groups,
    }
    side = pick(((1000, 4096, 16000), (20, 28, 56, 75, 128), (16, 24, 33))[rank - 1])
    pixels, grows = side**rank, stride ** (rank if is_transposed else -rank)
    products = pixels * min(grows, 1) * channels * filters // groups * taps**rank
    batch = int(min(MOST_ELEMENTS / (pixels * max(channels, filters * grows)), MOST_PRODUCTS / products, 256)) or 1
    convolve, after = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d"), pick(list(NEIGHBOURS))

    def function(x: Tensor, weight: Tensor, *vector: Tensor) -> Tensor:
        x, weight = (x.movedim(-1, 1), weight.movedim(-1, 1)) if is_last else (x, weight)
        return NEIGHBOURS[after](convolve(x, weight, **options), vector[0] if vector else None)

    def laid_out(first: int, second: int, extent: int) -> tuple[int, ...]:
        return (first, *[extent] * rank, second) if is_last else (first, second, *[extent] * rank)

    dtype = pick((torch.bfloat16, torch.bfloat16, torch.float16, torch.float32))
    weight = laid_out(*((channels, filters // groups) if is_transposed else (filters, channels // groups)), taps)
    shapes = (laid_out(batch, channels, side), dtype), (weight, dtype, (channels // groups * taps**rank) ** -0.5)
    name = f"{convolve.__name__} {batch}x{channels}>{filters} at {side}, {taps} taps, " + " ".join(
        [*(f"{key[0]}{value}" for key, value in options.items()), str(dtype)[6:], after, *["last"] * is_last]
    )
    vector = [((filters, *[1] * rank), dtype)] * (after != "plain")
    return (Step if is_step else Workload)(name + " step" * is_step, "conv", function, (*shapes, *vector))


def measure(seed: int, peers: str) -> dict[str, Any]:
    return timing.measure(workload(seed), peers)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=positive, default=60)
    parser.add_argument("--peers", choices=("quick", "all"), default="quick", help="`all` adds Inductor's autotuning")
    parser.add_argument("--jobs", type=positive, default=JOBS, help="the cases that compile side by side")
    arguments = parser.parse_args(argv)
    seeds = range(arguments.first, arguments.first + arguments.count)
    cases, ratios = {f"{seed} {workload(seed).name}": (seed, arguments.peers) for seed in seeds}, []
    for name, row in side_by_side(measure, cases, arguments.jobs, TIMEOUT_SECONDS):
        if isinstance(row, JobFailed) or row["status"] != "ok":
            print(f"{name}: {row}", flush=True)
            continue
        ratios.append(min(row["peers"].values(), default=math.nan) / row["microseconds"])
        print(f"{name}: {row['microseconds']:.0f} us, {ratios[-1]:.2f}x the best peer", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    return int(len(ratios) < len(cases))


if __name__ == "__main__":
    raise SystemExit(main())
