"""Every MFMA and WMMA: its layouts against AMD's tables, its product against NumPy's, and its machine code."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.errors import ArgumentError, KernelFault, TargetError
from flydsl.isa import amd_lane_maps
from flydsl.isa.amd_matrix import INSTRUCTIONS
from flydsl.targets import TARGETS
from tests.support.one_kernel import compiled, run, traced

TABLES = json.loads((Path(__file__).parents[2] / "amd_emulator" / "mma-lane-maps.json").read_text())
TYPES = {
    dtype.numpy_name: dtype
    for dtype in vars(fx).values()
    if isinstance(dtype, type) and issubclass(dtype, fx.Numeric) and hasattr(dtype, "numpy_name")
}
PLAIN = [entry for entry in INSTRUCTIONS if "scale" not in entry.name]
NIBBLES = [entry for entry in PLAIN if entry.name.endswith("iu4")]


def case(entry):
    is_modelled = f"v_{entry.name}" in TABLES["instructions"].get(entry.target, ())
    marks = [pytest.mark.emulated] if is_modelled else []
    return pytest.param(entry.target, entry, id=f"{entry.target}-{entry.name}", marks=marks)


def operation(entry, formats=(-1, 0)):
    shape = (entry.side * entry.stacks, entry.side, entry.depth)
    if entry in NIBBLES:
        return fx.rocdl.WMMA(*shape, fx.Int4, arch=entry.target)
    inputs = (TYPES[entry.a_types[formats[0]]], TYPES[entry.b_types[formats[1]]])
    if "scale" in entry.name and entry.unit == "mfma":
        return fx.rocdl.cdna4.MFMAScale(*shape, *inputs)
    if "scale" in entry.name:
        return fx.rocdl.WMMAScale(*shape, *inputs, block_size=16 if "scale16" in entry.name else 32)
    if entry.unit == "mfma":
        return fx.rocdl.MFMA(*shape, inputs, TYPES[entry.c_type], xf32=entry.family == "xf32")
    return fx.rocdl.WMMA(*shape, inputs, TYPES[entry.c_type], arch=entry.target)


def sample(shape, name, seed):
    generator, dtype = np.random.default_rng(seed), np.dtype(getattr(ml_dtypes, name, name))
    if dtype.kind in "iu":
        return generator.integers(-128, 128, shape).astype(dtype)
    return generator.standard_normal(shape).astype(dtype)


def one_wave(op):
    return fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_layout((1, 1, 1))).get_slice(fx.thread_idx.x)


def product_kernel(op):
    def body(a, b, c, d):
        mma = one_wave(op)
        left, right, sums = mma.make_fragment_A(a), mma.make_fragment_B(b), mma.make_fragment_C(c)
        left.store(mma.partition_A(a).load())
        right.store(mma.partition_B(b).load())
        sums.store(mma.partition_C(c).load())
        fx.gemm(mma, sums, left, right, sums)
        mma.partition_C(d).store(sums.load())

    return body


@pytest.mark.parametrize("arch", TABLES["instructions"])
def test_atoms_and_simulator_agree_with_the_lane_maps(arch):
    entries = {f"v_{entry.name}": entry for entry in PLAIN if entry.target == arch}
    for name, table in TABLES["instructions"][arch].items():
        entry, (side, _, depth) = entries[name], table["mnk"]
        atom = fx.make_mma_atom(operation(entry))
        assert (atom.shape_mnk.unpack(), fx.size(atom.thr_layout)) == (tuple(table["mnk"]), table["wave"])
        inputs = amd_lane_maps.input_places(entry.unit, side, depth, TYPES[entry.a_types[0]].width)
        outputs = amd_lane_maps.output_places(entry.unit, side, TYPES[entry.c_type].width)
        for key, layout in ("A", atom.layout_A_tv), ("B", atom.layout_B_tv), ("CD", atom.layout_C_tv):
            published = np.array(TABLES["maps"][table[key]])[..., :: -1 if key == "B" else 1]
            ours = [divmod(layout.offset_of(place), side)[::-1] for place in np.ndindex(published.shape[:2])]
            np.testing.assert_array_equal(ours, published.reshape(-1, 2), f"{name} {key}")
            lane, slot = outputs if key == "CD" else inputs
            slot = slot // 2 if key == "CD" and "cd_note" in table else slot
            np.testing.assert_array_equal(published[lane, slot], np.stack(np.indices(lane.shape), -1), f"{name} {key}")


@pytest.mark.parametrize("target, entry", [case(entry) for entry in PLAIN if entry not in NIBBLES])
def test_product(target, entry):
    a = sample((entry.side, entry.depth), entry.a_types[-1], 1)
    b = sample((entry.side, entry.depth), entry.b_types[0], 2)
    c = sample((entry.side, entry.side), entry.c_type, 3)
    run(product_kernel(operation(entry)), a, b, c, d := np.full_like(c, 99), block=TARGETS[target].wave)
    if entry.family == "xf32":  # eleven significant bits, cut toward zero
        a, b = (np.ldexp(np.trunc(np.frexp(x)[0] * 2**11), np.frexp(x)[1] - 11) for x in (a, b))
    expected = a.astype(np.float64) @ b.astype(np.float64).T + c.astype(np.float64)
    tolerance = 0 if entry.c_type == "int32" else 4 * float(ml_dtypes.finfo(c.dtype).eps)
    np.testing.assert_allclose(d.astype(np.float64), expected, tolerance, tolerance)


@pytest.mark.parametrize("arch", sorted({entry.target for entry in INSTRUCTIONS}))
def test_every_atom_compiles_to_its_instruction(arch):
    entries = [entry for entry in INSTRUCTIONS if entry.target == arch]

    operations = [operation(entry) for entry in entries]
    operations += [operation(entry, pair) for entry in entries if len(entry.a_types) > 4 for pair in ((2, 3), (1, 4))]

    def body(words):
        for number, op in enumerate(operations):
            parts = []
            for which in list(fx.MmaOperand)[:3]:
                spec = op.operand(which)
                dtype = spec.dtype if spec.dtype.width >= 8 else fx.Int32
                start = fx.recast_iter(dtype, words.iter + (number * 64 + fx.thread_idx.x) * 32)
                parts.append(start.view(fx.make_layout(spec.values * spec.dtype.width // dtype.width)))
            scales = dict.fromkeys(op.fields, fx.Uint8(fx.thread_idx.x))
            fx.mma_atom_call(fx.make_mma_atom(op), parts[2], *parts, **scales)

    code = compiled(body, arch, "int32", shape=(1 << 17,), block=TARGETS[arch].wave).assembly
    code = re.sub(r"(x\d+)([fbi]\w*?)(_1k)?\b", r"\1_\2", code)  # gfx90a has the older spelling
    widened = {"wmma_i32_16x16x32_iu4"} if arch == "gfx1250" else set()  # it runs as the 8-bit product
    assert set(re.findall(r"\bv_((?:mfma|wmma)\w+)", code)) == {entry.name for entry in entries} - widened


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201", "gfx1250"])
def test_signs_and_saturation(target):
    depth = 64 if target == "gfx1250" else 16
    a, b = sample((16, depth), "int8", 1), sample((16, depth), "int8", 2)
    c = np.full((16, 16), 2**31 - 100, np.int32)
    op = fx.rocdl.WMMA(16, 16, depth, fx.Int8, sign_a=False, clamp=True)
    run(product_kernel(op), a, b, c, d := np.zeros_like(c), block=32)
    np.testing.assert_array_equal(d, np.minimum(a.view(np.uint8).astype(np.int64) @ b.T + c, 2**31 - 1))


@pytest.mark.parametrize("target", ["gfx942"])
@pytest.mark.parametrize("side, depth", [(16, 8), (32, 4)])
def test_xf32_intrinsics(target, side, depth):
    def body(a, b, d):
        mma = one_wave(fx.rocdl.MFMA(side, side, depth, fx.Float32, xf32=True))
        operands = [mma.partition_A(a).load(), mma.partition_B(b).load(), zeros(side * side // 64, fx.Float32)]
        mma.partition_C(d).store(getattr(fx.rocdl, f"mfma_f32_{side}x{side}x{depth}_xf32")(None, operands))

    a, b = (sample((side, depth), "int8", seed).astype(np.float32) for seed in (1, 2))
    run(body, a, b, d := np.full((side, side), np.nan, np.float32), block=64)
    np.testing.assert_array_equal(d, a @ b.T)


@pytest.mark.parametrize("target", ["gfx942"])
def test_a_block_of_half_a_wave_is_a_fault(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    a, c = sample((16, 16), "float16", 1), np.zeros((16, 16), np.float32)
    with pytest.raises(KernelFault, match="all 64 lanes of a wave, but the block has 32 threads"):
        run(product_kernel(fx.rocdl.MFMA(16, 16, 16, fx.Float16)), a, a, c, c, block=32)


def packed(matrix, bits):
    fields = np.unpackbits(matrix.view(np.uint8)[..., None], axis=-1, bitorder="little")[..., :bits]
    return np.packbits(fields.ravel(), bitorder="little")


def narrow_fragment(mma, operand, data, dtype, shape):
    """Six-bit elements travel as bytes, 32 elements at a time."""
    matrix = fx.recast_iter(dtype, data).view(fx.make_ordered_layout(shape, (1, 0)))
    part = fx.tiled_mma_partition(operand, mma, matrix, fx.thread_idx.x)
    if dtype.width != 6:
        registers = fx.mma_make_fragment(operand, mma, matrix)
        registers.store(part.load())
        return registers
    values, *repeats = (fx.size(mode).unpack() for mode in part.layout)
    registers = fx.make_rmem_tensor((values * 6 // 8, *repeats), fx.Uint8)
    for block in range(fx.size(part).unpack() // 32):
        source = fx.recast_iter(fx.Uint8, part.iter_at(32 * block)).view(fx.make_layout(24))
        (registers.iter + 24 * block).view(fx.make_layout(24)).store(source.load())
    return registers


@pytest.mark.parametrize(
    "a_type, b_type, select",
    [
        (fx.Float8E4M3FN, fx.Float8E5M2, 0),
        (fx.Float4E2M1FN, fx.Float8E4M3FN, 1),
        (fx.Float6E2M3FN, fx.Float4E2M1FN, 0),
        (fx.Float8E5M2, fx.Float6E3M2FN, 1),
    ],
)
@pytest.mark.parametrize(
    "target, side, depth, block", [("gfx950", 16, 128, 32), ("gfx950", 32, 64, 32), ("gfx1250", 16, 128, 32),
                                   ("gfx1250", 16, 128, 16)]
)  # fmt: skip
def test_scaled_product(target, side, depth, block, a_type, b_type, select):
    shape, blocks = (side, 2 * depth), depth // block
    a, b = sample(shape, a_type.numpy_name, 1), sample(shape, b_type.numpy_name, 2)
    exponents = np.random.default_rng(3).integers(124, 131, (2, side, 2, blocks)).astype(np.uint8)

    def scales(table):
        lane = fx.thread_idx.x
        registers = fx.make_rmem_tensor((4 if target == "gfx950" else blocks, 1, 2), fx.Uint8)
        registers.fill(255)  # NaN, wherever the instruction should not look
        for step in range(2):
            if target == "gfx950":
                registers[select, 0, step] = table[lane % side, step, lane // side]
            else:
                mine = table[lane % 16, step, None].load()
                registers[None, 0, step].store(fx.where(lane // 16 == select, mine, fx.Uint8(255)))
        return registers

    def body(a, b, exponents, d):
        options = {"opsel_a": select, "opsel_b": select}
        if target == "gfx950":
            mma = one_wave(fx.rocdl.cdna4.MFMA_Scale(side, side, depth, a_type, b_type, **options))
        else:
            mma = one_wave(fx.rocdl.WMMAScale(side, side, depth, a_type, b_type, block_size=block, **options))
        left = narrow_fragment(mma, fx.MmaOperand.A, a.iter, a_type, shape)
        right = narrow_fragment(mma, fx.MmaOperand.B, b.iter, b_type, shape)
        zero, sums = (mma.make_fragment_C(d[0, None, None]) for _ in range(2))
        zero.fill(0)
        of_a, of_b = (scales(exponents[which, None, None, None]) for which in (0, 1))
        fx.gemm(mma, sums, [left, of_a], [right, of_b], zero)
        mma.partition_C(d[0, None, None]).store(sums.load())
        fx.gemm(mma, sums, left, right, zero)
        mma.partition_C(d[1, None, None]).store(sums.load())
        fx.gemm(fx.atom_set_value(mma, "scale_b", fx.Uint8(129)), sums, left, right, zero)
        mma.partition_C(d[2, None, None]).store(sums.load())

    d = np.full((3, side, side), np.nan, np.float32)
    run(body, packed(a, a_type.width), packed(b, b_type.width), exponents, d, block=TARGETS[target].wave)
    a, b = a.astype(np.float64), b.astype(np.float64)
    factors = np.exp2(exponents.reshape(2, side, -1).repeat(block, -1) - 127.0)
    np.testing.assert_allclose(d, [(a * factors[0]) @ (b * factors[1]).T, a @ b.T, 4 * a @ b.T], 1e-5, 1e-3)


@pytest.mark.parametrize("target, entry", [case(entry) for entry in NIBBLES])
def test_four_bit_integers(target, entry):
    shape = (16, entry.depth)
    a, b = (np.random.default_rng(seed).integers(0, 16, shape).astype(np.uint8) for seed in (1, 2))

    def body(a, b, c):
        mma = one_wave(fx.rocdl.WMMA(16, 16, entry.depth, fx.T.i4, fx.T.i32, sign_a=True, sign_b=False))
        left = narrow_fragment(mma, fx.MmaOperand.A, a.iter, fx.Int4, shape)
        right = narrow_fragment(mma, fx.MmaOperand.B, b.iter, fx.Int4, shape)
        sums = mma.make_fragment_C(c)
        sums.store(mma.partition_C(c).load())
        fx.gemm(mma, sums, left, right, sums)
        mma.partition_C(c).store(sums.load())

    c = sample((16, 16), "int32", 3)
    run(body, packed(a, 4), packed(b, 4), d := c.copy(), block=32)
    np.testing.assert_array_equal(d, ((a.astype(int) ^ 8) - 8) @ b.T + c)


@pytest.mark.parametrize("target", ["gfx1250"])
@pytest.mark.parametrize("block, mod_c", [(32, 1), (32, 2), (16, 3)])
def test_scaled_product_of_32_rows(target, block, mod_c):
    a, b = sample((32, 128), "float4_e2m1fn", 1), sample((16, 128), "float4_e2m1fn", 2)
    exponents = np.random.default_rng(3).integers(124, 131, (2, 32, 128 // block)).astype(np.uint8)

    def body(a, b, exponents, c):
        options = {"opsel_b": 1, "mod_c": mod_c, "reuse_a": True, "block_size": block}
        mma = one_wave(fx.rocdl.WMMAScale(32, 16, 128, fx.Float4E2M1FN, **options))
        left = narrow_fragment(mma, fx.MmaOperand.A, a.iter, fx.Float4E2M1FN, (32, 128))
        right = narrow_fragment(mma, fx.MmaOperand.B, b.iter, fx.Float4E2M1FN, (16, 128))
        sums = mma.make_fragment_C(c)
        sums.store(mma.partition_C(c).load())
        of_a, of_b = (exponents[which, fx.thread_idx.x, None].load() for which in (0, 1))
        fx.gemm(mma, sums, left, right, sums, scale_a=of_a, scale_b=of_b)
        mma.partition_C(c).store(sums.load())

    c = sample((32, 16), "float32", 4) * 20
    run(body, packed(a, 4), packed(b, 4), exponents, d := c.copy(), block=32)
    factors = np.exp2(exponents.repeat(block, -1) - 127.0)
    product = (a.astype(np.float64) * factors[0]) @ (b.astype(np.float64) * factors[1, 16:]).T
    np.testing.assert_allclose(d, product + {1: -c, 2: abs(c), 3: -abs(c)}[mod_c], 1e-5, 1e-3)


def intrinsic_name(entry):
    return entry.spelling.removeprefix("llvm.amdgcn.").replace(".", "_")


@pytest.mark.parametrize("target", ["gfx950"])
@pytest.mark.parametrize("entry", [entry for entry in INSTRUCTIONS if entry.target == "gfx950"], ids=intrinsic_name)
def test_intrinsics(target, entry):
    a, b = (sample((entry.side, entry.depth), types[0], len(types)) for types in (entry.a_types, entry.b_types))
    b, c = b[::-1].copy(), sample((entry.side, entry.side), entry.c_type, 3)
    is_scaled = "scale" in entry.name

    def body(a, b, c, d):
        mma = one_wave((fx.rocdl.cdna4.MFMAScale if is_scaled else fx.rocdl.MFMA)(
            entry.side, entry.side, entry.depth, a.dtype))  # fmt: skip
        registers = [mma.partition_A(a).load(), mma.partition_B(b).load(), mma.partition_C(c).load()]
        rest = [0, 0, 0, 127, 1, 128 << 8] if is_scaled else [0, 0, 0]
        result = getattr(fx.rocdl, intrinsic_name(entry))(registers[2].ir_value().type, registers + rest)
        mma.partition_C(d).store(result)

    run(body, a, b, c, d := np.full_like(c, 99), block=64)
    np.testing.assert_allclose(d, a.astype(np.float64) @ b.astype(np.float64).T * (1 + is_scaled) + c, 1e-6, 1e-6)


@pytest.mark.parametrize("target", ["gfx950"])
def test_four_bit_operands_in_eight_registers(target):
    def body(a, d):
        lane = fx.thread_idx.x
        words = a[lane % 16, lane // 16, None].load()
        padded = words.shuffle(fx.Vector.filled(4, -1, fx.Int32), range(8))
        result = fx.rocdl.mfma_scale_f32_16x16x128_f8f6f4(None, [padded, words, zeros(4, fx.Float32), 4, 4])
        d[lane // 16, None, lane % 16].store(result)

    a = sample((16, 128), "float4_e2m1fn", 1)
    run(body, packed(a, 4).view(np.int32).reshape(16, 4, 4), d := np.full((4, 4, 16), np.nan, np.float32), block=64)
    np.testing.assert_array_equal(d.reshape(16, 16), a.astype(np.float64) @ a.astype(np.float64).T)


def zeros(count, dtype):
    return fx.Vector.filled(count, 0, dtype)


@pytest.mark.parametrize(
    "arch, make, error, message",
    [
        ("gfx942", lambda: fx.rocdl.MFMA(16, 16, 32, fx.Float16), TargetError, "gfx942 has no MFMA.16x16x32.*gfx950"),
        ("gfx942", lambda: fx.rocdl.MFMA(16, 16, 8, fx.Float16), TargetError, "no target has MFMA.16x16x8"),
        ("gfx942", lambda: fx.rocdl.MFMA(16, 16, 32, fx.Float8E4M3FN), TargetError, "are the FNUZ ones"),
        ("gfx950", lambda: fx.rocdl.MFMA(16, 16, 32, fx.Float8E5M2FNUZ), TargetError, "are the OCP ones"),
        ("gfx942", lambda: fx.rocdl.MFMA(16, 16, 32, fx.Uint8), TargetError, "no target has MFMA.*Uint8"),
        ("gfx942", lambda: fx.rocdl.cdna4.MFMAScale(16, 16, 128, fx.Float4E2M1FN), TargetError, "needs gfx950"),
        ("gfx942", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float16), TargetError, "gfx942 has no WMMA"),
        ("gfx1100", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float8E4M3FN), TargetError, "needs gfx1201"),
        ("gfx1100", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float16, arch="gfx1201"), TargetError, "needs gfx1201"),
        ("gfx1250", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float16), TargetError, "wmma_f32_16x16x32_f16"),
        ("gfx942", lambda: fx.rocdl.MFMA(16, 16, 8, fx.Float32), TargetError, "16x16x8_xf32 .xf32=True"),
        ("gfx950", lambda: fx.rocdl.MFMA(16, 16, 8, fx.Float32, xf32=True), TargetError, "XF32.*needs gfx942"),
        ("sm_90", lambda: fx.rocdl.MFMA(16, 16, 16, fx.Float16), TargetError, "sm_90 has no MFMA"),
        ("gfx1100", lambda: fx.rocdl.WMMA(16, 16, 16, fx.Float16, clamp=True), ArgumentError, "for integers"),
        ("gfx950", lambda: fx.rocdl.cdna4.MFMAScale(16, 16, 128, fx.Float8E5M2, opsel_b=4), ArgumentError, "opsel_b"),
        ("gfx942", lambda: fx.rocdl.mfma_f32_16x16x32_f16(None, []), TargetError, "needs gfx950"),
        ("gfx942", lambda: fx.rocdl.mfma_f32_16x16x4f32(None, [0.0, 0.0, 0.0, 1]), ArgumentError, "cbsz"),
        (
            "gfx942",
            lambda: fx.rocdl.mfma_f32_16x16x32_fp8_fp8(None, [zeros(8, fx.Float8E4M3FN)] * 2 + [zeros(4, fx.Float32)]),
            ArgumentError,
            "takes 8 of float8_e4m3fnuz",
        ),
    ],
)
def test_refusals(arch, make, error, message):
    def body(a):
        fx.gemm(fx.make_mma_atom(make()), a, a, a, a)

    with pytest.raises(error, match=message):
        traced(body, arch, "float32")


def test_layouts_that_depend_on_the_chip_need_one():
    atom = fx.make_mma_atom(fx.rocdl.WMMA(16, 16, 16, fx.Float16))
    with pytest.raises(TargetError, match="give arch="):
        fx.size(atom.layout_A_tv)
