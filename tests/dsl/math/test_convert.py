"""Conversions between every pair of types, against a search in the table of each format's values."""

import math

import ml_dtypes
import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.dsl.numeric import SCALAR_TYPES
from flydsl.errors import ArgumentError
from tests.support.elementwise import (
    assert_same,
    every_value,
    on_gpu,
    random_bits,
    run,
    run_all,
    special_values,
    with_neighbours,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TYPES = [dtype for dtype in SCALAR_TYPES if dtype.width <= 64 and dtype is not fx.Index]
SMALL = [dtype for dtype in TYPES if dtype.is_storage_only]
NARROW = [fx.Float16, fx.BFloat16, *SMALL]


def sizes(dtype):
    """The format's finite values from zero up, and then the one that would follow."""
    values = every_value(dtype.numpy_dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    return np.append(values, 2 * values[-1] - (0 if dtype is fx.Float8E8M0FNU else values[-2]))


def ties(dtype, rng, limit):
    table = sizes(dtype)
    middles = (table[1:] + table[:-1]) / 2
    return middles if len(middles) <= limit else np.concatenate([middles[:4], middles[-4:], rng.choice(middles, limit)])


def samples(dtype, rng, limit):
    numpy = dtype.numpy_dtype
    if dtype is fx.Boolean:
        return np.array([False, True])
    if dtype is fx.Int4:
        return np.arange(-8, 8).astype(numpy)
    if dtype.width <= 8 or (dtype.width == 16 and limit > 1000):
        return every_value(numpy) if dtype.is_float else np.arange(1 << dtype.width).astype(numpy)
    edges = np.concatenate([*(ties(narrow, rng, limit) for narrow in NARROW), 2.0 ** np.arange(66)])
    if dtype.is_float:
        parts = [special_values(numpy), with_neighbours(edges.astype(numpy)), rng.normal(0, 99, 200).astype(numpy)]
        return np.concatenate([*parts, random_bits(rng, numpy, 4 * limit)])
    # Ties for every precision, at every size.
    whole = [int(edge) for edge in edges if edge >= 1] + [
        (1 << k) + (1 << k - p) for p in (8, 24, 53) for k in range(p, 64)
    ]
    near = [sign * (number + step) % 2**64 for number in whole for step in (-1, 0, 1) for sign in (1, -1)]
    return np.concatenate([np.unique(np.array(near, np.uint64).astype(numpy)), random_bits(rng, numpy, limit)])


def exactly(x):
    return x.astype(np.longdouble) if x.itemsize == 8 else x.astype(np.float64).astype(np.longdouble)


def to_narrow(x, dest, mode="to_nearest_even"):
    """Picks a neighbour in the table. ml_dtypes then has only overflow and the special values to encode."""
    table, size = sizes(dest).astype(np.longdouble), np.abs(x)
    index = np.clip(np.searchsorted(table, size, "right") - 1, 0, len(table) - 2)
    below, above = table[index], table[index + 1]
    odd = True if dest is fx.Float8E8M0FNU else index % 2 == 1
    up = {
        "to_nearest_even": (2 * size > below + above) | (2 * size == below + above) & odd,
        "to_nearest_away": 2 * size >= below + above,
        "toward_zero": False,
        "upward": (x > 0) & (size > below),
        "downward": (x < 0) & (size > below),
    }[mode]
    rounded = np.where(np.isfinite(x) & (x != 0), np.copysign(np.where(up, above, below), x), x)
    return rounded.astype(np.float32).astype(dest.numpy_dtype)


def reference(x, source, dest):
    if dest is fx.Boolean:
        return exactly(x) != 0
    if dest.is_float:
        return to_narrow(exactly(x), dest) if dest in NARROW else exactly(x).astype(dest.numpy_dtype)
    if not source.is_float:
        return x.astype(np.int64).astype(dest.numpy_dtype)
    info = ml_dtypes.iinfo(dest.numpy_dtype)
    inside = np.clip(np.where(x != x, 0, exactly(x)), np.longdouble(info.min), np.longdouble(info.max))
    return inside.astype(np.int64 if dest.signed else np.uint64).astype(dest.numpy_dtype)


def comparable(x, expected, dest):
    """A format without NaN makes a zero of one, whose sign follows the NaN's and so is not promised."""
    keep = (x == x) if dest.is_float and dest.width < 8 else np.ones(len(x), bool)
    return x[keep], expected[keep]


@pytest.mark.parametrize("source", TYPES)
def test_every_pair_of_types(target, source):
    x = samples(source, np.random.default_rng(0), 1 << 15 if on_gpu(target) else 64)
    cases = {dest: comparable(x, reference(x, source, dest), dest) for dest in TYPES}
    width = {"gfx1100": None, "gfx942": 2}.get(target, 4)
    results = run_all([(lambda x, dest=dest: x.to(dest), x) for dest, (x, _) in cases.items()], width)
    for got, (dest, (x, expected)) in zip(results, cases.items(), strict=True):
        assert_same(got, expected, x, what=f"{source} to {dest}")


@pytest.mark.parametrize("source", TYPES)
def test_static_scalars_convert_as_run_time_ones_do(source):
    rng = np.random.default_rng(1)
    x = samples(source, rng, 16)
    x = np.concatenate([x[:20], rng.choice(x, 150)])
    for dest in TYPES:
        kept, expected = comparable(x, reference(x, source, dest), dest)
        folded = [source(value).to(dest).value for value in kept.tolist()]
        assert_same(np.array(folded, dest.numpy_dtype), expected, kept, what=f"{source} to {dest}")


@pytest.mark.parametrize("width", [None, 3, 8])
def test_small_floats_have_the_bits_of_ml_dtypes(target, width):
    x = samples(fx.Float32, np.random.default_rng(2), 256)
    # Releases of ml_dtypes differ on E8M0 just above its smallest value; the test of every pair covers that range.
    x = x[~np.isnan(x) & ~((x > 2.0**-127) & (x < 1.5 * 2.0**-127))]
    codes = [every_value(dtype.numpy_dtype) for dtype in SMALL]
    jobs = [(lambda x, dest=dest: x.to(dest), x) for dest in SMALL] + [(lambda x: x.to(fx.Float32), c) for c in codes]
    results = run_all(jobs, width)
    for dest, got in zip(SMALL, results, strict=False):
        np.testing.assert_array_equal(got.view(np.uint8), x.astype(dest.numpy_dtype).view(np.uint8), str(dest))
    for code, got in zip(codes, results[len(SMALL) :], strict=True):
        assert_same(got, code.astype(np.float32), code)


@pytest.mark.parametrize("source", [fx.Float32, fx.Float64, fx.Float16, fx.BFloat16])
def test_rounding_modes(target, source):
    x = samples(source, np.random.default_rng(3), 16)
    dests = [fx.Float16, fx.BFloat16, fx.Float8E4M3FN, fx.Float8E5M2, fx.Float8E4M3FNUZ, fx.Float8E8M0FNU]
    cases = [(dest, mode) for dest in dests for mode in fx.RoundingMode]
    results = run_all([(lambda x, d=dest, m=mode: x.to(d, rounding_mode=m), x) for dest, mode in cases], width=2)
    for got, (dest, mode) in zip(results, cases, strict=True):
        assert_same(got, to_narrow(exactly(x), dest, mode.name), x, what=f"{dest} {mode.name}")


def test_directed_rounding_to_float32(target):
    x = samples(fx.Float64, np.random.default_rng(4), 64)
    modes = [fx.RoundingMode.downward, fx.RoundingMode.upward]
    down, up = run_all([(lambda x, mode=mode: x.to(fx.Float32, rounding_mode=mode), x) for mode in modes])
    nearest = x.astype(np.float32)
    assert_same(down, np.where(nearest > x, np.nextafter(nearest, -np.inf), nearest), x)
    assert_same(up, np.where(nearest < x, np.nextafter(nearest, np.inf), nearest), x)


@pytest.mark.parametrize("wide", [fx.Int128, fx.Uint128])
def test_128_bit_integers(target, wide):
    rng = np.random.default_rng(5)
    high = random_bits(rng, np.int64, 256) >> rng.integers(0, 64, 256)
    low = random_bits(rng, np.uint64, 256)
    numbers = [wide((int(h) << 64) + int(n)).value for h, n in zip(high, low, strict=True)]
    x = np.concatenate([special_values(np.float64), np.ldexp(rng.normal(size=236), rng.integers(0, 135, 236))])
    bounds = (-(2**127), 2**127 - 1) if wide.signed else (0, 2**128 - 1)
    whole = [0 if math.isnan(value) else int(min(max(value, bounds[0]), bounds[1])) for value in x.tolist()]
    floats, upper, lower = run_all(
        [
            (lambda high, low: (high.to(wide) << 64 | low.to(wide)).to(fx.Float64), high, low),
            (lambda x: (x.to(wide) >> 64).to(fx.Uint64), x),
            (lambda x: x.to(wide).to(fx.Uint64), x),
        ]
    )
    assert floats.tolist() == list(map(float, numbers))
    assert [int(h) << 64 | int(n) for h, n in zip(upper, lower, strict=True)] == [value % 2**128 for value in whole]


def test_a_bad_rounding_mode_is_named(target):
    with pytest.raises(ArgumentError, match="rounding_mode: 'sideways'"):
        run(lambda x: x.to(fx.Float16, rounding_mode="sideways"), np.ones(4, np.float32))
