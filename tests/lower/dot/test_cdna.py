"""What only products on MFMA have: staggered waves, loads that stay in flight, and tiles that fill the units."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.schedule import MmaTile
from tests.support.dots import check_product, operands, wide
from tests.support.graphs import BF16, assert_close, normal, pinned, run


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["gfx950"])
@pytest.mark.parametrize(
    ("order", "shape", "fields"),
    [
        ("nt", (120, 64, 256), {}),
        ("nn", (136, 72, 200), {"blocks": 1}),
        ("tn", (256, 64, 136), {"bm": 256, "splits": 2}),
        ("nt", (128, 64, 328), {"stages": 3}),
    ],
)
def test_staggered_waves(target, order, shape, fields):
    plan = MmaTile(**({"bm": 128, "bn": 64, "bk": 64, "warps_m": 4, "warps_n": 2, "stages": 2, "splits": 1} | fields))
    with simulator.session(seed=1):
        program = check_product(*operands(*shape, BF16, order), target, plan)
    assert "setprio" in program.kernels[0].ir


@pytest.mark.parametrize("target", ["gfx950"])
def test_staggered_waves_with_two_products_and_a_dynamic_depth(target):
    def gated(a, b, c):
        return (fg.matmul(a, b.mT, out_dtype=fg.float32) * fg.matmul(a, c.mT, out_dtype=fg.float32)).named("out")

    depth = {1: fg.Dim(max=512, multiple_of=8)}
    specs = [fg.spec((rows, 128), fg.bfloat16) for rows in (128, 64, 64)]
    plan = MmaTile(bm=128, bn=64, bk=64, warps_m=4, warps_n=2, stages=2, splits=1)
    program = fg.jit(gated, dynamic={"a": depth, "b": depth, "c": depth}).compile(
        *specs, target=target, schedule=pinned(plan)
    )
    assert "setprio" in program.kernels[0].ir
    for k in (24, 64, 200):
        arrays = [normal(rows, k, dtype=BF16, seed=seed) for seed, rows in enumerate((128, 64, 64))]
        a, b, c = wide(*arrays)
        np.testing.assert_allclose(program(*arrays), (a @ b.T) * (a @ c.T), rtol=1e-4, atol=1e-2)


@pytest.mark.emulated
@pytest.mark.parametrize(("target", "order", "warps_n"), [("gfx942", "nt", 3), ("gfx950", "nn", 2)])
def test_lanes_trade_runs_for_narrow_results(target, order, warps_n):
    def fused(a, b, bias):
        sums = fg.matmul(a, b, out_dtype=fg.float32) + bias
        return sums.astype(fg.bfloat16).named("out"), sums.sum(0), sums.sum(1)

    (a, b), bias = operands(40, 152, 136, BF16, order), normal(152)
    plan = MmaTile(bm=32, bn=64 * warps_n, bk=64, warps_m=1, warps_n=warps_n, splits=1)
    program = fg.jit(fused).compile(a, b, bias, target=target, schedule=pinned(plan))
    assert "Epilogue(8," in program.source()
    (out, columns, rows), expected = program(a, b, bias), np.matmul(*wide(a, b)) + bias
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=2**-8, atol=1e-3)
    assert_close(columns, expected.sum(0), terms=40 * 136 * 16)
    assert_close(rows, expected.sum(1), terms=152 * 136 * 16)


@pytest.mark.parametrize("target", ["gfx942"])
def test_a_side_of_224(target):
    a, b = operands(128, 232, 136, BF16, "tt")
    plan = MmaTile(bm=128, bn=224, bk=64, warps_m=4, warps_n=1, stages=1, splits=1)
    _, out = run(lambda x, y: x @ y, a, b, target=target, schedule=pinned(plan))
    np.testing.assert_allclose(out.astype(np.float64), np.matmul(*wide(a, b)), rtol=2**-8, atol=1e-3)
