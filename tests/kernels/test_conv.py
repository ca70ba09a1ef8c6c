import pytest
import torch
import torch.nn.functional as F

from flydsl import ArgumentError
from flydsl.kernels import conv
from tests.support.graphs import plans
from tests.support.library import close, randn, wide


@pytest.mark.emulated
def test_conv2d_with_every_option(target):
    x, weight, bias = randn(2, 6, 9, 11), randn(10, 3, 3, 2), randn(10)
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    expected = F.conv2d(*wide(x, weight, bias), **geometry).relu()
    close(conv.conv2d(x, weight, bias, activation="relu", **geometry), expected)


@pytest.mark.emulated
def test_conv2d_with_channels_last(target):
    x, weight, bias = randn(2, 5, 7, 16), randn(24, 3, 3, 16), randn(24)
    expected = F.conv2d(*wide(x.movedim(-1, 1), weight.movedim(-1, 1), bias), padding=1)
    close(conv.conv2d(x, weight, bias, padding=1, channels_last=True), expected.movedim(1, -1))


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("shape", "filters", "geometry"),
    [
        ((3, 72, 3, 5, 6), (136, 72, 2, 1, 3), {"padding": (1, 0, 3), "dilation": (1, 1, 2)}),
        ((2, 8, 12, 9), (8, 8, 3, 2), {"stride": (2, 3), "padding": 1}),
        ((1, 8, 7, 5), (8, 8, 3, 3), {"stride": 2, "padding": 3, "dilation": (2, 1)}),
        ((1, 8, 1, 9), (8, 8, 3, 3), {"stride": 2, "padding": 1}),
    ],
)
def test_the_hand_written_kernels(target, shape, filters, geometry):
    x, weight, name = randn(*shape), randn(*filters, scale=0.1), f"conv{len(shape) - 2}d"
    program = getattr(conv, name).compile(x, weight, activation="silu", **geometry)
    assert "KernelCall" in plans(program)
    close(program(x, weight), F.silu(getattr(F, name)(*wide(x, weight), **geometry)))


@pytest.mark.parametrize("target", ["sm_90"])
def test_gradients_of_the_hand_written_kernel(target):
    primals, grad = (randn(1, 8, 4, 5), randn(8, 8, 3, 3), randn(8)), randn(1, 8, 2, 3)
    ours, theirs = [x.clone().requires_grad_() for x in primals], [x.requires_grad_() for x in wide(*primals)]
    conv.conv2d(*ours).backward(grad)
    F.conv2d(*theirs).backward(grad.double())
    for mine, reference in zip(ours, theirs, strict=True):
        close(mine.grad, reference.grad, slack=4e-3)


@pytest.mark.emulated
def test_conv3d(target):
    x, weight = randn(1, 4, 5, 6, 7, dtype=torch.float16), randn(6, 2, 2, 3, 3, dtype=torch.float16)
    geometry = {"stride": 2, "padding": 1, "dilation": (2, 1, 1), "groups": 2}
    close(conv.conv3d(x, weight, **geometry), F.conv3d(*wide(x, weight), **geometry), torch.float16)


@pytest.mark.emulated
def test_causal_conv1d_whole_and_continued(target):
    x, weight, bias = randn(2, 11, 24), randn(24, 4), randn(24)
    expected = F.silu(F.conv1d(*wide(x.mT, weight[:, None], bias), padding=3, groups=24)[..., :11]).mT
    close(conv.causal_conv1d(x, weight, bias, activation="silu"), expected)
    last, state = conv.causal_conv1d(x[:, 10:], weight, bias, x[:, 7:10], "silu")
    close(last, expected[:, 10:])
    assert torch.equal(state, x[:, 8:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conv.conv2d(randn(2, 3, 4), randn(1, 3, 1, 1)), r"x: expected shape \(batch, channels, height, width"),
        (lambda: conv.conv2d(randn(1, 3, 4, 4), randn(2, 2, 1, 1)), "weight: .* does not fit x"),
        (lambda: conv.causal_conv1d(randn(1, 5, 8), randn(8, 4), state=randn(1, 4, 8)), r"state: .* \(1, 3, 8\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
