"""What the real code generators make of the functions and conversions."""

import re

import ml_dtypes
import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.backend.nvidia import ptxas
from flydsl.dsl.math.bounds import NARROW_ULP_BOUND, ULP_BOUNDS
from flydsl.dsl.numeric import SCALAR_TYPES
from flydsl.targets import TARGETS
from tests.support.elementwise import assert_same, random_bits, run_all, special_values, ulp_errors, with_neighbours
from tests.support.one_kernel import compiled
from tests.support.targets import ISAS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [fx.Float16, fx.BFloat16, fx.Float32, fx.Float64]
INTEGER_FUNCTIONS = {"absi": 1, "ctlz": 1, "cttz": 1, "ctpop": 1, "ipowi": 2}
OPERAND_COUNTS = {"fma": 3, "clampf": 3, "atan2": 2, "copysign": 2, "fmod": 2, "powf": 2, "quotient": 2}
# The 16-bit types share float32's algorithms, so only what may reach LLVM in their own type is compiled for them.
DIRECT = ["absf", "copysign", "clampf", "signbit", "floor", "ceil", "trunc", "round", "roundeven", "fma", "sqrt", "exp"]


def check_self_contained(assembly, target):
    assert not re.search(r"__ocml|__nv_|s_swappc|s_swap_pc|\.extern \.func", assembly)
    if TARGETS[target].vendor == "nvidia":
        ptxas.assemble(assembly, "the kernel")  # raises for faulty PTX, where ptxas is installed


@pytest.mark.parametrize("target", ISAS)
def test_every_function_compiles_without_a_library(target):
    names = sorted(set(fx.math.__all__) - {*INTEGER_FUNCTIONS, "fpowi", "sincos"})

    def body(data):
        slots = iter(np.arange(data.shape.unpack()).tolist())

        def apply(name, dtype, count):
            operands = [data[next(slots)].to(dtype) for _ in range(count)]
            data[next(slots)] = getattr(fx, name)(*operands).to(fx.Float64)

        for dtype in FLOATS:
            for name in names if dtype.width > 16 else DIRECT:
                apply(name, dtype, OPERAND_COUNTS.get(name, 1))
        for dtype in (fx.Int8, fx.Uint32, fx.Int64):
            for name, count in INTEGER_FUNCTIONS.items():
                apply(name, dtype, count)

    assembly = compiled(lambda data: body(data), target, "float64").assembly
    assert re.search(r"v_exp_f32|v_s_exp_f32|ex2\.approx", assembly)
    check_self_contained(assembly, target)


@pytest.mark.parametrize("target", ISAS)
def test_every_type_converts_without_a_library(target):
    def body(data):
        for row, dtype in enumerate(SCALAR_TYPES):
            for column, source in enumerate((fx.Float64, fx.BFloat16, fx.Int64)):
                slot = fx.thread_idx.x + 64 * (3 * row + column)
                data[slot] = data[slot].to(source).to(dtype).to(source).to(fx.Float64)

    assembly = compiled(lambda data: body(data), target, "float64", shape=(8192,)).assembly
    check_self_contained(assembly, target)


def on_eight(function, target, source, dest):
    """The assembly of a kernel that applies `function` to one vector of eight."""

    def body(inputs, outputs):
        first = fx.thread_idx.x * 8
        x = (fx.get_iter(inputs) + first).load(fx.VectorAlias(inputs.dtype, 8))
        (fx.get_iter(outputs) + first).store(function(x).to(outputs.dtype))

    return compiled(body, target, source, dest).assembly


@pytest.mark.parametrize(
    ("target", "source", "dest", "instruction", "count"),
    [
        ("sm_90", "bfloat16", "float32", r"cvt\.f32\.bf16", 0),
        ("sm_90", "float32", "bfloat16", r"cvt\.rn\.bf16x2\.f32", 4),
        ("sm_90", "float32", "float16", r"cvt\.rn\.f16x2\.f32", 4),
        ("sm_90", "float32", "float8_e4m3fn", r"cvt\.rn\.satfinite\.e4m3x2\.f32", 4),
        ("sm_90", "float8_e4m3fn", "float32", r"cvt\.rn\.f16x2\.e4m3x2", 4),
        ("gfx950", "float32", "bfloat16", "v_cvt_pk_bf16_f32", 4),
        ("gfx950", "float32", "float8_e4m3fn", "v_cvt_pk_fp8_f32", 4),
        ("gfx950", "float32", "float8_e4m3fnuz", "v_cvt_pk_fp8_f32", 0),
        ("gfx942", "float32", "float8_e4m3fn", "v_cvt_pk_fp8_f32", 0),
        ("gfx942", "float8_e5m2fnuz", "float32", "v_cvt_pk_f32_bf8", 4),
    ],
)
def test_conversions_use_the_packed_instructions_of_the_right_flavour(target, source, dest, instruction, count):
    assert len(re.findall(instruction, on_eight(lambda x: x, target, source, dest))) == count


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        (fx.exp2, 1),
        (fx.exp, 6),
        (fx.reciprocal, 5),
        (fx.rsqrt, 6),
        (fx.tanh, 16),
        (fx.erf, 20),
        (lambda x: fx.quotient(x, x[0]), 4.25),
        (lambda x: fx.exp(x, fastmath="afn"), 2),
    ],
)
def test_hot_functions_are_short_and_have_no_branch(function, budget):
    def instructions(function):
        assembly = on_eight(function, "sm_90", "float32", "float32")
        return [
            name for name in re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)\s", assembly, re.MULTILINE) if "mov" not in name
        ]

    used = instructions(function)
    assert 8 <= len(used) - len(instructions(lambda x: x)) <= 8 * budget
    assert not any(name.startswith("bra") for name in used)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_functions_as_machine_code(target, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([special_values(dtype), random_bits(rng, dtype, 44), rng.normal(0, 3, 64).astype(dtype)])
    y = rng.permutation(x)
    a, b = (operand.astype(np.float64).astype(np.longdouble) * 1 for operand in (x, y))
    cases = {name: (getattr(np, name)(a), x) for name in ("exp", "log", "sqrt", "reciprocal", "tanh", "sin")}
    cases |= {"quotient": (a / b, x, y), "powf": (a**b, x, y)}
    results = run_all([(getattr(fx, name), *operands) for name, (_, *operands) in cases.items()])
    for got, (name, (exact, *_)) in zip(results, cases.items(), strict=True):
        bound = ULP_BOUNDS[name]
        limit = {np.float32: bound.float32, np.float64: bound.float64 + 0.005}.get(dtype, NARROW_ULP_BOUND)
        assert ulp_errors(got, exact, bound.flushes and dtype != np.float64).max() <= limit, name


@pytest.mark.emulated
def test_conversions_as_machine_code(target):
    rng = np.random.default_rng(1)
    edges = with_neighbours(np.array([240, 248, 448, 464, 57344, 61440, 2**-10, 2**-17, 2**31, 1.0625], np.float32))
    x = np.concatenate([special_values(np.float32), edges, np.ldexp(rng.normal(size=432), rng.integers(-18, 18, 432))])
    x = x.astype(np.float32)
    floats = [fx.Float16, fx.BFloat16, fx.Float8E4M3FN, fx.Float8E5M2, fx.Float8E4M3FNUZ, fx.Float8E5M2FNUZ]
    cases = [(dest, x, x.astype(dest.numpy_dtype)) for dest in floats]
    cases += [(fx.Float32, narrow, narrow.astype(np.float32)) for _, _, narrow in cases]
    cases.append((fx.Int32, x, np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1).astype(np.int32)))
    results = run_all([(lambda x, dest=dest: x.to(dest), operand) for dest, operand, _ in cases], width=4)
    for got, (dest, operand, expected) in zip(results, cases, strict=True):
        assert_same(got, expected, operand, what=str(dest))


@pytest.mark.emulated
def test_a_narrowed_product_keeps_the_sign_of_zero(target):
    a, b = np.array([[0.0, -0.0, 0.0, 1.5], [-3.0, 3.0, 3.0, -2.0]], np.float32)
    dests = [fx.Float16, fx.BFloat16]
    results = run_all([(lambda a, b, dest=dest: (a * b).to(dest), a, b) for dest in dests])
    for got, dest in zip(results, dests, strict=True):
        assert_same(got, (a * b).astype(dest.numpy_dtype), a, b)
