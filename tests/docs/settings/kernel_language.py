# block: import numpy as np


@flyc.kernel
def functional(x, out, n, a, b):
    # block: total, count = fx.loop
    out[0], out[1], out[2], out[3], out[4], out[5] = total, count, low, high, n, steps


x, out = np.random.default_rng(0).standard_normal(9, np.float32), np.full(6, np.nan, np.float32)
flyc.jit(lambda x, out, n, a, b: functional(x, out, n, a, b).launch(block=1))(x, out, 9, 5, 2)
np.testing.assert_allclose(out, [x.sum(), 9, 2, 5, 1, 3], rtol=1e-5)
