"""Fuses a residual add and RMSNorm into one kernel, steers it with a schedule, and checks it against NumPy."""

import numpy as np

import flydsl.graph as fg


@fg.jit
def add_rmsnorm(x, residual, weight):
    h = (x + residual).named("h")
    wide = h.to(fg.float32)
    mean_square = fg.mean(wide * wide, axis=-1, keepdims=True).named("mean_square")
    return (wide * fg.rsqrt(mean_square + 1e-6) * weight).to(x.dtype).named("y"), h


def two_rows_a_block(s):
    y = s["y"]
    row, column = y.axes
    block, row_in_block = y.split(row, 2)
    _step, lane, vector = y.split(column, 128, 8)
    y.bind(block, "block").bind(row_in_block, lane, "thread").vectorize(vector)
    s["mean_square"].compute_at("y", row_in_block)


def unfused(s):
    s["mean_square"].compute_root()


def main():
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, 64, 4096)).astype(np.float16)
    weight = rng.standard_normal(4096).astype(np.float16)

    program = add_rmsnorm.compile(x, residual, weight, schedule=two_rows_a_block)
    y, h = program(x, residual, weight)

    wide = (x + residual).astype(np.float64)
    np.testing.assert_array_equal(h, x + residual)
    np.testing.assert_allclose(y, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight, 1e-3, 1e-6)
    print(program.explain())
    print("\nThe results match NumPy.")


if __name__ == "__main__":
    main()
