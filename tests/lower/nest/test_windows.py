"""Depthwise filters, pooling and padding, with their gradients, against PyTorch in float64 and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flydsl
import flydsl.graph as fg
from tests.support.graphs import BF16, assert_close, normal, plans

FILTERS = {
    "3x3": ((2, 8, 9, 10), (8, 1, 3, 3), {"padding": 1}),
    "strided": ((3, 4, 11, 9), (4, 1, 5, 3), {"padding": (2, 0), "stride": 2}),
    "dilated": ((2, 4, 9, 37), (4, 1, 3, 3), {"padding": 2, "dilation": 2}),
    "strided and dilated": ((2, 3, 41), (3, 1, 4), {"padding": 3, "dilation": 2, "stride": 3}),
    "two filters a channel": ((2, 3, 7, 8), (6, 1, 2, 3), {"padding": 1, "stride": (1, 2)}),
    "3-D": ((1, 2, 5, 6, 7), (2, 1, 3, 3, 3), {"padding": 1}),
}


def with_gradients(function, arrays, cotangent):
    leaves = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]
    result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, torch.tensor(cotangent(result.shape).astype(np.float64)))
    return [x.detach().numpy() for x in (result, *gradients)]


def ours(function, arrays, cotangent, target):
    def both(g, *xs):
        result, pullback = fg.vjp(function, *xs)
        return result, *pullback(g)

    program = fg.jit(both).compile(cotangent, *arrays, target=target)
    assert not any(store.scatters for kernel in program.lowered.scheduled.kernels for store in kernel.stores)
    return program, program(cotangent, *arrays)


@pytest.mark.emulated
@pytest.mark.parametrize("name", FILTERS)
def test_depthwise_filters_and_their_gradients(target, name):
    shape, filter_shape, options = FILTERS[name]
    x, w = normal(*shape), normal(*filter_shape)
    if name in ("3x3", "dilated"):  # with the channels last
        x = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
    convolve = getattr(F, f"conv{x.ndim - 2}d")
    expected = with_gradients(lambda x, w: convolve(x, w, groups=shape[1], **options), (x, w), lambda s: normal(*s))
    function = lambda x, w: fg.conv(x, w, groups=shape[1], **options)  # noqa: E731
    program, actual = ours(function, (x, w), normal(*expected[0].shape), target)
    assert plans(program).count("LoopNest") >= 2
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(got, wanted)


def test_an_infinite_element_spoils_only_the_taps_that_meet_it(target):
    x, w, g = normal(1, 2, 39), normal(2, 1, 3), normal(1, 2, 37)  # chunks of the filter's sum do not divide 37
    x[0, 0, -1] = np.inf
    expected = with_gradients(lambda x, w: F.conv1d(x, w, groups=2), (x, w), lambda _: g)
    for got, wanted in zip(ours(lambda x, w: fg.conv(x, w, groups=2), (x, w), g, target)[1], expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("window", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (5, 1, 2), (2, 3, 0)])
def test_pooling_and_its_gradient(target, kind, window, stride, padding):
    x = normal(2, 3, 11, 14)
    expected = with_gradients(
        lambda x: getattr(F, f"{kind}_pool2d")(x, window, stride, padding), (x,), lambda s: normal(*s)
    )
    function = lambda x: getattr(fg, f"{kind}_pool")(x, window, stride=stride, padding=padding)  # noqa: E731
    for got, wanted in zip(ours(function, (x,), normal(*expected[0].shape), target)[1], expected, strict=True):
        assert_close(got, wanted)


def test_a_filter_fuses_with_what_surrounds_it(target):
    x, w, bias = normal(2, 8, 6, 10, dtype=BF16), normal(8, 1, 3, 3, dtype=BF16), normal(8, dtype=BF16)
    program = fg.jit(lambda x, w, b: fg.relu(fg.conv(abs(x), w, b, padding=1, groups=8))).compile(
        x, w, bias, target=target
    )
    assert plans(program) == ["LoopNest"]
    wide = [torch.tensor(each.astype(np.float64)) for each in (abs(x), w, bias)]
    assert_close(program(x, w, bias), F.conv2d(*wide, padding=1, groups=8).relu().numpy())


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap", "maximum", "minimum", "mean", "linear_ramp"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_padding_modes(mode, dtype):
    x = (normal(3, 1, 5) * 20).astype(dtype)
    for widths in (1, [(2, 0), (0, 0), (1, 4)], [(7, 3), (2, 2), (0, 11)]):
        actual = fg.jit(lambda x, widths=widths: fg.pad(x, widths, mode=mode)).reference(x)
        np.testing.assert_allclose(actual, np.pad(x, widths, mode), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("options", "message"), [({"mode": "mode"}, "expected one of"), ({"mode": "edge", "value": 1}, "needs mode")]
)
def test_bad_padding_is_refused(options, message):
    with pytest.raises(flydsl.ArgumentError, match=message):
        fg.jit(lambda x: fg.pad(x, 1, **options)).trace(normal(3))
