"""Runs or compiles a function as one kernel, for tests that care only about its body."""

import numpy as np

import flydsl.compiler as flyc
from flydsl.abi import ConstantSpec, TensorSpec
from flydsl.dsl.launcher import trace
from flydsl.dtypes import as_dtype
from flydsl.targets import get_target


def _launcher(body, block, grid, smem):
    kernel = flyc.kernel(body)

    @flyc.jit
    def launch(a=None, b=None, c=None, d=None):
        kernel(*(tensor for tensor in (a, b, c, d) if tensor is not None)).launch(grid=grid, block=block, smem=smem)

    return launch


def run(body, *arrays, block=1, grid=1, smem=None, static=True):
    """Up to four arrays arrive as tensors: with static layouts, or else with run-time ones."""
    _launcher(body, block, grid, smem)(*(flyc.from_dlpack(array) if static else array for array in arrays))


def traced(body, target, *dtypes, shape=(4096,), block=64, smem=None):
    """The kernel's IR, for one contiguous tensor of each dtype."""
    strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    specs = [TensorSpec(as_dtype(dtype), shape, strides, 16) for dtype in dtypes]
    specs += [ConstantSpec(None)] * (4 - len(specs))
    return trace(_launcher(body, block, 1, smem), specs, get_target(target)).kernels[0]


def compiled(body, target, *dtypes, **options):
    kernel = traced(body, target, *dtypes, **options)
    return flyc.get_backend(arch=target).compile(kernel)


def random(shape, dtype, seed=0):
    """Varied, finite values of any dtype."""
    dtype, generator = as_dtype(dtype), np.random.default_rng(seed)
    if dtype.is_float:
        return (generator.standard_normal(shape) * 8).astype(dtype.numpy)
    return generator.integers(0, 2 if dtype.kind == "bool" else 100, shape).astype(dtype.numpy)
