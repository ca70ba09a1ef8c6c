"""Activations have lowerings of their own, and coarse functions for 16-bit results."""

import pytest
import torch
import torch.nn.functional as F

NAMES = ["sigmoid", "silu", "softplus", "elu", "selu", "mish", "logsigmoid"]
FUNCTIONS = [*(getattr(F, name) for name in NAMES), torch.tanh, torch.expm1, torch.log1p, F.gelu]


def compiled(function, target):
    return torch.compile(function, backend="flydsl", options={"target": target, "fallback": False})


def each_function(x):
    return [function(x) for function in FUNCTIONS]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_operand_is_within_about_half_an_ulp(target, device, dtype):
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    info = torch.finfo(dtype)
    results = compiled(each_function, target)(x.to(device))
    for function, result, exact in zip(FUNCTIONS, results, each_function(x.double()), strict=True):
        result, finite = result.cpu().double(), exact.to(dtype).isfinite()
        torch.testing.assert_close(result[~finite], exact.to(dtype).double()[~finite], equal_nan=True)
        ulp = 2 ** exact.abs().clamp(min=info.tiny).log2().floor() * info.eps
        floor = 2.0**-21 if function is F.gelu else 2.0**-119  # a float32 exponential flushes subnormals
        assert ((result - exact).abs() <= 0.52 * ulp + floor)[finite].all(), function


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_match_float64(target, device, dtype):
    def total(*xs):
        return F.mish(xs[0]) + F.gelu(xs[1]) + F.gelu(xs[2], approximate="tanh") + F.logsigmoid(xs[3])

    x = torch.cat([torch.randn(2000) * 3, torch.linspace(-60, 60, 500)]).to(dtype)
    ours, wide = ([x.to(*place).clone().requires_grad_() for _ in range(4)] for place in ([device], [torch.float64]))
    compiled(total, target)(*ours).sum().backward()
    total(*wide).sum().backward()
    for found, exact in zip(ours, wide, strict=True):
        torch.testing.assert_close(found.grad.cpu().double(), exact.grad, rtol=4 * torch.finfo(dtype).eps, atol=2e-6)


@pytest.mark.parametrize("target", ["sm_90"])
def test_the_gradient_of_mish_at_the_ends_of_the_range(target, device):
    x = torch.tensor([-3e38, 3e38], device=device, requires_grad=True)
    compiled(lambda x: F.mish(x), target)(x).sum().backward()
    assert x.grad.tolist() == [0, 1]
