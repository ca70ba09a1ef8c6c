import os
from pathlib import Path
from unittest import mock

import numpy as np
from llvmlite import binding

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from tests.docs.rmsnorm import add_rmsnorm, check, residual, weight, x

# block: program = add_rmsnorm.compile
check(y, h)


@flyc.kernel
def axpy_kernel(x, y, n):
    i = fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x
    if i < n:
        y[i] += x[i]


@flyc.jit
def launch(x, y, n: fx.Int32):
    axpy_kernel(x, y, n).launch(block=64)


n, x, y = 50, x[0, :50], np.zeros(50, np.float32)
# block: compiled = flyc.compile
assert (y == x + x).all() and Path("out/add.h").exists()

# block: @flydsl.autotune
axpy(x, y, n)
assert (y == x + x + x).all()

library = "define float @scaled(float %x, ptr %p) { %g = load float, ptr %p\n %y = fmul float %x, %g\n ret float %y }"
for name in ("amd.bc", "nvidia.bc"):
    Path(name).write_bytes(binding.parse_assembly(library).as_bitcode())
# block: def set_gain


@flyc.kernel
def calls_it(x):
    x[0] = scaled(x[0], x.iter + 1)


with mock.patch.dict(os.environ, COMPILE_ONLY="1"):  # the simulator cannot run bitcode, but linking checks it
    flyc.jit(lambda x: calls_it(x).launch(block=1))(x)
