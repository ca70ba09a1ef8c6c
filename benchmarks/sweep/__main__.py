"""Times seeded random programs beside eager PyTorch and Inductor, checks them, and lists the slowest first."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.isolation import JobFailed
from benchmarks.sharing import JOBS, positive, side_by_side
from benchmarks.sweep.measuring import measure
from benchmarks.sweep.programs import seeds


def speedup(row: dict[str, Any]) -> float:
    return min(row["peers"].values()) / row["microseconds"] if row["status"] == "ok" else 0


def describe(seed: str, row: dict[str, Any]) -> str:
    if "microseconds" not in row:
        return f"seed {seed} failed: {row['reason']}"
    peers = ", ".join(f"{name} {time:.0f}" for name, time in row["peers"].items())
    outcome = f"{speedup(row):.2f}x" if row["status"] == "ok" else "WRONG"
    lines = [f"seed {seed}: {outcome}, {row['microseconds']:.0f} us ({peers}), {row['program']}"]
    lines += [f"    {time:7.1f} us, {floor / time:4.0%} of the floor: {plan}" for plan, time, floor in row["kernels"]]
    return "\n".join(lines)


def summary(rows: Sequence[dict[str, Any]]) -> str:
    ratios = sorted(speedup(row) for row in rows if row["status"] == "ok")
    counts = ", ".join(f"{sum(row['status'] == each for row in rows)} {each}" for each in ("ok", "wrong", "failed"))
    if not ratios:
        return counts
    level = sum(ratio >= 0.95 for ratio in ratios) / len(ratios)
    mean = statistics.geometric_mean(ratios)
    return f"{counts}. Geometric mean {mean:.2f}x, {level:.0%} at 0.95x or more, lowest {ratios[0]:.2f}x"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=seeds, default=[range(300)], help="such as 7 or 0:300")
    parser.add_argument("--peers", choices=("all", "quick", "eager"), default="quick", help="quick: no max-autotune")
    parser.add_argument("--worst", type=int, default=20, help="how many programs to list")
    parser.add_argument("--jobs", type=positive, default=JOBS, help="the programs that compile side by side")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for one program")
    parser.add_argument("--seconds", type=float, default=math.inf, help="for all programs")
    parser.add_argument("--output", type=Path, default=Path("build/sweep.json"), metavar="FILE")
    arguments = parser.parse_args(argv)
    cases = {str(seed): (seed, arguments.peers) for some in arguments.seeds for seed in some}
    rows = {}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for seed, found in side_by_side(measure, cases, arguments.jobs, arguments.timeout, arguments.seconds):
        rows[seed] = {"status": "failed", "reason": str(found)} if isinstance(found, JobFailed) else found
        arguments.output.write_text(json.dumps(rows))  # each time, so that a run that is stopped keeps its results
    for seed in sorted(rows, key=lambda seed: speedup(rows[seed]))[: arguments.worst]:
        print(describe(seed, rows[seed]))
    print(summary(list(rows.values())))
    return int(any(row["status"] != "ok" for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
