"""Every function against a wider reference. `pytest -s` prints the worst error seen for each."""

import itertools
import math
import re
from pathlib import Path

import ml_dtypes
import mpmath
import numpy as np
import pytest

import flydsl.expr as fx
import flydsl.isa.math
from flydsl.dsl.math.bounds import NARROW_ULP_BOUND, ULP_BOUNDS
from tests.support.elementwise import (
    every_value,
    random_bits,
    run_all,
    special_values,
    ulp_errors,
    with_neighbours,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "float64": np.float64}


def error_function(name):
    """NumPy has none. Python's is enough to judge float32, and mpmath judges float64."""

    def precise(x):
        if not 1e-300 < abs(x) < 28:
            return x * 2 / np.sqrt(4 * np.arctan(np.longdouble(1))) if name == "erf" and abs(x) < 1 else rough(x)
        with mpmath.workprec(80):
            return np.longdouble(mpmath.nstr(getattr(mpmath, name)(float(x)), 24))

    rough = getattr(math, name)
    return lambda x: np.array(list(map(rough if x.dtype == np.float64 else precise, x)), x.dtype)


UNARY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("reciprocal", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": error_function("erf"),
    "erfc": error_function("erfc"),
}
BINARY = {"quotient": np.divide, "powf": np.power, "atan2": np.arctan2}


def unary_samples(rng, dtype, count):
    info = ml_dtypes.finfo(dtype)
    if info.bits == 16:
        return (
            every_value(dtype) if count >= 1 << 16 else np.append(special_values(dtype), random_bits(rng, dtype, count))
        )
    edges = [
        0.7,
        0.5,
        1,
        2**15,
        2**40,
        math.sqrt(0.5),
        math.sqrt(2),
        math.log(info.max),
        math.log(info.max) + math.log(2),
    ]
    edges += [math.log(info.smallest_normal), info.maxexp, 2.0**info.nmant, info.smallest_normal]
    # The floats that come closest to a multiple of pi/2.
    edges += [16367173 * 2.0**72, 252.89820861816406] + [6381956970095103 * 2.0**797] * (info.bits == 64)
    part = count // 8
    sign = rng.choice([-1, 1], part)
    ranges = [
        rng.uniform(-1, 1, 2 * part),
        rng.uniform(-6, 6, part),
        sign * 2 ** rng.uniform(-12, 17, part),
        rng.uniform(-1.2, 1.2, part) * math.log(info.max),
        sign * (1 + rng.choice([-1, 1], part) * 2 ** rng.uniform(-info.nmant, 0, part)),
        np.rint(2 ** rng.uniform(0, info.nmant, part)) * (math.pi / 2),
    ]
    fixed = [special_values(dtype), with_neighbours(np.abs(edges).astype(dtype))]
    return np.concatenate([*fixed, random_bits(rng, dtype, part), *(x.astype(dtype) for x in ranges)])


def binary_samples(rng, name, dtype, count):
    a, b = (rng.permutation(unary_samples(rng, dtype, count)) for _ in range(2))
    if name == "powf":  # spread the results over the whole range
        spread = rng.uniform(-1.1, 1.1, len(a)) * ml_dtypes.finfo(dtype).maxexp / np.log2(np.abs(a.astype(np.float64)))
        b = np.where(rng.random(len(a)) < 0.2, b, np.where(a < 0, np.rint(spread), spread).astype(dtype))
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2)), dtype)
    return np.concatenate([pairs[:, 0], a]), np.concatenate([pairs[:, 1], b])


def integer_powers(rng, dtype, count):
    base, exponent = binary_samples(rng, "powf", dtype, count)
    return base, np.nan_to_num(exponent.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(np.int32)


# These have the bounds of another function.
RELATIVES = {
    "sincos[0]": ("sin", lambda x: fx.sincos(x)[0]),
    "sincos[1]": ("cos", lambda x: fx.sincos(x)[1]),
    "fpowi": ("powf", fx.fpowi),
}


def check_bounds(dtype, count, seed, width, relatives=False):
    """Runs every function in one launch, and returns the operands of each."""
    rng = np.random.default_rng(seed)
    operands = dict.fromkeys(UNARY, (unary_samples(rng, dtype, count),))
    if dtype == np.float64:
        operands |= dict.fromkeys(("erf", "erfc"), (unary_samples(rng, dtype, min(count // 8, 4096)),))
    operands |= {name: binary_samples(rng, name, dtype, count) for name in BINARY}
    if relatives:
        operands |= dict.fromkeys(RELATIVES, operands["sin"]) | {"fpowi": integer_powers(rng, dtype, count)}
    jobs = {name: RELATIVES.get(name) or (name, getattr(fx, name)) for name in operands}
    results = run_all([(jobs[name][1], *arrays) for name, arrays in operands.items()], width)
    failures, wide = [], np.longdouble if dtype == np.float64 else np.float64
    for (name, arrays), got in zip(operands.items(), results, strict=True):
        assert got.dtype == dtype
        bound, reference = ULP_BOUNDS[jobs[name][0]], (UNARY | BINARY)[jobs[name][0]]
        # Multiplying quietens signalling NaNs, which C's pow treats differently.
        exact = reference(*(x.astype(np.float64).astype(wide) * 1 for x in arrays))
        errors = ulp_errors(got, exact, bound.flushes and dtype != np.float64)
        worst = errors.argmax()
        line = f"{np.dtype(dtype)} {name}: {errors[worst]:.3f} ULP at {[float(x[worst]) for x in arrays]}"
        print(line)
        slack = 0.005 if dtype == np.float64 else 1e-6  # the reference's own error
        if errors[worst] > {np.float32: bound.float32, np.float64: bound.float64}.get(dtype, NARROW_ULP_BOUND) + slack:
            failures.append(f"{line}, where it gave {got[worst]}, not {exact[worst]}")
    assert not failures, "\n".join(failures)
    return operands


@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_are_within_the_bounds(target, dtype):
    scalars = target == "gfx1100"
    check_bounds(DTYPES[dtype], 1 << 12, seed=sum(target.encode()), width=None if scalars else 2, relatives=scalars)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bounds_on_the_hardware(device, dtype):
    """Every 16-bit operand, and a million float32 ones."""
    count = 1 << 20 if dtype == "float32" else 1 << 16
    operands = check_bounds(DTYPES[dtype], count, seed=0, width=2, relatives=True)
    if "16" in dtype:
        assert all(len(np.unique(arrays[0].view(np.uint16))) == 1 << 16 for arrays in operands.values())


def test_an_instruction_that_errs_too_much_is_noticed(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.setattr(flydsl.isa.math, "rounded", lambda name, exact: (exact * (1 + 2**-21)).astype(np.float32))
    with pytest.raises(AssertionError, match=r"float32 exp2: [4-8]\.\d+ ULP"):
        check_bounds(np.float32, 64, seed=0, width=None)


@pytest.mark.parametrize("direction", [-1, 1])
def test_the_bounds_hold_for_the_worst_hardware_that_the_manuals_allow(monkeypatch, direction):
    calls = []

    def worst(name, exact):
        calls.append(name)
        allowed = flydsl.isa.math.ULP_ERRORS[name] * np.ldexp(1.0, np.frexp(exact)[1] - 24)
        limit = np.abs(exact) + direction * allowed
        size = limit.astype(np.float32)
        size = np.where(direction * (size - limit) > 0, np.nextafter(size, np.float32(-direction * np.inf)), size)
        ordinary = np.isfinite(exact) & (np.abs(exact) > 2.0**-125) & (np.abs(exact) < 2.0**127)
        return np.where(ordinary, np.copysign(size, exact), exact).astype(np.float32)

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.setattr(flydsl.isa.math, "rounded", worst)
    check_bounds(np.float32, 1 << 15, seed=2 + direction, width=None)
    assert set(calls) == set(flydsl.isa.math.ULP_ERRORS)


@pytest.mark.parametrize("dtype", [fx.Float16, fx.Float32, fx.Float64])
def test_static_scalars_fold_within_the_bounds(dtype):
    rng = np.random.default_rng(5)
    wide = np.longdouble if dtype is fx.Float64 else np.float64
    for name, reference in (UNARY | BINARY).items():
        numpy = dtype.numpy_dtype.type
        arrays = binary_samples(rng, name, numpy, 16) if name in BINARY else [unary_samples(rng, numpy, 16)]
        results = [getattr(fx, name)(*(dtype(float(x)) for x in row)) for row in zip(*arrays, strict=True)]
        assert all(result.is_static() and result.dtype is dtype for result in results)
        got = np.array([result.value for result in results], numpy)
        errors = ulp_errors(got, reference(*(x.astype(wide) * 1 for x in arrays)))
        assert errors.max() <= (4 if dtype is fx.Float64 else 0.501), name


def test_the_manual_states_each_bound():
    manual = (Path(__file__).parents[3] / "docs" / "numerics.md").read_text()
    stated = {
        name: (float(single), float(double))
        for names, single, double in re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|", manual, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert stated == {name: bound[:2] for name, bound in ULP_BOUNDS.items()}
    assert set(ULP_BOUNDS) == {*UNARY, *BINARY}
    assert str(NARROW_ULP_BOUND) in manual
