"""The functions that have one right answer, and what callers may count on from the others."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.dsl.numeric import as_numeric
from flydsl.errors import ArgumentError, TraceError
from tests.support.elementwise import (
    assert_same,
    random_bits,
    run,
    run_all,
    special_values,
    ulp_errors,
    with_neighbours,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def round_away(x):
    return np.copysign(np.floor(np.abs(x)) + (np.abs(x) % 1 >= 0.5), x)


def check(cases, width):
    """Each case is (function, expected, *operands); it has to hold at run time, and folded for a sample."""
    results = run_all([(function, *operands) for function, _, *operands in cases], width)
    for got, (function, expected, *operands) in zip(results, cases, strict=True):
        assert_same(got, expected, *operands, what=function.__name__)
        sample = [x[:: len(expected) // 50 + 1] for x in (expected, *operands)]
        folded = [function(*map(as_numeric, row)).value for row in zip(*sample[1:], strict=True)]
        assert_same(np.array(folded, expected.dtype), *sample, what=f"folded {function.__name__}")


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_functions(target, dtype):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    halves = with_neighbours(np.array([0.5, 1.5, 2.5, 2.0**info.nmant - 0.5, 2.0**info.nmant]).astype(dtype))
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2)), dtype)
    x, y, z = (
        np.concatenate([first, halves, random_bits(rng, dtype, 300), rng.normal(0, 9, 300).astype(dtype)])
        for first in (pairs[:, 0], pairs[:, 1], pairs[::-1, 1])
    )
    a, b, c = (operand.astype(np.float64) for operand in (x, y, z))
    floats = {fx.floor: np.floor, fx.ceil: np.ceil, fx.trunc: np.trunc, fx.round: round_away, fx.roundeven: np.rint}
    tests = {fx.isnan: np.isnan, fx.isinf: np.isinf, fx.isfinite: np.isfinite, fx.signbit: np.signbit}
    cases = [(function, reference(a).astype(dtype), x) for function, reference in floats.items()]
    cases += [(function, reference(a), x) for function, reference in tests.items()]
    cases += [
        (fx.absf, np.abs(x), x),
        (fx.isnormal, np.isfinite(a) & (np.abs(a) >= float(info.smallest_normal)), x),
        (fx.copysign, np.copysign(a, b).astype(dtype), x, y),
        (fx.fmod, np.fmod(a, b).astype(dtype), x, y),
    ]
    ordered = (a != 0) & (b != 0) & (c != 0)  # NumPy does not order the two zeros
    cases.append((fx.clampf, *(v[ordered] for v in (np.minimum(np.maximum(a, b), c).astype(dtype), x, y, z))))
    check(cases, width=None if target == "gfx1100" else 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_keeps_the_low_half_of_the_product(target, dtype):
    a, b = np.random.default_rng(1).normal(size=(2, 200)).astype(dtype)
    lost = [Fraction(float(x)) * Fraction(float(y)) - Fraction(float(x * y)) for x, y in zip(a, b, strict=True)]
    check([(fx.fma, np.array(list(map(float, lost)), dtype), a, b, -(a * b))], width=2)


def test_quotient_is_exact_when_it_can_be(target):
    rng, count = np.random.default_rng(2), 8192
    bits = rng.integers(1, 24, count)
    b = np.ldexp(rng.integers(1, 1 << bits) * rng.choice([-1.0, 1.0], count), rng.integers(-149, 105, count))
    q = np.ldexp(rng.integers(1, 1 << 24 - bits).astype(np.float64), rng.integers(-149, 105, count))
    q[:1000] = 1
    keep = (q * b).astype(np.float32) == q * b
    a, b, q = (x[keep].astype(np.float32) for x in (q * b, b, q))
    assert keep.sum() > 4000
    assert_same(run(fx.quotient, a, b), q, a, b)


def test_quotient_by_one_scalar_gives_the_same_bits(target):
    rng = np.random.default_rng(3)
    a = np.concatenate([np.tile(special_values(np.float32), 20), random_bits(rng, np.float32, 4000)])
    b = np.concatenate([np.repeat(special_values(np.float32), 20), np.repeat(random_bits(rng, np.float32, 1000), 4)])
    shared, separate = run_all([(lambda a, b: fx.quotient(a, b[0]), a, b), (fx.quotient, a, b)], width=4)
    assert_same(shared, separate, a, b)
    assert ulp_errors(shared, a.astype(np.float64) / b).max() <= 1.5


def test_quotient_with_a_constant(target):
    rng = np.random.default_rng(4)
    x = np.concatenate([special_values(np.float32), random_bits(rng, np.float32, 1000)])
    constants = [float(np.float32(c)) for c in (3, -7, 0.1, 4096, 1, 0, -0.0, math.inf, 1e-42, 3e38, math.nan)]
    jobs = [(lambda x, c=c: fx.quotient(x, c), x) for c in constants]
    jobs += [(lambda x, c=c: fx.quotient(c, x), x) for c in constants]
    exact = [x.astype(np.float64) / c for c in constants] + [c / x.astype(np.float64) for c in constants]
    for got, expected in zip(run_all(jobs, width=2), exact, strict=True):
        assert ulp_errors(got, expected).max() <= 1.5
    whole = np.arange(-500, 500, dtype=np.float32)
    assert_same(run(lambda x: fx.quotient(x, 49), whole * 49), whole)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_landmarks_are_exact(target, dtype):
    k = np.arange(-100, 100).astype(dtype)
    n = np.arange(1, 200).astype(dtype)
    zero, one = np.zeros(1, dtype), np.ones(1, dtype)
    cases = [
        (fx.exp, one, zero),
        (fx.log, zero, one),
        (fx.exp2, np.exp2(k), k),
        (fx.log2, k, np.exp2(k)),
        (fx.reciprocal, np.exp2(-k), np.exp2(k)),
        (fx.powf, np.exp2(k), np.full_like(k, 2), k),
        (fx.powf, n**3, n, np.full_like(n, 3)),
        (fx.cbrt, n, n**3),
        (fx.sqrt, n, n * n),
        (fx.tanh, one, one * 20),
        (fx.erf, one, one * 6),
    ]
    for got, (function, expected, *operands) in zip(run_all([(f, *x) for f, _, *x in cases]), cases, strict=True):
        assert_same(got, expected, *operands, what=function.__name__)


def test_operands_may_mix_scalars_vectors_and_types(target):
    rng = np.random.default_rng(5)
    x, y = rng.uniform(0.5, 2, 512).astype(np.float16), rng.uniform(0.5, 2, 512).astype(np.float32)
    first, n = np.repeat(y[::4], 4), rng.integers(-9, 9, 512, np.int32)
    cases = [
        (lambda x, y: fx.fma(x, y[0], 1), x * first + 1),
        (lambda x, y: fx.powf(y[0], x), first**x),
        (lambda x, y: fx.atan2(1.0, x), np.arctan2(np.float32(1), x)),
        (lambda x, y: fx.quotient(y[0], x), first / x),
        (lambda x, y: fx.sincos(y)[0] - 2 * fx.sincos(y)[1], np.sin(y) - 2 * np.cos(y)),
    ]
    *results, root = run_all([*((function, x, y) for function, _ in cases), (fx.sqrt, n * n)], width=4)
    for got, expected in zip([*results, root], [*(expected for _, expected in cases), np.abs(n)], strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6)


def test_fpowi(target):
    x = np.array([-1, -1, -0.0, -2, 3, 1 + 2**-23, np.nan, -np.inf, 0.7], np.float32)
    n = np.array([2**31 - 1, 2**30, -3, 5, -2, 2**28 + 1, 0, 3, 40], np.int32)
    got, cubes = run_all([(fx.fpowi, x, n), (lambda x: fx.fpowi(x, -3), x)], width=2)
    assert ulp_errors(got, x.astype(np.float64) ** n).max() <= 1.5
    assert ulp_errors(cubes, x.astype(np.float64) ** -3).max() <= 1.5


def test_afn_allows_the_bare_instructions(target):
    x = np.random.default_rng(6).uniform(0.1, 9, 256).astype(np.float32)
    references = {"exp": np.exp, "log": np.log, "log2": np.log2, "log10": np.log10, "sqrt": np.sqrt}
    references |= {"rsqrt": lambda x: x**-0.5, "reciprocal": np.reciprocal}
    jobs = [(lambda x, name=name: getattr(fx, name)(x, fastmath="afn"), x) for name in references]
    *results, ratio = run_all([*jobs, (lambda a, b: fx.quotient(a, b, fastmath="fast"), x, x[::-1].copy())])
    for got, reference in zip(results, references.values(), strict=True):
        np.testing.assert_allclose(got, reference(x.astype(np.float64)), rtol=2e-6, atol=5e-7)
    np.testing.assert_allclose(ratio, x / x[::-1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64])
def test_integer_functions(target, dtype):
    rng, info = np.random.default_rng(7), np.iinfo(dtype)
    x = np.concatenate(
        [np.array([0, 1, info.min, info.max, -1 if info.min else 2] * 8, dtype), random_bits(rng, dtype, 88)]
    )
    n = np.concatenate([np.repeat(np.array([0, 1, 2, 3, 4, -1, -2, -3]).astype(dtype), 5), random_bits(rng, dtype, 88)])
    texts = [f"{int(value) % 2**info.bits:0{info.bits}b}" for value in x]

    def wrapped(values):
        return np.array([value % 2**info.bits for value in values], np.uint64).astype(dtype)

    def power(base, exp):
        return pow(base, abs(exp), 2**info.bits) if exp >= 0 or abs(base) == 1 else 0

    cases = [
        (fx.absi, np.abs(x), x),
        (fx.ctpop, wrapped(text.count("1") for text in texts), x),
        (fx.ctlz, wrapped(info.bits - len(text.lstrip("0")) for text in texts), x),
        (fx.cttz, wrapped(info.bits - len(text.rstrip("0")) for text in texts), x),
        (fx.ipowi, wrapped(map(power, x.tolist(), n.tolist())), x, n),
        (lambda x: fx.ipowi(x, x.dtype(5)), x**5, x),
    ]
    check(cases, width=None if target == "gfx1100" else 4)


def test_a_launcher_may_compute_a_scale_on_the_host(target):
    @flyc.kernel
    def store(out: fx.Tensor, value: fx.Float32):
        out[0] = value

    @flyc.jit
    def launch(out: fx.Tensor, depth: fx.Int32):
        store(out, fx.quotient(fx.rsqrt(depth), fx.floor(fx.sqrt(depth + 1)))).launch(grid=1, block=1)

    out = np.full(1, np.nan, np.float32)
    launch(out, 64)
    assert out[0] == 1 / 64


def test_bad_operands_are_named():
    with pytest.raises(ArgumentError, match=r"test_exact.py.*x: expected a scalar, got 'one'"):
        fx.exp("one")
    with pytest.raises(ArgumentError, match="x: expected an integer, got Float32"):
        fx.ctpop(1.0)
    with pytest.raises(ArgumentError, match="exp: fpowi takes an integer"):
        fx.fpowi(2.0, 0.5)
    with pytest.raises(TraceError, match="storage type"):
        fx.sqrt(fx.Float8E5M2(4.0))
    with pytest.raises(ArgumentError, match="fastmath: 'quick'"):
        fx.exp(1.0, fastmath="quick")
