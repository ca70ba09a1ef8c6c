import pytest
import torch
import torch.nn.functional as F

from flydsl import ArgumentError
from flydsl.kernels import conv
from tests.support.library import close, randn, wide


@pytest.mark.emulated
def test_conv2d_with_every_option(target):
    x, weight, bias = randn(2, 6, 9, 11), randn(10, 3, 3, 2), randn(10)
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    expected = F.conv2d(*wide(x, weight, bias), **geometry).relu()
    close(conv.conv2d(x, weight, bias, activation="relu", **geometry), expected)


@pytest.mark.emulated
def test_conv2d_with_channels_last(target):
    x, weight, bias = randn(2, 5, 7, 32), randn(24, 3, 3, 32), randn(24)
    expected = F.conv2d(*wide(x.movedim(-1, 1), weight.movedim(-1, 1), bias), padding=1)
    close(conv.conv2d(x, weight, bias, padding=1, channels_last=True), expected.movedim(1, -1))


@pytest.mark.parametrize("target", ["sm_90"])
def test_gradients_of_conv2d(target):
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
    for start in (3, 10):
        last, state = conv.causal_conv1d(x[:, start:], weight, bias, x[:, start - 3 : start], "silu")
        close(last, expected[:, start:])
        assert torch.equal(state, x[:, 8:])


@pytest.mark.parametrize("target", ["sm_90"])
def test_gradients_of_the_sliding_filter(target):
    x, state, grad = (randn(2, steps, 4, dtype=torch.float32, seed=steps) for steps in (9, 2, 10))
    primals = x, randn(4, 3, dtype=torch.float32), state
    ours, theirs = [x.clone().requires_grad_() for x in primals], [x.requires_grad_() for x in wide(*primals)]
    result = conv.causal_conv1d(ours[0], ours[1], state=ours[2])[0]
    expected = F.conv1d(torch.cat([theirs[2], theirs[0]], 1).mT, theirs[1][:, None], groups=4).mT
    close(result, expected, torch.float32)
    result.backward(grad[:, 1:])
    expected.backward(grad[:, 1:].double())
    for mine, reference in zip(ours, theirs, strict=True):
        close(mine.grad, reference.grad, torch.float32)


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
