"""Convolutions that make several pixels in a row of their dot, or that pool them in its epilogue."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from flydsl.graph.passes.block_choice import Layer
from flydsl.graph.passes.pixel_blocks import PixelBlock
from flydsl.lower import lower
from flydsl.schedule import LoopNest, MmaTile
from flydsl.targets import TARGETS
from tests.support.convolutions import exact, image
from tests.support.graphs import assert_close

hopper = pytest.mark.parametrize("target", ["sm_90"])


@pytest.fixture
def blocks_of(monkeypatch):
    """Small images would not be worth any."""

    def force(shape):
        def best(layer, allowed=lambda _: True):
            block = PixelBlock(layer.window, shape)
            return block if allowed(block) else PixelBlock(layer.window, (1,) * len(shape))

        monkeypatch.setattr(Layer, "best_block", best)
        monkeypatch.setattr(Layer, "pooling_block", lambda layer, taps: PixelBlock(layer.window, shape))

    return force


@hopper
@pytest.mark.parametrize(
    ("block", "x", "weight", "transposed", "options"),
    [
        ((2, 4), (1, 16, 5, 7), (16, 3, 3, 3), True, {"padding": 1}),
        ((1, 2), (1, 24, 4, 11), (8, 24, 3, 3), False, {"padding": (1, 2), "dilation": 2}),
        ((3,), (2, 3, 18), (8, 3, 4), False, {"stride": 2, "padding": 1}),
    ],
)
def test_values(blocks_of, target, block, x, weight, transposed, options):
    blocks_of(block)
    x, weight = image(*x, last=len(block) == 1), image(*weight, seed=1)
    convolve = fg.conv_transpose if transposed else fg.conv
    program = fg.jit(lambda x, weight: convolve(x, weight, **options)).compile(x, weight, target=target)
    assert_close(program(x, weight), exact(x, weight, transposed, **options)[0])
    assert "Holes(" in program.kernels[-1].source


@hopper
@pytest.mark.parametrize(
    ("pool", "taps", "block", "groups", "kernels"), [("max", 2, (2, 2), 1, 1), ("avg", (2, 4), (1, 2), 2, 2)]
)
def test_pooling_in_the_epilogue(blocks_of, target, pool, taps, block, groups, kernels):
    blocks_of(block)
    x, weight, bias = image(2, 16, 7, 9, last=True), image(8, 16 // groups, 3, 3, seed=1), image(8, seed=2)
    x[0, 0, 3, 3] = -np.inf  # which holes must keep from the windows beside it

    def function(x, weight, bias):
        return getattr(fg, f"{pool}_pool")(fg.tanh(fg.conv(x, weight, bias, padding=1, groups=groups) / 8), taps)

    def on_wgmma(s):
        s.all("dot")[0].plan(MmaTile(producer_warps=4))

    program = fg.jit(function).compile(x, weight, bias, target=target, schedule=on_wgmma)
    y = F.conv2d(*(torch.from_numpy(each.astype(np.float64)) for each in (x, weight, bias)), padding=1, groups=groups)
    expected = getattr(F, f"{pool}_pool2d")((y / 8).tanh(), taps).numpy()
    np.testing.assert_allclose(program(x, weight, bias).astype(np.float64), expected, atol=0.01)
    assert sum(isinstance(kernel.plan, MmaTile | LoopNest) for kernel in program.kernels) == kernels


def kernels_of(function, *shapes, schedule=None):
    specs = (fg.spec(shape, fg.bfloat16) for shape in shapes)
    return lower(fg.jit(function).trace(*specs), TARGETS["sm_90"], schedule).scheduled.kernels


@pytest.mark.parametrize(("filters", "pixels"), [(32, 4), (128, 1)])
def test_only_few_filters_make_blocks_and_pool(filters, pixels):
    shapes = (64, filters, 112, 112), (filters, filters, 3, 3)
    (product,) = (p for k in kernels_of(lambda x, w: fg.conv(x, w, padding=1), *shapes) for p in k.region.products)
    assert product.shape[2] == pixels * filters
    pooled = kernels_of(lambda x, w: fg.max_pool(fg.conv(x, w, padding=1), 2), *shapes)
    assert max(len(kernel.region.products) for kernel in pooled) == pixels


def test_a_picture_that_is_wanted_or_scheduled_is_not_pooled_away():
    def both(x, weight):
        return (y := fg.conv(x, weight, padding=1)), fg.max_pool(y, 2)

    shapes, plan = ((64, 32, 112, 112), (32, 32, 3, 3)), MmaTile(bm=128, bn=128)
    for kernels in (
        kernels_of(both, *shapes),
        kernels_of(lambda x, w: both(x, w)[1], *shapes, schedule=lambda s: s.find("dot").plan(plan)),
    ):
        assert [len(kernel.region.products) for kernel in kernels if kernel.region.products] == [1]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_work_before_a_pointwise_convolution_is_its_prologue(target):
    def function(x, weight, scale):
        return fg.conv(fg.relu(x * fg.reshape(scale, (-1, 1, 1))), weight)

    x, weight, scale = image(2, 32, 5, 6, last=True), image(16, 32, 1, 1, seed=1), image(32, seed=2)
    program = fg.jit(function).compile(x, weight, scale, target=target)
    assert len(program.kernels) == 1
    assert_close(program(x, weight, scale), exact(np.maximum(x * scale[:, None, None], 0), weight, False)[0])


@hopper
@pytest.mark.parametrize("plan", [{"bm": 128, "warps_m": 8, "turns": 1}, {"bm": 64, "turns": 2, "bn": 32}])
def test_the_moments_of_each_picture_come_from_the_epilogue(target, plan):
    def function(x, weight, shift):
        y = fg.conv(x, weight, padding=1).to(fg.float32).named("sums") + shift[:, :, None, None]
        return y, fg.mean(y, (2, 3)).named("means"), fg.var(y, (2, 3)).named("variances")

    def schedule(s):
        s["sums"].plan(MmaTile(producer_warps=4, blocks=2, **plan))
        for name in ("means", "variances"):
            s[name].compute_with(s["sums"])

    x, weight, shift = image(3, 16, 8, 16, last=True), image(40, 16, 3, 3, seed=1), image(3, 40, seed=2) * 50
    program = fg.jit(function).compile(x, weight, shift, target=target, schedule=schedule)
    y, means, variances = program(x, weight, shift)
    assert [("tile_totals" in kernel.source) for kernel in program.kernels[-2:]] == [True, False]
    assert_close((y - shift[:, :, None, None]).astype(x.dtype), exact(x, weight, False, padding=1)[0])
    assert_close(means, y.astype(np.float64).mean((2, 3)))
    assert_close(variances, y.astype(np.float64).var((2, 3)))


@hopper
def test_the_filters_gradient(blocks_of, target):
    blocks_of((1, 2))
    x, weight, options = image(1, 24, 4, 10, last=True), image(8, 24, 3, 3, seed=1), {"padding": 2, "dilation": 2}
    _, cotangent, _, expected = exact(x, weight, False, **options)
    gradient = fg.jit(lambda x, weight, g: fg.vjp(lambda w: fg.conv(x, w, **options), weight)[1](g)[0])
    assert_close(gradient.compile(x, weight, cotangent, target=target)(x, weight, cotangent), expected)
