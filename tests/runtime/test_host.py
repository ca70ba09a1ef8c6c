"""The code of a jit function itself, which runs on the host."""

import itertools
import json

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import CompileError, abi, dtypes
from flydsl.dsl.launcher import trace
from flydsl.runtime.launch.launcher import Launcher
from flydsl.targets import TARGETS
from tests.support.launchers import axpy, store


def integer_results(a, b):
    shift = b & 7
    return [a + b, a - b, a * b, a // b, a % b, a & b, a ^ b, a << shift, a >> shift, a < b, a >= b, fx.max(a, b)]


def float_results(a, b):
    return [a + b, a - b, a * b, -a, abs(a), a < b, a != b, fx.min(a, b), a.to(fx.Float16), a.to(fx.BFloat16)]


@flyc.kernel
def in_kernel(out, a, b, results):
    for index, value in enumerate(results(a, b)):
        out[index] = value


@flyc.jit
def both(on_host, on_device, a, b, results: fx.Constexpr):
    store(on_host, *results(a, b))
    in_kernel(on_device, a, b, results).launch()


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_arithmetic_agrees_with_a_kernels(kind):
    limits = np.iinfo(kind)
    values = [limits.min + 1, limits.max, 3, 7, limits.min // 3 - 2 if limits.min else 200]
    for a, b in itertools.product(values, values):
        host, device = np.zeros((2, 12), kind)
        both(host, device, kind(a), kind(b), integer_results)
        assert host.tolist() == device.tolist() and host[3] == a // b and host[4] == a % b


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_float_arithmetic_agrees_with_a_kernels(kind):
    values = [0.1, -3.3, 6e4, 1 + 2**-8 + 2**-30, np.inf, np.nan]
    for a, b in itertools.product(values, values):
        host, device = np.zeros((2, 10))
        both(host, device, kind(a), kind(b), float_results)
        np.testing.assert_array_equal(host, device)


@flyc.jit
def repeat(x, y, n: fx.Int32, times: fx.Int32):
    gain = fx.Float32(1)
    for step in range(times):
        if step % 2 == 0:
            axpy(x, y, gain, n)
        gain = gain * 2
    while times > 1:
        axpy(x, y, 1024.0, n)
        times = times // 2


@pytest.mark.emulated
@pytest.mark.parametrize(("times", "total"), [(1, 1), (5, 1 + 4 + 16 + 2048)])
def test_launches_in_loops_and_branches(target, times, total):
    y = np.zeros(5, np.float32)
    repeat(np.arange(5, dtype=np.float32), y, 5, times)
    assert y.tolist() == [total * i for i in range(5)]


def test_a_launcher_survives_json():
    vector, scalar = abi.TensorSpec(dtypes.float32, (200,), (1,), 4), abi.ScalarSpec(dtypes.int32)
    original = Launcher.from_ir(trace(repeat, [vector, vector, scalar, scalar], "gfx942"))
    copy = Launcher.from_json(json.loads(json.dumps(original.to_json(), allow_nan=False)), TARGETS["gfx942"])
    launches = copy.rehearse([0, 0, 129, 3])
    assert [shape.grid for _, shape in launches] == [(3, 1, 1)] * 3 and launches == original.rehearse([0, 0, 129, 3])


def test_printf_on_the_host_prints_at_every_call(capsys):
    @flyc.jit
    def report(a: fx.Uint32, b: fx.Float32, c: fx.Int64):
        fx.printf("{} {:.2f} {} 100%", a, b, c)

    report(2**32 - 1, 0.5, -3)
    report(1, 2, 2**40)
    assert capsys.readouterr().out == "4294967295 0.50 -3 100%\n1 2.00 1099511627776 100%\n"


def test_a_gpu_instruction_on_the_host_is_refused_at_its_line():
    @flyc.jit
    def wrong(out, x: fx.Float32):
        store(out, fx.sin(x))

    with pytest.raises((CompileError, TypeError), match=r"test_host.py:\d+: .*kernel"):
        wrong(np.zeros(1, np.float32), 1.0)
