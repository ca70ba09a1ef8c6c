"""The memory-bound benchmark workloads, made small, through the whole compiler."""

import pytest

from benchmarks.workloads import WORKLOADS

MEMORY_BOUND = [workload for workload in WORKLOADS if workload.family in ("elementwise", "reduction", "row")]


@pytest.mark.parametrize("workload", MEMORY_BOUND, ids=lambda workload: workload.name)
def test_one_program_without_fallback(matches_eager, workload, device):
    flat = len(workload.shapes[0][0]) == 1
    report = matches_eager(workload.fn, *workload.inputs(device, scale=4096 if flat else 256))
    assert len(report.programs) == 1
    assert not report.fallbacks
