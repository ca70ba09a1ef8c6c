"""What tuning gains over the default plans, measured apart from the tuner's own clock. Needs a GPU.

python -m benchmarks.tuning [--seconds 30] [WORKLOAD ...]
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

import flydsl.torch
from benchmarks import peers, timing
from benchmarks.isolation import JobFailed
from benchmarks.sharing import CORES, side_by_side
from flydsl.schedule.language.recorded import spelled

NAMES = ("softmax_8k", "column_sum", "gemm_ragged")  # unless others are asked for
SECONDS = 30
CORES_EACH = 5  # for the tuner's threads
NOISE = 0.02  # two timings of one kernel can differ by this much
HEADER = f"{'workload':<25}{'default µs':>11}{'tuned µs':>10}{'speed-up':>9}{'timed':>7}{'rejected':>9}{'took s':>7}"


@torch.no_grad()
def measure(name: str, seconds: float) -> dict[str, Any]:
    workload = peers.BY_NAME[name]
    torch._dynamo.reset()
    torch.manual_seed(0)
    inputs = workload.inputs("cuda")
    default: Any = workload.graph.compile(*inputs) if workload.graph else peers.compiled(workload)
    contenders = {"default": timing.capture(default, inputs)}
    start = time.perf_counter()
    # An empty cache, so that no winner is remembered.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FLYDSL_RUNTIME_CACHE_DIR=cache):
        tuned = default.tune(*inputs, seconds=seconds) if workload.graph else peers.compiled(workload, tune=seconds)
        with flydsl.torch.record() as report:
            tuned(*inputs)
    took = time.perf_counter() - start
    programs: list[Any] = [tuned] if workload.graph else report.programs
    contenders["tuned"] = timing.capture(tuned, inputs)
    times = timing.median_microseconds(contenders)
    changed = any(program.tuning.microseconds < program.tuning.default_microseconds for program in programs)
    lost = changed and times["tuned"] > times["default"] * (1 + NOISE)
    right = timing.checked(workload, inputs, contenders["tuned"]) <= 1
    return times | {
        "status": "wrong" if not right else "lost" if lost else "ok",
        "seconds": took,
        "timed": sum(program.tuning.timed for program in programs),
        "rejected": [why for program in programs for why in program.tuning.rejected],
        "plans": [spelled(kernel.plan) for program in programs for kernel in program.kernels] if changed else [],
    }


def line(name: str, row: dict[str, Any]) -> str:
    if "reason" in row:
        return f"{name:<25}failed: {row['reason']}"
    text = f"{name:<25}{row['default']:>11.1f}{row['tuned']:>10.1f}{row['default'] / row['tuned']:>9.3f}"
    text += f"{row['timed']:>7}{len(row['rejected']):>9}{row['seconds']:>7.0f}"
    text += {"ok": "", "lost": "  SLOWER THAN THE DEFAULT", "wrong": "  WRONG RESULT"}[row["status"]]
    notes = [*(row["plans"] or ["the default was kept"]), *(f"rejected {why[:300]}" for why in row["rejected"][:3])]
    return "\n    ".join([text, *notes])


def measure_all(names: Sequence[str], seconds: float) -> Iterator[tuple[str, dict[str, Any]]]:
    jobs = max(CORES // CORES_EACH, 1)
    for name, row in side_by_side(measure, {name: (name, seconds) for name in names}, jobs, 2 * seconds + 60):
        yield name, {"status": "failed", "reason": str(row)} if isinstance(row, JobFailed) else row


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, metavar="WORKLOAD")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="of tuning, for each workload")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(peers.BY_NAME):
        parser.error(f"unknown {', '.join(sorted(unknown))}; use {', '.join(peers.BY_NAME)}")
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing is tuned.")
        return 0
    print(f"{arguments.seconds:g} s of tuning on {torch.cuda.get_device_name()}\n{HEADER}", flush=True)
    all_well = True
    for name, row in measure_all(arguments.names, arguments.seconds):
        print(line(name, row), flush=True)
        all_well &= row["status"] == "ok"
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(main())
