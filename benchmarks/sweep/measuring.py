"""One random program on the GPU: its time, its peers' times, and each kernel's time beside that kernel's floor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks import timing
from benchmarks.sharing import alone
from benchmarks.sweep.programs import program
from flydsl.runtime.program.program import Program
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.report.traffic import bytes_moved


def _floor(kernel: Kernel) -> float:
    seconds = bytes_moved(kernel) / timing.copy_bandwidth()
    for product in kernel.region.products:
        is_wide = product.operands[0].dtype.bits > 16
        rate = timing.FLOAT32_FLOPS if is_wide and not product.tf32 else timing.matrix_flops() / (1 + is_wide)
        seconds = max(seconds, 2 * math.prod(product.shape) / rate)
    return 1e6 * seconds


def _kernels(captured: timing.Captured, programs: Sequence[Program]) -> Iterator[tuple[str, float, float]]:
    """The plan, the time and the floor of each launch, from one profiled replay."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, alone():
        captured.graph.replay()
        torch.cuda.synchronize()
    waiting = [pair for each in programs for pair in zip(each.kernels, each.lowered.scheduled.kernels, strict=True)]
    end = 0.0
    for event in sorted((e for e in profile.events() if e.device_time), key=lambda e: e.time_range.start):
        # A kernel may start while the one before it runs, and then waits.
        time, end = max(event.time_range.end - max(event.time_range.start, end), 0.01), max(event.time_range.end, end)
        if waiting and event.name.startswith(waiting[0][0].name):
            kernel = waiting.pop(0)[1]
            yield str(kernel.plan), time, _floor(kernel)
        else:
            yield event.name[:80], time, 0.0


def measure(seed: int, level: str) -> dict[str, Any]:
    workload = program(seed)
    return {"program": workload.name, **timing.measure(workload, level, lambda *found: list(_kernels(*found)))}
