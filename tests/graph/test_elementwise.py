"""The meaning of elementwise functions, through the reference evaluator."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import flydsl.graph as fg
from flydsl import dtypes
from flydsl.graph.ir.functions import apply_function
from flydsl.graph.ir.reference import to_numpy
from flydsl.graph.ir.rounding import holds

SPECIALS = np.array([0.0, -0.0, 0.1, -0.75, 1.0, 2.5, -7.0, 1e30, np.inf, -np.inf, np.nan], np.float32)
TORCH_DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def run(function, *arrays):
    return fg.jit(function).reference(*arrays)


def test_promotion_is_pytorchs():
    with fg.Graph() as graph:
        pairs = [(number, number) for number in (True, 2, 2.5)]
        for name, shape in itertools.product(TORCH_DTYPES, [(), (2,)]):
            pairs.append((graph.input("x", shape, name), torch.ones(shape, dtype=getattr(torch, name))))
        for (a, torch_a), (b, torch_b) in itertools.product(pairs[3:], pairs):
            assert f"torch.{(a * b).dtype}" == str((torch_a * torch_b).dtype), (a, b)
            assert f"torch.{(b / a).dtype}" == str(torch.true_divide(torch_b, torch_a).dtype), (a, b)


def test_a_number_beside_a_narrow_float_keeps_its_precision_except_in_comparisons():
    x = np.arange(1, 200).astype(ml_dtypes.bfloat16)
    product, tenth = run(lambda x: (x * 0.1, x / 10 == 0.1), x)
    np.testing.assert_array_equal(product, (x.astype(np.float32) * np.float32(0.1)).astype(x.dtype))
    assert np.flatnonzero(tenth).tolist() == [0]


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod", "hypot", "logaddexp", "maximum", "copysign"])
def test_special_floats(name):
    a, b = SPECIALS[:, None], SPECIALS[None, :]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    np.testing.assert_allclose(run(lambda a, b: getattr(fg, name)(a, b), a, b), expected, rtol=3e-7)


def test_integer_division_has_pythons_signs_and_zero_gives_zero():
    a, b = np.array([-7, 7, 7, -7, 5, -128], np.int8), np.array([3, -3, 3, -3, 0, -1], np.int8)
    results = run(lambda a, b: (a // b, a % b, fg.trunc_divide(a, b), fg.fmod(a, b)), a, b)
    expected = [[-3, -3, 2, 2, 0, -128], [2, -2, 1, -1, 0, 0], [-2, -2, 2, 2, 0, -128], [-1, 1, 1, -1, 0, 0]]
    assert [result.tolist() for result in results] == expected


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64], ids=str)
def test_shifts_and_powers_are_pytorchs(dtype):
    a = torch.tensor([-100, -2, -1, 0, 1, 3, 100]).to(dtype)[:, None]
    b = torch.tensor([-3, -2, 0, 1, 7, 8, 31, 32, 64, 100]).to(dtype)
    for result, expected in zip(run(lambda a, b: (a << b, a >> b, a**b), a, b), (a << b, a >> b, a**b), strict=True):
        np.testing.assert_array_equal(result, to_numpy(expected), strict=True)


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "int64", "uint64"])
def test_a_float_saturates_as_an_integer(name):
    info = np.iinfo(name)
    result = run(lambda x: x.to(name), np.array([np.nan, 1e30, -np.inf, 2.9, -0.9], np.float32))
    assert result.tolist() == [0, info.max, info.min, 2, 0]


def test_holds_agrees_with_every_value_of_the_small_dtypes():
    for narrow, wide in itertools.product(dtypes.BY_NAME.values(), repeat=2):
        if narrow.bits <= 16 and narrow != dtypes.bool_ and holds(wide, narrow):
            values = np.arange(1 << narrow.bits).astype(f"uint{narrow.bits}").view(narrow.numpy)
            exact = apply_function("cast", [values], narrow, dtypes.float64)
            widened = apply_function("cast", [values], narrow, wide)
            np.testing.assert_array_equal(apply_function("cast", [widened], wide, dtypes.float64), exact)


def test_fma_rounds_once():
    near = np.array([1 + 2.0**-30])
    assert run(fg.fma, near, near, -np.array([1 + 2.0**-29])).item() == 2.0**-60
    # The exact result lies just above a tie of float32, and rounding to float64 first would land on the tie.
    a, c = np.float32([1 + 2.0**-12]), np.float32([2.0**-80])
    assert run(fg.fma, a, a, c).item() == 1 + 2.0**-11 + 2.0**-23


def test_bools_and_8_bit_floats():
    a, b = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    results = run(lambda a, b: (a + b, a * b, a < b, ~a, fg.maximum(a, b)), a, b)
    np.testing.assert_array_equal(np.stack(results), np.stack([a | b, a & b, ~a & b, ~a, a | b]), strict=True)
    small = np.array([1, -3, 448], ml_dtypes.float8_e4m3fn)
    doubled = run(lambda x: x * 2, small)
    assert doubled.dtype == small.dtype and doubled[:2].tolist() == [2, -6] and math.isnan(doubled[2])
