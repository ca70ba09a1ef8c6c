"""z = x + y, with one thread for each element."""

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx

THREADS = 256


@flyc.kernel
def add_kernel(x: fx.Tensor, y: fx.Tensor, z: fx.Tensor):
    i = fx.block_idx.x * THREADS + fx.thread_idx.x
    if i < fx.size(z).unpack():
        z[i] = x[i] + y[i]


@flyc.jit
def add(x: fx.Tensor, y: fx.Tensor, z: fx.Tensor):
    add_kernel(x, y, z).launch(grid=fx.ceildiv(fx.size(z).unpack(), THREADS), block=THREADS)


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    z = np.full_like(x, np.nan)
    add(x, y, z)
    np.testing.assert_array_equal(z, x + y)
    print("The results match NumPy.")


if __name__ == "__main__":
    main()
