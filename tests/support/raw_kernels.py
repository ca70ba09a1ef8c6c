"""Launching kernels in the tests of the simulator and the instruction table."""

import inspect

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.dsl import trace


def launch(kernel, *arrays, **geometry):
    """Runs a kernel whose parameters are one or two tensors."""
    geometry.setdefault("grid", 1)

    @flyc.jit
    def one(a: fx.Tensor):
        kernel(a).launch(**geometry)

    @flyc.jit
    def two(a: fx.Tensor, b: fx.Tensor):
        kernel(a, b).launch(**geometry)

    (one if len(arrays) == 1 else two)(*arrays)


def shared(count, dtype=fx.Int32):
    """A pointer to the kernel's only shared array."""
    return fx.SharedAllocator().allocate(fx.Array[dtype, count, 16]).peek().ptr


def instruction(name, *operands, **immediates):
    """One entry of the instruction table, on pointers and 32-bit integers."""
    values = [(x if isinstance(x, fx.Pointer | fx.Boolean) else fx.Int32(x)).ir_value() for x in operands]
    return [fx.Int32(result) for result in trace.instruction(name, *values, **immediates)]


def marked_line(mark):
    """The number of the line in the calling test that ends with `# mark`."""
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back)
    (number,) = [first + index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]
    return number
