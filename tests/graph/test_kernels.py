"""Graph functions run as kernels, against the reference evaluator."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import ArgumentError, TargetError, dtypes
from flydsl.graph.ir.rounding import cast_array, is_narrow
from tests.graph.test_shapes import CASES, INDEX, X

SPECIALS = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7, 8, 31, 64, 127, -128, 300, 7e4, -3e9, np.inf, -np.inf, np.nan]
EXACT_UNARY = "negative abs sign square floor ceil trunc round isnan isinf isfinite signbit logical_not"
EXACT_BINARY = "add subtract multiply maximum minimum equal not_equal less less_equal greater greater_equal"
INTEGER_BINARY = """floor_divide remainder trunc_divide fmod pow bitwise_and bitwise_or bitwise_xor bitwise_left_shift
bitwise_right_shift"""
ROUNDED_UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh erf erfc sigmoid softplus"""
ROUNDED_BINARY = "divide pow atan2 copysign fmod remainder hypot logaddexp"


def values(dtype):
    numbers = np.concatenate([SPECIALS, np.random.default_rng(0).standard_normal(13) * 3])
    return cast_array(numbers, dtypes.float64, dtype)


def assert_matches(function, *arrays, ulps=0):
    """`function` returns a dict, so that a failure names the result."""
    compiled = fg.jit(function)
    results = compiled(*arrays)
    for name, expected in compiled.reference(*arrays).items():
        result, dtype = results[name], dtypes.as_dtype(expected.dtype)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), name
        if not dtype.is_float:
            np.testing.assert_array_equal(result, expected, err_msg=name)
            continue
        rtol = ulps and (2.0**-7 if is_narrow(dtype) else ulps * np.finfo(dtype.numpy).eps)
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, 1e-37, err_msg=name)


def applied(unary, binary):
    def function(x):
        results = {name: getattr(fg, name)(x) for name in unary.split()}
        return results | {name: getattr(fg, name)(x[:, None], x) for name in binary.split()}

    return function


@pytest.mark.parametrize("dtype", [fg.int8, fg.uint16, fg.int64, fg.bfloat16, fg.float32, fg.float64], ids=str)
def test_exact_functions(dtype, target):
    binary = EXACT_BINARY if dtype.is_float else f"{EXACT_BINARY} {INTEGER_BINARY}"
    assert_matches(applied(EXACT_UNARY, binary), values(dtype))


def test_rounded_functions(target):
    assert_matches(applied(ROUNDED_UNARY, ROUNDED_BINARY), values(fg.float32).clip(-64, np.inf), ulps=64)


def test_functions_of_bools(target):
    assert_matches(applied("logical_not abs", "add multiply less equal bitwise_xor"), values(fg.bool))


@pytest.mark.parametrize("source", [fg.bool, fg.uint8, fg.int64, fg.float8_e4m3fn, fg.float16, fg.float32], ids=str)
def test_casts(source, target):
    assert_matches(lambda x: {name: x.to(name) for name in dtypes.BY_NAME}, values(source))


def test_shapes(target):
    assert_matches(
        lambda x, i: {name: case(fg, x, i) for name, case in CASES.items() if name != "long concat"}, X, INDEX
    )


@pytest.mark.parametrize("dtype", [fg.bool, fg.int8, fg.bfloat16], ids=str)
def test_reductions(dtype, target):
    def function(x):
        results = {name: getattr(fg, name)(x, axis=1) for name in ("sum", "max", "any", "argmax")}
        return results | {name: getattr(fg, name)(x, axis=0) for name in ("min", "all", "argmin")}

    x = np.random.default_rng(0).choice(
        [0, 0, 1, -2, 3, -np.inf, np.nan], (5, 67), p=[0.3, 0.3, 0.2, 0.1, 0.08, 0.01, 0.01]
    )
    assert_matches(function, cast_array(x, dtypes.float64, dtype))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_combiner_that_does_not_commute(axis, target):
    def function(a, b):
        scale, offset = fg.reduce((a | 1, b), lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1, 0), axis)
        return {"scale": scale, "offset": offset}

    assert_matches(function, *np.random.default_rng(0).integers(-99, 99, (2, 37, 300), np.int32))


def test_scans(target):
    def function(x, starts):
        results = {"sum": fg.cumulative_sum(x, 1), "product": fg.cumulative_prod(x | 1, 0)}
        results["max"], results["where"] = fg.cummax(x, 1, return_indices=True)
        results["segments"] = fg.segmented_scan(x, starts, lambda a, b: a, 1, reverse=True)
        return results | {
            "recurrence": fg.linear_recurrence(x | 1, x, 0),
            "before": fg.scan(x, fg.add, 1, exclusive=True),
        }

    x = np.random.default_rng(0).integers(-99, 99, (7, 150), np.int32)
    assert_matches(function, x, x > 80)


def test_products(target):
    def function(x, w):
        results = {"matmul": x @ w[0].mT, "einsum": fg.einsum("bij,cik->kb", x, w)}
        return results | {"conv": fg.conv(x, w[:, :, :3], padding=1, stride=2), "pool": fg.max_pool(x, 3, padding=1)}

    # Small integers, whose sums are exact in any order.
    assert_matches(function, *np.random.default_rng(0).integers(-3, 4, (2, 3, 5, 19)).astype(np.float32))


def test_scatters_and_loops(target):
    def function(x, i):
        results = {"set": x.at[1:, ::-2].set(x[1:, :3] * 2), "add": x.at[i].add(x[0]), "max": x.at[:, i].max(0.5)}
        results["repeatable"] = x.at[i].add(x[:3], repeatable=True)
        results["gradient"] = fg.grad(lambda y: fg.sum(y[i] * x[0]))(x)
        return results | {"loop": fg.iterate(lambda v: v * 2 + x[0], x, max_steps=6, until=lambda v: abs(v) > 20)}

    assert_matches(function, np.round(X * 8) / 4, INDEX)


def test_writing_in_place(target):
    cache, new = np.zeros((2, 9, 8), np.float32), np.ones((2, 2, 8), np.float32)
    append = fg.jit(lambda cache, new, at: cache.at[:, at + fg.arange(2)].set(new), donate="cache")
    assert append(cache, new, np.int32(5)) is cache
    assert cache.sum((0, 2)).tolist() == [0, 0, 0, 0, 0, 16, 16, 0, 0]
    square, other = X[0, :, :5].copy(), np.full((5, 5), np.nan, np.float32)
    fg.jit(lambda x: (x.T + 1, -x))(square, out=(square, other))
    np.testing.assert_array_equal([square, other], [X[0, :, :5].T + 1, -X[0, :, :5]])


def test_each_target_compiles_only_its_own_way(target):
    def ways(x):  # they differ, so that the result shows which one ran
        return fg.per_target(x * 2, sm_90=fg.cumulative_sum(x, axis=0), gfx1100=-x)

    x = np.arange(5, dtype=np.float32)
    program = fg.jit(ways).compile(x)
    np.testing.assert_array_equal(program(x), {"sm_90": x.cumsum(), "gfx1100": -x}.get(target, x * 2))
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(fg.jit(ways).reference(x), x * 2)
    assert (fg.jit(fg.grad(lambda x: fg.sum(ways(x))))(x) == 2).all()
    with pytest.raises(ArgumentError, match=r"sm_90: expected float32\[5\], as the default is"):
        fg.jit(lambda x: fg.per_target(x, sm_90=x[1:])).trace(x)
    with pytest.raises(TargetError, match="'sm90' is not a known target"):
        fg.jit(lambda x: fg.per_target(x, sm90=x)).trace(x)
