"""The function and the arrays that several pages use."""

import numpy as np

from examples.add_rmsnorm import add_rmsnorm

x, residual = np.random.default_rng(0).standard_normal((2, 4, 1024), np.float32)
weight = x[0] + 1


def check(y, h):
    for result, expected in zip((y, h), add_rmsnorm.reference(x, residual, weight), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5)
