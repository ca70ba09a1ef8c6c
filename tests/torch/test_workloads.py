"""The memory-bound and the awkward benchmark workloads, made small, through the whole compiler."""

from dataclasses import replace

import pytest

from benchmarks.awkward import AWKWARD
from benchmarks.workloads import WORKLOADS

MEMORY_BOUND = [workload for workload in WORKLOADS if workload.family in ("elementwise", "reduction", "row")]


@pytest.mark.parametrize("workload", MEMORY_BOUND, ids=lambda workload: workload.name)
def test_one_program_without_fallback(matches_eager, workload, device):
    flat = len(workload.shapes[0][0]) == 1
    report = matches_eager(workload.fn, *workload.inputs(device, scale=4096 if flat else 256))
    assert len(report.programs) == 1
    assert not report.fallbacks


def small(n):
    """Equal sizes stay equal, 32 groups still divide the channels, and eager attention does not pad its result."""
    return n if n <= 24 else {320: 64, 96: 8}.get(n, n % 13 + 9)


@pytest.mark.parametrize("workload", AWKWARD, ids=lambda workload: workload.name)
def test_awkward_workloads(matches_eager, workload, device):
    shapes = [
        (tuple(map(small, shape)), dtype, *(extra if dtype.is_floating_point else map(small, extra)))
        for shape, dtype, *extra in workload.shapes
    ]
    report = matches_eager(workload.fn, *replace(workload, shapes=shapes).inputs(device))
    assert report.programs and not report.fallbacks
