"""An infinity or a NaN in a convolution's images reaches the results that it is a term of, and no others."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from flydsl.schedule import BlockTile, MmaTile
from tests.support.convolutions import image
from tests.support.graphs import BF16, assert_close

CASES = {
    "small groups": ((1, 16, 4, 5), (16, 4, 2, 3), False, {"groups": 4, "padding": (0, 1)}),
    "groups that are read past": ((1, 96, 6), (16, 48, 3), False, {"groups": 2}),
    "stacked rows": ((1, 3, 13, 16), (16, 3, 7, 7), False, {"padding": 3, "stride": 2}),
    "phases": ((1, 8, 3, 4), (8, 8, 3, 3), True, {"stride": 2, "padding": 1}),
    "dilated phases in groups": ((1, 8, 7), (8, 6, 3), True, {"stride": 3, "dilation": 2, "groups": 2}),
    "long sums": ((1, 144, 5), (144, 8, 3), True, {"stride": 2}),
}
SMALL = {"bm": 32, "bn": 32, "bk": 32, "warps_m": 2, "warps_n": 1, "stages": 2}


def spoiled(x):
    x = x.copy()
    for place, value in zip((1, x.size // 2, x.size - 3), (np.inf, np.nan, -np.inf), strict=True):
        x[np.unravel_index(place, x.shape)] = value
    return x


def assert_same(found, expected):
    finite = np.isfinite(expected)
    assert finite.any() and not finite.all()
    np.testing.assert_array_equal(np.where(finite, 0, found.astype(np.float64)), np.where(finite, 0, expected))
    assert_close(found[finite], expected[finite])


def operands(name, dtype=BF16):
    x, weight, transposed, options = CASES[name]
    x, weight = spoiled(image(*x)).astype(dtype), image(*weight, seed=1).astype(dtype)
    weight[0, 0] = 0  # unlike a hole, this does turn an infinity into NaN
    weight[0, 1] = -0.0
    eager = getattr(F, f"conv{'_transpose' * transposed}{x.ndim - 2}d")
    ours = fg.conv_transpose if transposed else fg.conv
    return x, weight, lambda *pair: ours(*pair, **options), lambda *pair: eager(*pair, **options)


def wide(x):
    return torch.from_numpy(x.astype(np.float64))


@pytest.mark.parametrize(
    ("target", "name", "plan", "dtype"),
    [
        ("sm_90", "small groups", MmaTile(producer_warps=4), BF16),
        ("sm_90", "stacked rows", MmaTile(producer_warps=4, bm=128, turns=2), np.float16),
        ("sm_90", "groups that are read past", MmaTile(producer_warps=4), BF16),
        ("sm_90", "phases", MmaTile(producer_warps=4), BF16),
        ("sm_90", "long sums", MmaTile(producer_warps=4, bm=64, bk=32, splits=2), BF16),
        ("sm_80", "dilated phases in groups", MmaTile(**SMALL), BF16),
        ("gfx942", "long sums", MmaTile(**SMALL, splits=2), BF16),
        ("gfx942", "dilated phases in groups", None, fg.float8_e4m3fnuz.numpy),
        ("gfx1100", "small groups", MmaTile(**SMALL), np.float16),
        ("gfx942", "phases", BlockTile(), np.float32),
        ("gfx942", "small groups", None, BF16),
    ],
)
def test_the_result(target, name, plan, dtype):
    x, weight, ours, eager = operands(name, dtype)
    program = fg.jit(ours).compile(x, weight, target=target, schedule=plan and (lambda s: s.find("dot").plan(plan)))
    assert any("Holes(" in kernel.source for kernel in program.kernels)
    assert_same(program(x, weight), eager(wide(x), wide(weight)).numpy())


@pytest.mark.parametrize(("target", "name"), [("sm_90", "stacked rows"), ("gfx942", "small groups")])
def test_both_gradients(target, name):
    x, weight, ours, eager = operands(name)
    given = [wide(x).requires_grad_(), wide(weight).requires_grad_()]
    y = eager(*given)
    cotangent = image(*y.shape, seed=2)
    cotangent[0, 5, 2, 2] = np.inf  # its window has no padding
    program = fg.jit(lambda x, w, g: fg.vjp(ours, x, w)[1](g)).compile(x, weight, cotangent, target=target)
    for found, expected in zip(
        program(x, weight, cotangent), torch.autograd.grad(y, given, wide(cotangent)), strict=True
    ):
        assert_same(found, expected.numpy())


@pytest.mark.parametrize(("groups", "dilation"), [(1, 1), (2, 3), (8, 1), (8, 3)])
def test_an_infinite_weight_of_a_transpose_reaches_only_its_own_phase(groups, dilation):
    x, weight = image(1, 8, 12), image(8, 8 // groups, 3, seed=1)
    weight[3, 0, 1] = np.inf
    options = {"stride": 2, "dilation": dilation, "groups": groups, "padding": 3 * dilation}  # crops the borders
    found = fg.jit(lambda x, w: fg.conv_transpose(x, w, **options)).compile(x, weight, target="gfx942")(x, weight)
    assert_same(found, F.conv_transpose1d(wide(x), wide(weight), **options).numpy())


def test_an_epilogue_that_loops():
    x, weight, ours, eager = operands("phases")

    def function(x, weight):
        y = ours(x, weight).to(fg.float32)
        return (y + 0 * fg.erf(fg.sin(fg.tan(fg.where(fg.isfinite(y), y, 0))))).named("out")

    plan = MmaTile(producer_warps=4, bm=256, bn=64, turns=2)
    program = fg.jit(function).compile(x, weight, target="sm_90", schedule=lambda s: s["out"].plan(plan))
    assert "LoopedEpilogue" in program.kernels[-1].source
    assert_same(program(x, weight).astype(BF16), eager(wide(x), wide(weight)).numpy())
