"""Runs `fx` expressions over arrays in a real kernel, and measures errors in units in the last place."""

import os

import ml_dtypes
import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.backend.devices.device import gpus
from flydsl.dsl import trace
from flydsl.dsl.numeric import SCALAR_TYPES

THREADS = 128


def _carrier(dtype):
    """The signed integer type that moves `dtype` through memory."""
    return {1: fx.Int8, 2: fx.Int16, 4: fx.Int32, 8: fx.Int64}[dtype.numpy_dtype.itemsize]


def _from_carrier(x, dtype):
    if dtype.width >= 8:
        return x.bitcast(dtype)
    return x.with_value(trace.op("arith.trunci", trace.parse_type(x.type_text(dtype)), x.ir_value()), dtype)


def _to_carrier(x):
    if x.dtype.width >= 8:
        return x.bitcast(_carrier(x.dtype))
    return x.with_value(trace.op("arith.extui", trace.parse_type(x.type_text(fx.Int8)), x.ir_value()), fx.Int8)


def launcher(jobs, count, width):
    """A launcher for `jobs`: (function, operand types) each. Every operand and result is a row of 64-bit slots.

    With a `width`, each thread applies the functions to vectors of that many elements. Also gives a list that the
    trace fills with the results' types.
    """
    result_types = []

    def body(inputs, outputs):
        result_types.clear()
        first = (fx.block_idx.x * THREADS + fx.thread_idx.x) * (width or 1)
        rows = iter(range(sum(len(types) for _, types in jobs)))

        def load(dtype):
            start = first + next(rows) * count
            slots = [inputs[start + k].to(_carrier(dtype)) for k in range(width or 1)]
            return _from_carrier(fx.Vector.from_elements(slots) if width else slots[0], dtype)

        for row, (function, types) in enumerate(jobs):
            result = function(*map(load, types))
            result_types.append(result.dtype)
            for k, slot in enumerate(_to_carrier(result) if width else [_to_carrier(result)]):
                outputs[first + row * count + k] = slot.to(fx.Int64)

    @flyc.kernel
    def elementwise(inputs: fx.Tensor, outputs: fx.Tensor):
        body(inputs, outputs)

    @flyc.jit
    def launch(inputs: fx.Tensor, outputs: fx.Tensor):
        elementwise(inputs, outputs).launch(grid=count // (THREADS * (width or 1)), block=THREADS)

    return launch, result_types


def run_all(jobs, width=None):
    """Runs (function, array, ...) jobs in one kernel, and gives an array for each."""
    types = {dtype.numpy_dtype: dtype for dtype in reversed(SCALAR_TYPES) if dtype.width <= 64}
    arrays = [array for _, *operands in jobs for array in operands]
    step = THREADS * (width or 1)
    count = -(-max(map(len, arrays)) // step) * step
    inputs = np.concatenate([np.resize(x.view(f"i{x.itemsize}"), count).astype(np.int64) for x in arrays])
    outputs = np.full(len(jobs) * count, 0x5A5A5A5A5A5A5A5A, np.int64)
    launch, results = launcher([(job[0], [types[x.dtype] for x in job[1:]]) for job in jobs], count, width)
    launch(inputs, outputs)
    return [
        row[: len(job[1])].astype(f"i{dtype.numpy_dtype.itemsize}").view(dtype.numpy_dtype)
        for job, row, dtype in zip(jobs, outputs.reshape(-1, count), results, strict=True)
    ]


def run(function, *arrays, width=None):
    return run_all([(function, *arrays)], width)[0]


def on_gpu(target):
    """Whether host arrays for this target run on a real GPU, which can afford far more samples."""
    if os.environ.get("FLYDSL_DEVICE") == "simulator" or not target.startswith("sm_"):
        return False
    return any(gpu.target is not None and gpu.target.name == target for gpu in gpus("nvidia"))


def every_value(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return np.arange(1 << bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def random_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).copy()


def with_neighbours(x):
    """Each float, the two beside it, and their negatives."""
    bits = x.view(f"i{x.itemsize}")
    near = np.concatenate([bits, bits + 1, np.maximum(bits - 1, 0)]).view(x.dtype)
    return np.concatenate([near, -near])


def special_values(dtype):
    info = ml_dtypes.finfo(dtype)
    numbers = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 3, info.max, np.inf, np.nan]
    values = np.array([float(number) for number in numbers]).astype(dtype)
    return np.concatenate([values, -values])


def ulp_errors(got, exact, flushes=False):
    """How far `got` is from the wider `exact`. A wrong NaN, infinity or sign is an infinite error."""
    info, wide = ml_dtypes.finfo(got.dtype), exact.dtype.type
    tiny = np.abs(exact) < (np.finfo(np.float32).smallest_normal if flushes else 0)
    got = got.astype(np.float64).astype(wide)
    # Overflow counts as the step past the largest number.
    beyond = wide(2) ** info.maxexp
    exponent = np.clip(np.frexp(exact)[1] - 1, info.minexp, info.maxexp - 1)
    ulp = np.ldexp(wide(1), np.where(exact == 0, info.minexp, exponent) - info.nmant)
    errors = np.abs(np.clip(got, -beyond, beyond) - np.clip(exact, -beyond, beyond)) / ulp
    errors[tiny & (got == 0)] = 0
    errors[np.signbit(got) != np.signbit(exact)] = np.inf
    errors[(np.isinf(exact) | (exact == 0)) & (got != exact)] = np.inf
    return np.where(np.isnan(exact) | np.isnan(got), np.where(np.isnan(exact) & np.isnan(got), 0, np.inf), errors)


def assert_same(got, expected, *operands, what=""):
    """The same bits, except that any NaN equals any other."""
    assert got.dtype == expected.dtype, what
    bits = f"u{got.itemsize}"
    wrong = np.flatnonzero((got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected)))[:4]
    assert not len(wrong), f"{what}: {[x[wrong] for x in operands]} gave {got[wrong]}, not {expected[wrong]}"
