"""The machine code of a large product on CDNA."""

import pytest

import flydsl.graph as fg
from benchmarks.amd_code import access_widths
from benchmarks.amd_gemm import measure


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("order", ["nt", "nn"])
def test_the_main_loop_does_little_but_multiply(target, order):
    figures = measure(target, fg.bfloat16, order)
    kernel, loop = figures.kernel, figures.loop
    assert kernel.resources.spills == 0
    assert not figures.bank_conflicts
    assert loop.others_per_tile <= 25
    # Transposing B takes a `v_perm` for each of its registers, however few rows of A the tile has.
    assert loop.valu_per_tile <= 4 * (256 / kernel.plan.bm if order == "nn" else 1)
    assert kernel.launch.grid[0] % {"gfx942": 304, "gfx950": 256}[target] == 0
    assert list(access_widths(kernel.assembly)["store"]) == ["128"]
    assert min(loop.loads_in_flight) > 0
    assert ("s_setprio" in kernel.assembly) == (target == "gfx950")
