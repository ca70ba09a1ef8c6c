"""Compiles every workload for every target, and lists each kernel that is refused or spills. It needs no GPU.

Compiling refuses a kernel that needs more shared memory than its target has. NVIDIA's registers come from `ptxas`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

import flydsl.graph as fg
import flydsl.torch
from benchmarks import peers
from benchmarks.isolation import describe_error
from benchmarks.workloads import Step, Workload
from flydsl.graph.ir.core import Function
from flydsl.runtime.program.program import compile_function
from flydsl.targets import TARGETS


def graphs(workload: Workload, target: str) -> list[Function]:
    """From tensors without data. A training step has a backward graph too.

    On such tensors PyTorch passes no gradient through a few operators, such as `selu` and `var`.
    """
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype, *_ in workload.shapes]
    if workload.graph:
        return [workload.graph.trace(*(fg.spec(x.shape, x.dtype) for x in inputs))]
    trains = isinstance(workload, Step)
    inputs = [x.requires_grad_(trains and x.is_floating_point()) for x in inputs]
    torch._dynamo.reset()
    with torch.set_grad_enabled(trains), flydsl.torch.record() as report:
        result = peers.compiled(workload, target=target)(*inputs)
        if trains:
            result.backward(torch.empty_like(result))
    return [program.function for program in report.programs]


def problems(functions: Sequence[Function], target: str) -> list[str]:
    found = []
    for kernel in (kernel for function in functions for kernel in compile_function(function, target).kernels):
        if kernel.resources.spills != 0:  # None, without ptxas, proves nothing
            found.append(f"{kernel.name}, {kernel.plan}: {kernel.resources}")
    return found


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(peers.BY_NAME), choices=list(peers.BY_NAME), metavar="NAME")
    parser.add_argument("--targets", nargs="+", default=list(TARGETS), metavar="TARGET")
    arguments = parser.parse_args(argv)
    fitting = 0
    for name in arguments.only:
        functions: list[Function] = []
        for target in arguments.targets:
            try:
                functions = functions or graphs(peers.BY_NAME[name], target)
                found = problems(functions, target)
            except Exception as error:
                found = [describe_error(error)]
            fitting += not found
            print(*(f"{name} for {target}: {line}" for line in found or ["fits"]), sep="\n", flush=True)
    total = len(arguments.only) * len(arguments.targets)
    print(f"{fitting} of {total} fit")
    return int(fitting < total)


if __name__ == "__main__":
    sys.exit(main())
