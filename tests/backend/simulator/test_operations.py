"""Each operation against LLVM's own code for this CPU, compiled from the same MLIR, or against exact fractions."""

import ctypes
import math
from fractions import Fraction

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest
from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir
from mlir.passmanager import PassManager

from flydsl.abi import KernelIR
from flydsl.backend import simulator
from flydsl.errors import ArgumentError, CompileError, KernelFault
from flydsl.targets import TARGETS

COUNT = 1024
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
DTYPES |= {f"i{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)}


def kernel_ir(body, parameters=("ptr", "ptr"), target="sm_90"):
    signature = ", ".join(f"%p{n}: {'!llvm.ptr' if type == 'ptr' else type}" for n, type in enumerate(parameters))
    text = f"module {{ gpu.module @m {{ llvm.func @k({signature}) {{\n{body}\nllvm.return }} }} }}"
    return KernelIR("k", TARGETS[target], text, parameters, None)


def run(kernel, *arrays, grid=1, block=COUNT, scalars=()):
    memory = [(array.ctypes.data, array.nbytes, True, f"array {n}") for n, array in enumerate(arrays)]
    arguments = [*(address for address, *_ in memory), *scalars]
    simulator.load(kernel).launch((grid, 1, 1), (block, 1, 1), 0, arguments, memory)


def body_of(text, source, result):
    """Computes %r from %a, %b and %c, which are element %i of the three rows of the input."""
    lines = [f"%at = llvm.getelementptr %p0[%i] : (!llvm.ptr, i32) -> !llvm.ptr, {source}"]
    for row, name in enumerate("abc"):
        lines.append(f"%at{name} = llvm.getelementptr %at[{row * COUNT}] : (!llvm.ptr) -> !llvm.ptr, {source}")
        lines.append(f"%{name} = llvm.load %at{name} : !llvm.ptr -> {source}")
    lines.append(text.replace("$T", source).replace("$R", result))
    lines.append(f"%to = llvm.getelementptr %p1[%i] : (!llvm.ptr, i32) -> !llvm.ptr, {result}")
    return "\n".join([*lines, f"llvm.store %r, %to : {result}, !llvm.ptr"])


def simulated(text, inputs, source, result):
    output = np.full(COUNT, 77, DTYPES[result])
    index = '%i = llvm.call_intrinsic "llvm.nvvm.read.ptx.sreg.tid.x"() : () -> i32\n'
    run(kernel_ir(index + body_of(text, source, result)), inputs, output)
    return output


def native(text, inputs, source, result):
    with ir.Context():
        module = ir.Module.parse(f"""llvm.func @k(%p0: !llvm.ptr, %p1: !llvm.ptr) {{
            %first = arith.constant 0 : i32 %end = arith.constant {COUNT} : i32 %one = arith.constant 1 : i32
            scf.for %i = %first to %end step %one : i32 {{ {body_of(text, source, result)} }}
            llvm.return }}""")
        expand = "arith-expand," if "div" in text else ""  # it also rewrites maximumf, losing the sign of zero
        passes = f"builtin.module({expand}convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts)"
        PassManager.parse(passes).run(module.operation)
        code = translate_module_to_llvmir(module.operation)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(code), llvm.Target.from_default_triple().create_target_machine()
    )
    engine.finalize_object()
    output = np.full(COUNT, 77, DTYPES[result])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(engine.get_function_address("k"))
    function(inputs.ctypes.data, output.ctypes.data)
    return output


def operands(type):
    """Three rows: every triple of some edge values, then random bits, then small numbers."""
    dtype, random = np.dtype(DTYPES[type]), np.random.default_rng(0)
    if type.startswith("i"):
        edges = [0, 1, -1, 2, -7, np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        edges = [0.0, -0.0, 2.5, -0.5, np.inf, -np.inf, np.nan]
    rows = np.frombuffer(random.bytes(3 * COUNT * dtype.itemsize), dtype).reshape(3, COUNT).copy()
    rows[:, : len(edges) ** 3] = np.reshape(np.meshgrid(*[np.array(edges, dtype)] * 3), (3, -1))
    rows[:, -300:] = (random.normal(size=(3, 300)) * 20).astype(dtype)
    return rows


def assert_same_bits(actual, expected):
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual != actual, expected != expected)
    np.testing.assert_array_equal(actual.view(bits)[actual == actual], expected.view(bits)[expected == expected])


def predicate(operation, name):
    return f"%p = arith.{operation} {name}, %a, %b : $T %r = arith.select %p, %a, %c : $T"


INTEGER_CASES = [
    *(f"%r = arith.{name} %a, %b : $T" for name in ("addi", "subi", "muli", "andi", "ori", "xori")),
    *(f"%r = arith.{name} %a, %b : $T" for name in ("maxsi", "minsi", "maxui", "minui")),
    *(f"%low, %r = arith.{name}_extended %a, %b : $T" for name in ("mului", "mulsi")),
    *(predicate("cmpi", name) for name in ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]),
    *(f"%r = llvm.intr.{name}(%a) : ($T) -> $T" for name in ("ctpop", "bitreverse")),
    *(f'%r = "llvm.intr.{name}"(%a) <{{is_zero_poison = false}}> : ($T) -> $T' for name in ("ctlz", "cttz")),
    *(f"%r = llvm.intr.{name}(%a, %b, %c) : ($T, $T, $T) -> $T" for name in ("fshl", "fshr")),
    *(f"%r = llvm.intr.{name}.sat(%a, %b) : ($T, $T) -> $T" for name in ("sadd", "ssub", "uadd", "usub")),
    *(
        f"%m = arith.constant 7 : $T %s = arith.andi %b, %m : $T %r = arith.{name} %a, %s : $T"
        for name in ("shli", "shrsi", "shrui")
    ),
    # Divisors are even and not zero, which keeps the native code from trapping.
    *(
        "%k = arith.constant 2 : $T %m = arith.constant -2 : $T %e = arith.andi %b, %m : $T "
        f"%d = arith.ori %e, %k : $T %r = arith.{name} %a, %d : $T"
        for name in ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"]
    ),
    "%x = arith.trunci %a : $T to i1 %y = arith.trunci %b : $T to i1 %z = arith.addi %x, %y : i1 "
    "%w = arith.maxsi %z, %x : i1 %r = arith.extsi %w : i1 to $T",
]
FLOAT_CASES = [
    *(f"%r = arith.{name} %a, %b : $T" for name in ["addf", "subf", "mulf", "divf", "remf", "maximumf", "minimumf"]),
    *(predicate("cmpf", name) for name in ("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord")),
    *(predicate("cmpf", name) for name in ("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true")),
    *(
        f"%r = llvm.intr.{name}(%a) : ($T) -> $T"
        for name in ["fabs", "sqrt", "floor", "ceil", "trunc", "rint", "round"]
    ),
    '%r = llvm.call_intrinsic "llvm.copysign"(%a, %b) : ($T, $T) -> $T',
    '%r = llvm.call_intrinsic "llvm.fma"(%a, %b, %c) : ($T, $T, $T) -> $T',
    "%p = arith.mulf %a, %b : $T %n = arith.negf %p : $T %r = llvm.intr.fma(%a, %b, %n) : ($T, $T, $T) -> $T",
    "%v = vector.from_elements %a, %b, %c, %a : vector<4x$T> %w = vector.broadcast %c : $T to vector<4x$T> "
    "%u = vector.insert %b, %w[1] : $T into vector<4x$T> %k = arith.constant dense<[1.5, -2.0]> : vector<2x$T> "
    "%s = vector.shuffle %v, %u [5, 2] : vector<4x$T>, vector<4x$T> %t = arith.mulf %s, %k : vector<2x$T> "
    "%three = arith.constant 1 : i32 %j = arith.andi %i, %three : i32 "
    "%r = llvm.extractelement %t[%j : i32] : vector<2x$T>",
]


@pytest.mark.parametrize("type", ["i8", "i32", "i64", "f32", "f64"])
def test_operations_agree_with_llvm(type):
    inputs = operands(type)
    for text in INTEGER_CASES if type.startswith("i") else FLOAT_CASES:
        print(text)
        assert_same_bits(simulated(text, inputs, type, type), native(text, inputs, type, type))


@pytest.mark.parametrize(
    ("operation", "source", "result"),
    [
        *((f"arith.{name}", "i8", "i64") for name in ("extsi", "extui")),
        *((f"arith.{name}", source, "f32") for name in ("sitofp", "uitofp") for source in ("i32", "i64")),
        *((f"llvm.{name}.sat", "f32", result) for name in ("fptosi", "fptoui") for result in ("i8", "i32", "i64")),
        ("arith.trunci", "i64", "i16"),
        ("arith.truncf", "f64", "f32"),
        ("arith.bitcast", "f64", "i64"),
    ],
)
def test_casts_agree_with_llvm(operation, source, result):
    text = f"%r = {operation} %a : $T to $R"
    if operation.startswith("llvm"):
        text = f'%r = llvm.call_intrinsic "{operation}"(%a) : ($T) -> $R'
    inputs = operands(source)
    assert_same_bits(simulated(text, inputs, source, result), native(text, inputs, source, result))


@pytest.mark.parametrize("name", ["addi", "subi", "muli", "xori", "maxsi", "minui"])
@pytest.mark.parametrize(
    "text",
    [
        "%x = arith.trunci %a : $T to i6 %y = arith.trunci %b : $T to i6 %z = arith.NAME %x, %y : i6 "
        "%k = arith.constant -9 : i6 %p = arith.cmpi ult, %z, %k : i6 %s = arith.select %p, %z, %x : i6 "
        "%r = arith.extui %s : i6 to $T",
        "%x = arith.extsi %a : $T to i128 %y = arith.extui %b : $T to i128 %z = arith.NAME %x, %y : i128 "
        "%k = arith.constant 37 : i128 %s = arith.shrui %z, %k : i128 %v = llvm.bitcast %s : i128 to vector<2x$T> "
        "%l = vector.extract %v[0] : $T from vector<2x$T> %h = vector.extract %v[1] : $T from vector<2x$T> "
        "%r = arith.addi %l, %h : $T",
        "%x = llvm.bitcast %a : $T to vector<16xi4> %k = arith.constant dense<-3> : vector<16xi4> "
        "%z = arith.NAME %x, %k : vector<16xi4> %r = llvm.bitcast %z : vector<16xi4> to $T",
    ],
    ids=["i6", "i128", "packed i4"],
)
def test_odd_widths_agree_with_llvm(text, name):
    text, inputs = text.replace("NAME", name), operands("i64")
    assert_same_bits(simulated(text, inputs, "i64", "i64"), native(text, inputs, "i64", "i64"))


def rounded(exact, type):
    """The nearest float of the type, ties to even."""
    info = ml_dtypes.finfo(DTYPES[type])
    if exact == 0:
        return 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = float(round(exact / unit) * unit)
    return result if abs(result) <= float(info.max) else math.copysign(math.inf, result)


@pytest.mark.parametrize("type", ["f16", "bf16", "f32"])
def test_fma_rounds_once(type):
    """The products lie on a tie, which an addend far too small for float64 to hold beside them must break."""
    info, random = ml_dtypes.finfo(DTYPES[type]), np.random.default_rng(1)
    a = (1 + random.integers(1, 2 ** (info.nmant - 2), COUNT) * float(info.eps)) * 64
    c = random.choice([-1, 1], COUNT) * float(info.smallest_subnormal)
    inputs = np.array([a, np.full(COUNT, 96), c]).astype(DTYPES[type])
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in inputs.astype(np.float64).T.tolist()]
    actual = simulated("%r = llvm.intr.fma(%a, %b, %c) : ($T, $T, $T) -> $T", inputs, type, type)
    np.testing.assert_array_equal(actual.astype(np.float64), [rounded(value, type) for value in exact])


@pytest.mark.parametrize(
    ("operation", "source", "result"),
    [("truncf", "f64", "bf16"), ("truncf", "f64", "f16"), ("sitofp", "i64", "bf16"), ("sitofp", "i32", "bf16")],
)
def test_narrowing_rounds_once(operation, source, result):
    random, mantissa = np.random.default_rng(2), ml_dtypes.finfo(DTYPES[result]).nmant
    ties = (2 * random.integers(2**mantissa, 2 ** (mantissa + 1), COUNT) + 1) * random.choice([-1, 1], COUNT)
    near = (ties << {"f64": 38, "i64": 53, "i32": 21}[source]) + random.integers(-1, 2, COUNT)
    inputs = np.tile(near * 2.0**-40 if source == "f64" else near, (3, 1)).astype(DTYPES[source])
    actual = simulated(f"%r = arith.{operation} %a : $T to $R", inputs, source, result)
    np.testing.assert_array_equal(actual.astype(np.float64), [rounded(Fraction(x), result) for x in inputs[0].tolist()])


@pytest.mark.parametrize("type", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["addf", "mulf", "divf"])
def test_narrow_arithmetic_is_correctly_rounded(type, name):
    inputs = np.random.default_rng(3).normal(size=(3, COUNT)).astype(DTYPES[type])
    exact = {"addf": Fraction.__add__, "mulf": Fraction.__mul__, "divf": Fraction.__truediv__}[name]
    expected = [rounded(exact(Fraction(x), Fraction(y)), type) for x, y, _ in inputs.astype(np.float64).T.tolist()]
    np.testing.assert_array_equal(simulated(f"%r = arith.{name} %a, %b : $T", inputs, type, type), expected)


def test_an_alloca_can_be_read_as_another_type():
    text = """%n = arith.constant 2 : i32 %s = llvm.alloca %n x f32 : (i32) -> !llvm.ptr
        %v = vector.from_elements %a, %b : vector<2xf32> llvm.store %v, %s : vector<2xf32>, !llvm.ptr
        %h = llvm.getelementptr %s[2] : (!llvm.ptr) -> !llvm.ptr, i8
        %r = llvm.load %h {alignment = 2} : !llvm.ptr -> i32"""
    inputs = operands("f32")
    assert_same_bits(simulated(text, inputs, "f32", "i32"), native(text, inputs, "f32", "i32"))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("%r = math.tanh %x : f32", "math.tanh"),
        ('%r = llvm.call_intrinsic "llvm.amdgcn.rcp"(%x) : (f32) -> f32', "llvm.amdgcn.rcp.*sm_90"),
        ('llvm.inline_asm "trap;", "" : () -> ()', "trap;"),
    ],
)
def test_an_unknown_operation_is_refused_at_its_line(text, named):
    with pytest.raises(CompileError, match=f"mine.py:12: .*{named}"):
        simulator.load(kernel_ir(f'%x = arith.constant 1.0 : f32 {text} loc("/a/mine.py":12:0)'))


@pytest.mark.parametrize("address", [0, 8, 2**47, 2**63, 2**64 - 4])
def test_a_wild_pointer_is_a_fault_and_not_a_crash(address):
    body = "%p = llvm.inttoptr %p1 : i64 to !llvm.ptr %x = arith.constant 1 : i32 llvm.store %x, %p : i32, !llvm.ptr"
    with pytest.raises(KernelFault, match="out of bounds") as caught:
        run(kernel_ir(body, ("ptr", "i64")), np.zeros(4, np.int32), scalars=[address])
    assert caught.value.address == address


@pytest.mark.parametrize(
    ("geometry", "named"),
    [
        (((1, 1, 1), (2048, 1, 1), 0, [0, 0]), "block"),
        (((-1, 1, 1), (32, 1, 1), 0, [0, 0]), "grid"),
        (((1, 1, 1), (32, 1, 1), 1 << 20, [0, 0]), "smem"),
        (((1, 1, 1), (32, 1, 1), 0, [0]), "arguments"),
    ],
)
def test_an_impossible_launch_is_refused(geometry, named):
    with pytest.raises(ArgumentError, match=f"{named}:"):
        simulator.load(kernel_ir("")).launch(*geometry, [])
