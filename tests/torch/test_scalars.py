"""An operator treats its scalar as eager mode does on a GPU, which in places is not as on a CPU."""

import pytest

from tests.torch import scalar_sweep

pytestmark = pytest.mark.usefixtures("without_kernels")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "scalar"), scalar_sweep.SETTINGS, ids=str)
def test_every_operator_matches_eager_mode(dtype, scalar):
    compared, found = 0, []
    for name in scalar_sweep.CASES:
        try:
            eager = scalar_sweep.results(name, dtype, scalar, "cuda", compiled=False)
        except (RuntimeError, TypeError, ValueError):
            continue  # it does not take this dtype or this scalar
        ours, compared = scalar_sweep.results(name, dtype, scalar, "cuda", compiled=True), compared + 1
        found += [
            f"{name}: {each}" for each in scalar_sweep.differences(ours, eager, scalar_sweep.elements(dtype, scalar))
        ]
    assert compared > 50 and not found, "\n".join(found)
