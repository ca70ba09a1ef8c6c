"""A program for a range of sizes, beside the one that is compiled for each size. Needs a GPU.

python -m benchmarks.dynamic [--lengths 2500 3072 4096] [CASE ...]
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import flydsl.graph as fg
from benchmarks import timing
from benchmarks.isolation import JobFailed
from benchmarks.sharing import JOBS, side_by_side

LENGTHS = (2501, 3072, 4096)
GOAL = 0.9  # of the static program's speed
HEADER = f"{'case':<18}{'length':>7}{'static µs':>11}{'dynamic µs':>12}{'speed':>7}"


class Case(NamedTuple):
    """In `shapes`, None is the dynamic axis."""

    function: Callable[..., Any]
    shapes: tuple[tuple[int | None, ...], ...]

    def jitted(self, dynamic: bool) -> fg.JitFunction:
        axes = {f"xs[{k}]": [axis for axis, n in enumerate(shape) if n is None] for k, shape in enumerate(self.shapes)}
        return fg.jit(lambda *xs: self.function(*xs), dynamic=axes if dynamic else None)

    def inputs(self, length: int, device: str) -> list[torch.Tensor]:
        shapes = ([length if n is None else n for n in shape] for shape in self.shapes)
        return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


CASES = {
    "bias_gelu": Case(lambda x, bias: fg.gelu(x + bias, "tanh"), ((4, None, 4096), (4096,))),
    "scaled_columns": Case(lambda x, scale: x * scale, ((16384, None), (None,))),
    "transpose_add": Case(lambda x, y: x.T + y, ((None, 16384), (16384, None))),
    "rmsnorm": Case(lambda x, weight: fg.rms_norm(x, weight), ((4, None, 4096), (4096,))),
    "softmax": Case(lambda x: fg.softmax(x), ((16384, None),)),
    "row_sum": Case(lambda x: fg.sum(x, 1), ((32768, None),)),
    "column_sum": Case(lambda x: fg.sum(x, 0), ((None, 32768),)),
    "cumsum": Case(lambda x: fg.cumulative_sum(x, 1), ((16384, None),)),
    "linear": Case(lambda x, weight: x @ weight.T, ((None, 4096), (8192, 4096))),
    "weight_gradient": Case(lambda x, grad: grad.T @ x, ((None, 4096), (None, 4096))),
    "causal_attention": Case(lambda q, k, v: fg.flash_attention(q, k, v, causal=True), ((2, 32, None, 128),) * 3),
    "decoding": Case(fg.flash_attention, ((32, 32, 1, 128), (32, 8, None, 128), (32, 8, None, 128))),
}


def agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """The two programs may add in different orders, which can move a rounding."""
    actual, expected = actual.float(), expected.float()
    return bool(((actual - expected).abs() <= 2**-6 * (expected.abs() + expected.abs().mean())).all())


def measure(name: str, lengths: Sequence[int]) -> list[dict[str, Any]]:
    case, rows = CASES[name], []
    functions = {"static": case.jitted(dynamic=False), "dynamic": case.jitted(dynamic=True)}
    for length in lengths:
        inputs = case.inputs(length, "cuda")
        contenders = {kind: timing.capture(function, inputs) for kind, function in functions.items()}
        times = timing.median_microseconds(contenders)
        (result,), (expected,) = contenders["dynamic"].outputs, contenders["static"].outputs
        contenders["dynamic"].replay_poisoned()
        rows.append(times | {"length": length, "right": agree(result, expected)})
    return rows


def line(name: str, row: dict[str, Any]) -> str:
    speed = row["static"] / row["dynamic"]
    verdict = "  WRONG RESULT" if not row["right"] else "  below the goal" * (speed < GOAL)
    return f"{name:<18}{row['length']:>7}{row['static']:>11.1f}{row['dynamic']:>12.1f}{speed:>7.2f}{verdict}"


def report(names: Sequence[str] = tuple(CASES), lengths: Sequence[int] = LENGTHS) -> bool:
    """Prints a line for each case and length. Returns whether all ran, and were right."""
    print(f"Dynamic sizes on {torch.cuda.get_device_name()}\n{HEADER}", flush=True)
    all_well = True
    for name, rows in side_by_side(measure, {name: (name, lengths) for name in names}, JOBS, 120):
        if isinstance(rows, JobFailed):
            all_well = False
            print(f"{name:<18}failed: {rows}", flush=True)
        else:
            all_well &= all(row["right"] for row in rows)
            print("\n".join(line(name, row) for row in rows), flush=True)
    return all_well


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamic", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=tuple(CASES), metavar="CASE")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"unknown {', '.join(sorted(unknown))}; use {', '.join(CASES)}")
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing is timed.")
        return 0
    return 0 if report(arguments.names, arguments.lengths) else 1


if __name__ == "__main__":
    sys.exit(main())
