"""Scalar types, promotion, and agreement between folded arithmetic, run-time arithmetic and NumPy."""

import math
import operator
import subprocess
import sys

import numpy as np
import pytest

import flydsl.expr as fx
from flydsl import ArgumentError, TraceError
from tests.support.one_kernel import compiled, run, traced
from tests.support.targets import ISAS

COUNT = 64
INTEGERS = [fx.Int8, fx.Uint8, fx.Int16, fx.Uint16, fx.Int32, fx.Uint32, fx.Int64, fx.Uint64]
FLOATS = [fx.Float16, fx.BFloat16, fx.Float32, fx.Float64]


def _truncdiv(a, b):
    return (a - np.fmod(a, b)) // b


COMMON = {  # each with NumPy's form, where that is not the same function
    operator.add: None,
    operator.sub: None,
    operator.mul: None,
    operator.floordiv: None,
    operator.mod: None,
    fx.truncrem: np.fmod,
    fx.max: np.maximum,
    fx.min: np.minimum,
    **dict.fromkeys([operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]),
    lambda a, b: -a: None,
    lambda a, b: abs(a): None,
    lambda a, b: a.select(+a, b): lambda a, b: np.where(a != 0, a, b),
}
INTEGER_OPERATORS = {
    **COMMON,
    **dict.fromkeys([operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]),
    lambda a, b: ~a: None,
    fx.truncdiv: _truncdiv,
    fx.ceildiv: lambda a, b: a // b + (a % b != 0).astype(a.dtype),
}
FLOAT_OPERATORS = {**COMMON, operator.truediv: None, fx.maxnumf: np.fmax, fx.minnumf: np.fmin}


def operators(dtype):
    return FLOAT_OPERATORS if dtype.is_float else INTEGER_OPERATORS


def operands(dtype, seed):
    """Pairs of edge values, then small numbers, then the whole range."""
    rng, numpy = np.random.default_rng(seed), dtype.numpy_dtype
    if dtype.is_float:
        edges = [
            (math.nan, 1),
            (1, math.nan),
            (math.inf, 2),
            (-3, math.inf),
            (5, 0),
            (0, 0),
            (-7, 3),
            (-6, 3),
            (1, 0.1),
        ]
        rest = rng.standard_normal((COUNT - len(edges), 2)) * 2.0 ** rng.integers(-3, 6, (COUNT - len(edges), 2))
        return np.concatenate([edges, rest]).astype(numpy).T.copy()
    low, high = np.iinfo(numpy).min, np.iinfo(numpy).max
    edges = [(low, -1), (high, -1), (low, low), (low, high), (high, 1), (-7, 3), (7, -3), (5, 0), (-9, 4), (0, 7)]
    edges += [(-2, dtype.width), (-2, dtype.width - 1), (high, 8), (low, 5)]
    small = rng.integers(-20, 20, (25, 2)).tolist()
    wrapped = np.array([[int(n) % 2**64 for n in pair] for pair in edges + small], np.uint64).astype(numpy)
    return np.concatenate([wrapped, rng.integers(low, high, (COUNT - len(wrapped), 2), numpy)]).T.copy()


def reference(dtype, a, b):
    working = np.float32 if dtype in (fx.Float16, fx.BFloat16) else a.dtype
    with np.errstate(all="ignore"):
        results = [(numpy or ours)(a.astype(working), b.astype(working)) for ours, numpy in operators(dtype).items()]
        return np.array([result.astype(a.dtype) for result in results])


def assert_same(actual, expected):
    if actual.dtype.kind not in "iu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_folded_arithmetic_matches_numpy(dtype):
    a, b = operands(dtype, 0)
    pairs = [(dtype(x), dtype(y)) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    folded = [[function(x, y).value for x, y in pairs] for function in operators(dtype)]
    assert_same(np.array(folded, a.dtype), reference(dtype, a, b))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_run_time_arithmetic_matches_numpy(dtype, target):
    def body(a, b, out):
        t = fx.thread_idx.x
        x, y = a[t], b[t]
        for k, function in enumerate(operators(dtype)):
            out[k, t] = function(x, y)

    a, b = operands(dtype, 0)
    out = np.full((len(operators(dtype)), COUNT), 99, a.dtype)
    run(body, a, b, out, block=COUNT)
    assert_same(out, reference(dtype, a, b))


@pytest.mark.parametrize("dtype", [fx.Int8, fx.Int32, fx.Uint32, fx.Int64])
def test_shortcuts_for_a_static_operand_change_nothing(dtype, target):
    constants = [dtype(n) for n in (0, 1, -1, 3, 8, -4, dtype.width, 1 << dtype.width - 1)]
    names = ("add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift")
    functions = {getattr(operator, name): None for name in names} | {fx.truncdiv: _truncdiv, fx.truncrem: np.fmod}
    cases = [(function, constant) for function in functions for constant in constants]

    def body(a, out):
        t = fx.thread_idx.x
        x = a[t]
        for k, (function, constant) in enumerate(cases):
            out[k, 0, t] = function(x, constant)
            out[k, 1, t] = function(constant, fx.full(2, x, dtype))[1]

    a, _ = operands(dtype, 1)
    out = np.full((len(cases), 2, COUNT), 99, a.dtype)
    run(body, a, out, block=COUNT)
    for result, (function, constant) in zip(out, cases, strict=True):
        numpy, b = functions[function] or function, np.full_like(a, constant.value)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result, [numpy(a, b), numpy(b, a)], f"{function.__name__}, {constant!r}")


@pytest.mark.parametrize("target", ISAS)
@pytest.mark.parametrize("dtypes", [(fx.Int8, fx.Uint32, fx.Int64), FLOATS], ids=["integers", "floats"])
def test_every_operator_compiles(dtypes, target):
    def body(*tensors):
        t = fx.thread_idx.x
        for x in tensors:
            pair = fx.Vector.from_elements([x[t], x[t + 1]])
            for k, function in enumerate(operators(x.dtype)):
                slow = function in (operator.floordiv, operator.mod, fx.truncrem, fx.truncdiv, fx.ceildiv)
                x[t + 64 * k] = function(*pair) if slow else function(pair, x[t + 2]).to(x.dtype).reduce("max")

    assert compiled(body, target, *(dtype.numpy_name for dtype in dtypes)).image


def test_zeros_keep_their_signs(target):
    functions = [operator.add, operator.sub, operator.mul, operator.mod, operator.floordiv]
    a, b = np.array([[-0.0, 0.0, -0.0, 6.0, -6.0, -1.0, 0.0], [0.0, -0.0, 2.0, -3.0, 3.0, -4.0, -2.0]], np.float32)

    def body(a, b, out):
        t = fx.thread_idx.x
        for k, function in enumerate(functions):
            out[t, k] = function(a[t], b[t])

    out = np.full((len(a), len(functions)), 99, np.float32)
    run(body, a, b, out, block=len(a))
    folded = [
        [function(fx.Float32(x), fx.Float32(y)).value for function in functions] for x, y in zip(a, b, strict=True)
    ]
    assert repr(out.tolist()) == repr(folded)
    assert repr([folded[3][3], fx.max(-0.0, 0.0).value, fx.min(0.0, -0.0).value]) == "[-0.0, 0.0, -0.0]"


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_max_and_min_put_minus_zero_below_zero(target, dtype):
    def body(a, b, out):
        t = fx.thread_idx.x
        out[0, t], out[1, t] = fx.max(a[t], b[t]), fx.min(a[t], b[t])

    a, b = np.array([[-0.0, 0.0, -0.0, 0.0], [0.0, -0.0, -0.0, 0.0]], dtype)
    run(body, a, b, out := np.ones((2, 4), dtype), block=4)
    assert repr(out.tolist()) == "[[0.0, 0.0, -0.0, 0.0], [-0.0, -0.0, -0.0, 0.0]]"


def test_bfloat16_stays_packed_on_hopper():
    def body(x):
        pointer = fx.get_iter(x)
        a, b = pointer.load(fx.BFloat16x8), (pointer + 8).load(fx.BFloat16x8)
        pointer.store(fx.max(a * b + a, -b))

    ptx = compiled(body, "sm_90", "bfloat16").assembly
    assert all(ptx.count(f"{name}.bf16x2") == 4 for name in ("mul.rn", "add.rn", "max.NaN", "neg"))
    assert "f32" not in ptx


def test_identities_and_powers_of_two_need_no_division():
    def body(x):
        t = fx.thread_idx.x
        x[(t + 0) * 1 // 1 + t * 0] = t // 8 + t % 8

    text = traced(body, "gfx942", "int32").text
    assert not any(name in text for name in ("arith.div", "arith.rem", "arith.muli"))
    assert text.count("arith.addi") == 1


def test_division_and_powers(target):
    def body(a, out):
        t = fx.thread_idx.x
        x = a[t]
        results = [x / 4, *divmod(x, 3), *divmod(-7, x), x**3, 2 ** abs(x), (x * 0.5) ** 2, abs(x * 1.0) ** 3.0]
        for k, result in enumerate(results):
            out[t, k] = result

    a, out = np.array([-7, 3, 8], np.int32), np.full((3, 9), np.nan, np.float32)
    run(body, a, out, block=3)
    expected = [[x / 4, *divmod(x, 3), *divmod(-7, x), x**3, 2 ** abs(x), x * x / 4, abs(x) ** 3] for x in a.tolist()]
    np.testing.assert_allclose(out, expected, rtol=1e-5)
    assert (fx.Int32(-7) % 3, fx.Int32(-7) // 3, fx.Int32(-2) ** 5, fx.Int32(2) ** -1) == (2, -3, -32, 0)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (fx.Float16(1), 2.0, fx.Float32),
        (fx.Float16(1), 2, fx.Float32),
        (fx.Int8(1), 1, fx.Int32),
        (fx.Int8(1), 2**40, fx.Int64),
        (fx.Boolean(True), True, fx.Int32),
        (fx.Int8(1), fx.Int16(1), fx.Int16),
        (fx.Uint32(1), fx.Int32(1), fx.Uint32),
        (fx.Uint32(1), fx.Int64(1), fx.Int64),
        (fx.Uint64(1), fx.Int8(1), fx.Uint64),
        (fx.Float16(1), fx.BFloat16(1), fx.Float32),
        (fx.Float16(1), fx.Float64(1), fx.Float64),
        (fx.BFloat16(1), fx.Int16(1), fx.BFloat16),
        (fx.Float32(1), fx.Int64(1), fx.Float64),
        (fx.Int16(1), np.int8(1), fx.Int16),
    ],
)
def test_promotion(a, b, expected):
    assert type(a + b) is type(b + a) is expected


def test_result_types():
    assert [type(x) for x in (fx.Int8(1) / 2, fx.Int64(1) / 2, fx.Boolean(1) & True, fx.Int32(1) < 2.5)] == [
        fx.Float32,
        fx.Float64,
        fx.Boolean,
        fx.Boolean,
    ]
    assert (fx.Float64(1) * 0.1).value == 0.1
    assert type(fx.where(3, fx.Int8(1), 2.0)) is fx.Float32


def test_static_scalars_act_as_python_numbers():
    assert [10, 11, 12][fx.Int32(1)] == 11
    assert (int(fx.Float32(-2.9)), float(fx.Int8(200)), bool(fx.Int32(0))) == (-2, -56.0, False)
    assert (fx.Float32(-2.9).to(fx.Int32).value, fx.Uint8(240).to(fx.Int32).value) == (-2, 240)
    assert (repr(fx.Int32(3)), str(fx.Int32(3)), fx.Int32(3).is_static()) == ("Int32(3)", "?", True)
    assert {fx.Int32(3): "found"}[3] == "found"
    assert (fx.Int4(9).value, fx.Uint128(-1).value, (fx.Int128(1) << 100).value) == (-7, 2**128 - 1, 2**100)
    assert fx.Float32(1).bitcast(fx.Int32) == 0x3F800000
    assert fx.Uint16(0xC000).bitcast(fx.BFloat16) == -2
    assert [type(fx.as_numeric(x)) for x in (1, 1.0, True, 2**31)] == [fx.Int32, fx.Float32, fx.Boolean, fx.Int64]
    assert math.isnan(fx.max(1, [math.nan, [2]])) and math.isnan(fx.min(math.nan, 1.0))


def test_static_scalars_need_no_mlir():
    code = "import sys, flydsl.expr as fx; print((fx.Float16(1.5) * fx.Int32(3) // 2).value, 'mlir' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2.0 False\n"


@pytest.mark.parametrize(
    ("dtype", "bits_of_two"),
    [
        (fx.Float8E5M2, 0x40),
        (fx.Float8E5M2FNUZ, 0x44),
        (fx.Float8E4M3, 0x40),
        (fx.Float8E4M3FN, 0x40),
        (fx.Float8E4M3FNUZ, 0x48),
        (fx.Float8E4M3B11FNUZ, 0x60),
        (fx.Float8E8M0FNU, 0x80),
        (fx.Float6E2M3FN, 0x10),
        (fx.Float6E3M2FN, 0x10),
        (fx.Float4E2M1FN, 0x4),
    ],
)
def test_storage_types_hold_bits_and_refuse_arithmetic(dtype, bits_of_two):
    assert dtype.to_bits(dtype(2.01).value) == bits_of_two
    assert issubclass(dtype, fx.Float) and str(dtype.ir_type) == f"i{dtype.width}"
    with pytest.raises(TraceError, match="convert it first"):
        dtype(1) + dtype(1)


def test_class_attributes_and_ir_types():
    assert (fx.Uint16.width, fx.Uint16.log_width, fx.Uint16.signed, fx.Uint16.is_float) == (16, 4, False, False)
    assert isinstance(fx.Boolean, fx.NumericMeta) and isinstance(fx.Index(1), fx.Integer | fx.Numeric)
    names = ["f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "i128"]
    assert [str(getattr(fx.T, name)) for name in names] == names
    assert fx.T.f32 == fx.T.f32() == fx.Float32.ir_type and fx.T.index == fx.Index.ir_type
    assert fx.T.f32x4 == fx.T.vec(4, fx.T.f32) == fx.Float32x4.ir_type == fx.Vector.make_type((2, 2), fx.Float32)


def test_unsigned_values_and_bit_patterns_survive(target):
    def body(x, out):
        out[0] = x[0].to(fx.Int32)
        out[1] = fx.Int32(-1).bitcast(fx.Float32).bitcast(fx.Int32)
        out[2] = fx.Float32(-0.0).with_value(fx.Float32(-0.0).ir_value()).bitcast(fx.Int32)
        out[3] = fx.as_dsl_value(fx.as_ir_value(x[0]), fx.Uint8) + fx.as_dsl_value(fx.as_ir_value(x[0]))
        out[4] = fx.Int32(fx.as_ir_value(7)) + fx.as_ir_value(1, keep_static=True)

    out = np.full(5, 99, np.int32)
    run(body, np.array([240], np.uint8), out)
    assert out.tolist() == [240, -1, -(2**31), 240 - 16, 8]


def test_named_arithmetic(target):
    def results(n, x, nan):
        return [
            *(fx.shrui(n, 28), n.shrui(30), fx.cmpi("ult", n, 1), fx.cmpi("slt", n, 1), fx.cmpi(1, n, 1)),
            *(fx.cmpf(name, x, nan) for name in ("olt", "ult", "one", "uno", "ord")),
            *(
                fx.cmpf("uge", x, 2.0),
                fx.arith.addf(x, x),
                x.addf(1.0),
                fx.subf(x, 1.0),
                fx.mulf(x, x),
                fx.divf(x, 2.0),
            ),
            *(fx.maximumf(x, 4.0), fx.minimumf(x, 4.0), x.maximumf(nan), x.minimumf(nan), x.exp2()),
            *(fx.index_cast(fx.T.index, n) << 40, fx.arith.ArithValue(n, signed=False) >> 31),
        ]

    def body(given, out):
        assert isinstance(given[0], fx.ArithValue)
        for k, result in enumerate(results(given[0].to(fx.Int32), given[1], given[2])):
            out[k] = result

    expected = [15, 3, 0, 1, 1, 0, 1, 0, 1, 0, 1, 6, 4, 2, 9, 1.5, 4, 3, math.nan, math.nan, 8, -(2**41), 1]
    out = np.full(len(expected), 99, np.float32)
    run(body, np.array([-2, 3, math.nan], np.float32), out)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    folded = results(fx.Int32(-2), fx.Float32(3), fx.Float32(math.nan))
    np.testing.assert_allclose([float(x) for x in folded], expected, rtol=1e-6)


def test_rounding_modes(target):
    modes = ["to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away"]

    def body(x, out):
        for k, mode in enumerate(modes):
            out[k] = x[0].to(fx.Float16, rounding_mode=fx.RoundingMode[mode])

    out = np.zeros(5, np.float16)
    run(body, np.array([-2049], np.float32), out)
    assert out.tolist() == [-2048, -2050, -2048, -2048, -2050]


def test_a_keyword_beats_the_fastmath_context():
    def body(x):
        v = x[0]
        with fx.fastmath(fx.FastMathFlags.nnan | fx.FastMathFlags.ninf):
            with fx.fastmath("contract, nsz"):
                x[1] = v * v
            x[2] = v - 1.0
            x[3] = fx.max(v, 1.0, fastmath="fast")
        x[4] = v + v

    lines = traced(body, "gfx942", "float32").text.splitlines()
    flags = {line.split()[2]: line.partition("fastmath<")[2].partition(">")[0] for line in lines if "arith." in line}
    names = ["arith.mulf", "arith.subf", "arith.maximumf", "arith.addf"]
    assert [flags[name] for name in names] == ["nsz,contract", "nnan,ninf", "fast", ""]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fx.Float32(1) << 1, "<< takes integers"),
        (lambda: ~fx.Float32(1), "~ takes an integer"),
        (lambda: fx.Int32("3"), "expected a scalar"),
        (lambda: fx.Int32(1).to("int8"), "not a scalar type"),
        (lambda: fx.Int32(1).bitcast(fx.Float16), "32 bits"),
        (lambda: fx.Int32(1).to(fx.Float16, rounding_mode=fx.RoundingMode.upward), "rounding_mode"),
        (lambda: fx.Integer(1), "abstract"),
        (lambda: fx.ceildiv(1.0, 2), "takes integers"),
        (lambda: fx.maximumf(1, 2), "takes floats"),
        (lambda: fx.max(), "at least one"),
        (lambda: fx.cmpi("less", 1, 2), "predicate"),
        (lambda: fx.max(1.0, 2.0, fastmath="quick"), "quick"),
    ],
)
def test_mistakes_name_the_users_line(mistake, message):
    with pytest.raises((ArgumentError, TraceError), match=rf"test_scalars.py:\d+: .*{message}"):
        mistake()
