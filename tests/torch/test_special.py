"""The special functions, over the whole range of float32, against PyTorch's in float64."""

import math

import pytest
import torch
from torch import special

SIZES = torch.cat([torch.logspace(-37, 38, 600), torch.linspace(0.003, 30, 3001), 1 - torch.logspace(-7, -1, 60)])
POINTS = torch.cat([SIZES, -SIZES, torch.tensor([0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan])])

# Each with what its error is measured against where it has a zero.
FUNCTIONS = {
    "lgamma": (torch.lgamma, lambda x: (x < 0) * 2.0),
    "digamma": (torch.digamma, lambda x: 1 + (x < 0) * 2.0),
    "trigamma": (lambda x: torch.polygamma(1, x), None),
    **{name: (getattr(special, name), None) for name in ("erfcx", "erfinv", "ndtri", "i0", "i0e", "i1", "i1e")},
}


def compiled(function):
    return torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False})


def test_each_is_within_a_few_ulp(machine):
    results = compiled(lambda x: [function(x) for function, _ in FUNCTIONS.values()])(POINTS.to(machine))
    for (name, (function, floor)), found in zip(FUNCTIONS.items(), results, strict=True):
        found, exact, eager = found.cpu(), function(POINTS.double()), function(POINTS)
        is_plain = eager.isfinite() & exact.float().isfinite()
        if name == "trigamma":  # at a pole, PyTorch's is finite only because of how it rounds pi
            is_plain &= (POINTS > 0) | (POINTS.round() != POINTS)
        else:
            torch.testing.assert_close(found[~is_plain], eager[~is_plain], equal_nan=True, msg=f"{name}: {{}}".format)
        scale = exact.abs().clamp_min(2.0**-126) + (floor(POINTS) if floor else 0)
        errors = ((found - exact).abs() / scale)[is_plain]
        assert errors.max() < 1e-6, f"{name} at {POINTS[is_plain][errors.argmax()]}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_frexp_is_exact(dtype, without_kernels):
    x = torch.cat([POINTS.to(dtype), torch.tensor([3.0], dtype=dtype) / 8 * torch.finfo(dtype).tiny])
    torch.testing.assert_close(
        *(tuple(f(x)) for f in (compiled(torch.frexp), torch.frexp)), rtol=0, atol=0, equal_nan=True
    )
