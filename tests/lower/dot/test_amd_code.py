"""The machine code of a large product on CDNA."""

import pytest

import flydsl.graph as fg
from benchmarks.amd_gemm import measure


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("order", ["nt", "nn"])
def test_the_main_loop_does_little_but_multiply(target, order):
    figures = measure(target, fg.bfloat16, order)
    assert figures.spills == 0
    assert not figures.bank_conflicts
    assert figures.loop.others_per_tile <= 40
    assert figures.loop.valu_per_tile <= 4
