"""`MmaTile` with both operands in registers. Small integers make every sum exact, so results are compared as bits."""

import os
import re

import ml_dtypes
import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.errors import ScheduleError
from flydsl.schedule import MmaTile
from tests.support.dots import check_product, operands
from tests.support.graphs import BF16, normal


def compiled(fn, *arrays, target, **fields):
    """`fn` names a product "acc", whose plan gets the fields."""
    plan = MmaTile(cache_b="registers", **fields)
    return fg.jit(fn).compile(*arrays, target=target, schedule=lambda s: s["acc"].plan(plan))


def linear(a, b, out_dtype=fg.float32):
    return fg.dot_general(a, b, contract=((1,), (1,)), out_dtype=out_dtype).named("acc")


def wide(x):
    return x.astype(np.float64)


def whole(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "flipped", "fields"),
    [
        ((16, 64, 512), False, {"bn": 32, "bk": 128, "warps_n": 2, "warps_k": 2, "stages": 2, "splits": 1}),
        ((1, 37, 133), False, {"bn": 16, "bk": 64, "warps_n": 1, "warps_k": 2, "stages": 1, "splits": 1}),
        ((19, 24, 448), False, {"bn": 16, "bk": 64, "warps_n": 1, "warps_k": 2, "stages": 3, "splits": 2}),
        ((5, 72, 104), True, {"bn": 64, "bk": 64, "warps_n": 1, "warps_k": 2, "stages": 1, "splits": 1}),
        ((3, 35, 67), True, {"bn": 32, "bk": 32, "warps_n": 1, "warps_k": 1, "stages": 2, "blocks": 1, "splits": 1}),
    ],
    ids=["whole", "odd", "split", "transposed", "transposed-odd"],
)
def test_products(target, shape, flipped, fields):
    m, n, k = shape
    a, b = normal(m, k, dtype=np.float16), normal(n, k, dtype=np.float16)
    b = np.asfortranarray(b) if flipped else b
    actual = compiled(linear, a, b, target=target, **fields)(a, b)
    np.testing.assert_allclose(actual, wide(a) @ wide(b).T, rtol=0, atol=2e-6 * k)


@pytest.mark.emulated
@pytest.mark.skipif(os.environ.get("HIP_EMULATOR_ARCH") == "gfx1250", reason="over 256 VGPRs are not emulated")
def test_narrow_weights_with_scales_and_zero_points(target):
    def dequantised(x, weight, zero, scale):
        return linear(x, weight.to(x.dtype) - zero[:, None]) * scale

    x, zero, scale = whole(7, 208), whole(40), whole(40, dtype=np.float32)
    weight = np.random.default_rng(0).integers(-128, 128, (40, 208)).astype(np.int8)
    program = compiled(dequantised, x, weight, zero, scale, target=target, warps_k=2, splits=1)
    assert len(program.kernels) == 1
    expected = wide(x) @ (wide(weight) - wide(zero)[:, None]).T * scale
    np.testing.assert_array_equal(program(x, weight, zero, scale), expected)


@pytest.mark.emulated
@pytest.mark.parametrize("source", [np.int8, np.uint8])
def test_every_byte_converts_exactly(target, source):
    values = np.arange(256).astype(source)
    for actual in fg.jit(lambda x: (x.to(fg.bfloat16), x.to(fg.float16))).compile(values, target=target)(values):
        np.testing.assert_array_equal(actual.view(np.uint16), values.astype(actual.dtype).view(np.uint16))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(np.int8, np.int8, fg.int32), (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, fg.float32)],
    ids=["int8", "fp8"],
)
def test_bytes(target, left, right, result):
    a, b = whole(4, 128, dtype=left), whole(16, 128, dtype=right)
    program = compiled(lambda a, b: linear(a, b, result), a, b, target=target, warps_k=1, stages=1, splits=1)
    np.testing.assert_array_equal(program(a, b), wide(a) @ wide(b).T)


def test_two_batched_products_reduced_along_their_rows(target):
    def best(x, gate, up):
        return fg.max((x @ gate).named("acc").to(fg.float32) * (x @ up) - 1000, axis=2)

    x, gate, up = whole(2, 3, 64), whole(2, 64, 40), whole(2, 40, 64).transpose(0, 2, 1)
    program = compiled(best, x, gate, up, target=target, bn=32, bk=64, warps_n=1, warps_k=2, splits=1)
    assert len(program.kernels) == 2
    np.testing.assert_array_equal(program(x, gate, up), ((wide(x) @ wide(gate)) * (wide(x) @ wide(up)) - 1000).max(2))


def test_a_column_reduction(target):
    a, b = whole(21, 64), whole(40, 64)
    program = compiled(lambda a, b: fg.sum(linear(a, b) + 1, axis=0), a, b, target=target, bm=16, warps_k=2, splits=1)
    np.testing.assert_array_equal(program(a, b), (wide(a) @ wide(b).T + 1).sum(0))


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_each_element_is_read_once_in_the_widest_accesses(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    a, b = whole(16, 512), whole(64, 512)
    program = compiled(linear, a, b, target=target, bn=64, warps_n=1, warps_k=2, stages=2, splits=1)
    with simulator.session() as run:
        program(a, b)
    assert run.total.global_requests == (a.nbytes + b.nbytes + 16 * 64 * 4) // (32 * 16)


@pytest.mark.parametrize("dtype", [fg.bfloat16, fg.int8], ids=str)
def test_it_is_the_default_for_decoding(target, dtype):
    specs = fg.spec((8, 4096), fg.bfloat16), fg.spec((32768, 4096), dtype)
    (kernel,) = fg.jit(lambda x, weight: x @ weight.to(x.dtype).T).compile(*specs, target=target).kernels
    assert kernel.plan.warps_k
    assert not kernel.resources.spills
    assert not re.search(r"cvt\.rn\.\w+\.s(8|16|32)", kernel.assembly)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"bn": 48}, "bn is a power of two, not 48"), ({"bk": 16, "warps_k": 4}, "a tile of at least")],
)
def test_refusals(target, fields, message):
    with pytest.raises(ScheduleError, match=message):
        compiled(linear, fg.spec((8, 512), fg.float16), fg.spec((512, 512), fg.float16), target=target, **fields)


def test_a_narrow_fnuz_product_compiles_for_gfx1100():
    a, b = (np.round(x * 2).astype(ml_dtypes.float8_e4m3fnuz) for x in operands(17, 4, 400, order="nn"))
    assert check_product(a, b, "gfx1100").kernels[0].binary.startswith(b"\x7fELF")


@pytest.mark.parametrize("rows", [2, 8, 13])
def test_an_a_that_is_stored_transposed(target, rows):
    a, b = (np.random.default_rng(0).integers(-3, 4, (64, n)).astype(np.float16) for n in (rows, 256))
    plan = MmaTile(bn=256, warps_n=4, warps_k=2)
    function = fg.jit(lambda x, y: (x.T @ y).named("out"))
    program = function.compile(a, b, target=target, schedule=lambda s: s.kernel("out", plan=plan))
    np.testing.assert_array_equal(program(a, b), a.T @ b)
