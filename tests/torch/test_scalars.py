"""An operator treats its scalar as eager mode does on a GPU, which in places is not as on a CPU."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.torch import scalar_sweep

pytestmark = pytest.mark.usefixtures("without_kernels")

# bfloat16 has 1000 and 1004 but not 1001, and its nearest to 0.3 is a little larger.
ON_A_GPU = {
    "remainder": (lambda x: x % 1001, [1000, 2000], [0, 0], [1, 1]),
    "fmod": (lambda x: torch.fmod(x, 1001), [-1004], [-4], [1]),
    "pow": (lambda x: x**1001, [-1], [1], [1000]),
    "threshold": (lambda x: F.threshold(x, 0.3, -1), [0.3, 1], [-1, 1], [0, 1]),
    "hardtanh": (lambda x: F.hardtanh(x, -1001, 1001), [1000], [1000], [1]),
    "a difference": (lambda x: x - 1001, [1000], [-1], [1]),
    "a truncated quotient": (lambda x: torch.div(x, 1001, rounding_mode="trunc"), [1000, 2000], [0, 1], [0, 0]),
    "a dividend": (lambda x: 1001 // x.detach() + x * 0, [-1000], [-1], [0]),
    "logit": (lambda x: torch.logit(x, 0.3), [math.nan], [math.nan], [math.nan]),
    "smooth_l1_loss": (lambda x: F.smooth_l1_loss(x, x.new_zeros(1))[None], [math.nan], [math.nan], [math.nan]),
}


@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_scalar_beside_bfloat16(name, machine):
    function, *numbers = ON_A_GPU[name]
    x, *expected = (torch.tensor(each, dtype=torch.bfloat16, device=machine) for each in numbers)
    for run in [torch.compile(function, backend="flydsl"), *[function] * (machine == "cuda")]:
        result = run(x.requires_grad_())
        found = [result, *torch.autograd.grad(result.sum(), x)]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "scalar"), scalar_sweep.SETTINGS, ids=str)
def test_every_operator_matches_eager_mode(dtype, scalar):
    compared, found, x = 0, [], scalar_sweep.elements(dtype, scalar)
    for name in scalar_sweep.CASES:
        try:
            eager = scalar_sweep.results(name, dtype, scalar, "cuda", compiled=False)
        except (RuntimeError, TypeError, ValueError):
            continue  # it does not take this dtype or this scalar
        try:
            ours, compared = scalar_sweep.results(name, dtype, scalar, "cuda", compiled=True), compared + 1
        except Exception as error:
            found.append(f"{name}: {error!r}")
        else:
            found += [f"{name}: {each}" for each in scalar_sweep.differences(name, ours, eager, x)]
    assert compared > 50 and not found, "\n".join(found)
