"""A hand-written kernel as a node of a graph, and a scalar function that fuses with what is around it."""

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg


@flyc.kernel
def rank_kernel(x: fx.Tensor, ranks: fx.Tensor):
    """Each element's place in its sorted row."""
    row, column = fx.block_idx.x, fx.thread_idx.x
    smaller = 0
    for other in range(fx.block_dim.x):
        if x[row, other] < x[row, column]:
            smaller += 1
    ranks[row, column] = smaller


@flyc.jit
def rank(x: fx.Tensor, ranks: fx.Tensor, stream: fx.Stream = None):
    rows, columns = x.shape.unpack()
    rank_kernel(x, ranks).launch(grid=rows, block=columns, stream=stream)


@flyc.jit
def soft_threshold(x):
    if abs(x) < 0.5:
        return fx.Float32(0.0)
    return x - fx.copysign(fx.Float32(0.5), x)


@fg.jit
def trimmed_mean(x, bias):
    """The mean of each row's middle half. The add fuses before the call, and all the rest after it."""
    shifted = x + bias
    ranks = fg.kernel_call(rank, shifted, out=fg.spec(x.shape, fg.int32))
    quarter = x.shape[1] // 4
    middle = (ranks >= quarter) & (ranks < 3 * quarter)
    return fg.sum(fg.where(middle, fg.apply(soft_threshold, shifted), 0.0), axis=1) / (2 * quarter)


def main():
    rng = np.random.default_rng(0)
    x, bias = rng.standard_normal((4, 32), np.float32), rng.standard_normal(32, np.float32)
    middle = np.sort(x + bias)[:, 8:24]
    expected = (np.sign(middle) * np.maximum(np.abs(middle) - 0.5, 0)).mean(1)
    np.testing.assert_allclose(trimmed_mean(x, bias), expected, atol=1e-6)
    print(trimmed_mean.compile(x, bias).explain())


if __name__ == "__main__":
    main()
