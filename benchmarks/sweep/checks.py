"""Looks for the usual causes of a slow kernel in the random programs, without a GPU.

python -m benchmarks.sweep.checks 0:100
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.fit import graphs
from benchmarks.sweep.programs import program, seeds
from flydsl.runtime.program.program import Program, compile_function
from flydsl.schedule.fusion.cost import instructions
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.schedule.plans.coalescing import cache_time
from flydsl.schedule.plans.records import SWEEPING, ElementwiseVector
from flydsl.schedule.plans.rows.geometry import Geometry
from flydsl.schedule.report.traffic import bytes_moved
from flydsl.targets import TARGETS

HOPPER = TARGETS["sm_90"]
BULK_BYTES = 8 << 20  # a kernel that moves less takes a few microseconds, whatever it does
CACHE_OVER_MEMORY = 2
INSTRUCTIONS_PER_ACCESS, INSTRUCTIONS_PER_THREAD = 16, 64  # beside the arithmetic
ARITHMETIC_SLACK = 4  # the text also holds slow paths that seldom run, such as a sine's for huge angles


def _cache_time(kernel: Kernel) -> float:
    """0 for the plans that stage their tiles in shared memory."""
    if isinstance(kernel.plan, ElementwiseVector):
        return cache_time(kernel.region, COL, kernel.plan.pinned()["width"], ZERO, HOPPER)
    if not isinstance(kernel.plan, SWEEPING) or (g := Geometry.of(kernel.plan, kernel.region)).run:
        return 0
    return cache_time(kernel.region, ROW if g.strided else COL, g.width, g.shift, HOPPER)


def _problems(kernel: Kernel, compiled: Any) -> Iterator[str]:
    if compiled.resources.spills != 0:  # None, without ptxas, proves nothing
        yield f"spills: {compiled.resources}"
    if (moved := bytes_moved(kernel)) < BULK_BYTES:
        return
    if 2 * math.prod(compiled.launch.grid) < HOPPER.units:
        yield f"leaves most of the device idle, with a grid of {compiled.launch.grid}"
    if (ratio := _cache_time(kernel) / moved) > CACHE_OVER_MEMORY:
        yield f"is not coalesced: its accesses take {ratio:.1f} times as long as its bytes"
    if isinstance(kernel.plan, ElementwiseVector):  # which has no loop, so its text is what a thread runs
        region, fields = kernel.region, kernel.plan.pinned()
        each = ARITHMETIC_SLACK * instructions(region) / region.cols
        each += INSTRUCTIONS_PER_ACCESS * (len(region.loads) + len(region.stores))
        if (count := compiled.assembly.count(";")) > each * fields["width"] * fields[
            "unroll"
        ] + INSTRUCTIONS_PER_THREAD:
            yield f"has {count} instructions for {fields['width'] * fields['unroll']} elements"


def problems_of(compiled: Program) -> list[str]:
    pairs = zip(compiled.lowered.scheduled.kernels, compiled.kernels, strict=True)
    return [f"{kernel.plan} {problem}" for kernel, each in pairs for problem in _problems(kernel, each)]


def problems(seed: int) -> list[str]:
    functions = graphs(program(seed), HOPPER.name)
    return [problem for function in functions for problem in problems_of(compile_function(function, HOPPER))]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep.checks", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, help="such as 7 or 0:100")
    count = 0
    for seed in (seed for some in parser.parse_args(argv).seeds for seed in some):
        if found := problems(seed):
            print(f"seed {seed}, {program(seed).name}", *found, sep="\n    ", flush=True)
        count += bool(found)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
