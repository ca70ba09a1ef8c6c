"""Small jit functions that the tests of the call path share."""

import flydsl.compiler as flyc
import flydsl.expr as fx

THREADS = 64


@flyc.kernel
def axpy_kernel(x, y, a, n):
    i = fx.block_idx.x * THREADS + fx.thread_idx.x
    if i < n:
        y[i] = y[i] + a * x[i]


@flyc.jit
def axpy(x: fx.Tensor, y: fx.Tensor, a: fx.Float32, n: fx.Int32, stream: fx.Stream = None):
    """y += a * x. With `a` a power of two, the result has one rounding."""
    axpy_kernel(x, y, a, n).launch(grid=(n + THREADS - 1) // THREADS, block=THREADS, stream=stream)


@flyc.kernel
def store_kernel(out, values):
    for index, value in enumerate(values):
        out[index] = value


def store(out, *values):
    """Inside a jit function: writes `values` to the start of `out`."""
    store_kernel(out, values).launch()


def count_traces(monkeypatch):
    """Returns a list that gains a name whenever a jit function is traced."""
    from flydsl.dsl import launcher

    traced, original = [], launcher.trace

    def trace(function, specs, target):
        traced.append(function.__name__)
        return original(function, specs, target)

    monkeypatch.setattr(launcher, "trace", trace)
    return traced
