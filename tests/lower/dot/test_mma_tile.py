"""Dots on MFMA, WMMA and mma.sync."""

import os

import ml_dtypes
import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.schedule import MmaTile
from tests.support.dots import ORDERS, check_product, matrix, native_fp8, operands, wide
from tests.support.graphs import BF16, pinned, plans, run
from tests.support.targets import ISAS


def skip_if_not_emulated():
    if os.environ.get("HIP_EMULATOR_ARCH") == "gfx1250":
        pytest.skip("the emulator lacks gfx1250's 8-bit WMMA")


def tile(**fields):
    return MmaTile(**({"bm": 64, "bn": 64, "warps_m": 2, "warps_n": 2, "splits": 1} | fields))


@pytest.mark.emulated
@pytest.mark.parametrize("order", ORDERS)
def test_every_transposition(target, order):
    program = check_product(*operands(72, 88, 168, BF16, order), target, tile(bk=64))
    assert plans(program) == ["MmaTile"]


@pytest.mark.parametrize("order", ["nt", "tn"])
def test_primes(target, order):
    check_product(*operands(67, 37, 101, np.float16, order), target, tile(bm=32, bn=32, bk=32))


@pytest.mark.parametrize("target", ISAS)
def test_every_target(target):
    check_product(*operands(40, 72, 136, np.float16, "nn", batch=(2,)), target, tile(bk=64))


@pytest.mark.parametrize("shape", [(1, 40, 64), (40, 1, 1)])
def test_extents_of_one(target, shape):
    check_product(*operands(*shape, BF16), target, tile(bm=32, bn=32))


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
@pytest.mark.parametrize(("stages", "splits", "k"), [(1, 1, 192), (2, 3, 296), (3, 1, 128), (4, 2, 456), (5, 4, 200)])
def test_stages_and_splits(target, stages, splits, k):
    program = check_product(*operands(32, 32, k, BF16), target, tile(bm=32, bn=32, bk=64, stages=stages, splits=splits))
    assert (program.kernels[0].plan.stages, len(program.kernels)) == (stages, min(splits, 2))


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_sizes_that_are_not_powers_of_two(target):
    check_product(*operands(100, 104, 200, BF16, "tn"), target, tile(bm=96, bn=96, bk=96, warps_m=2, warps_n=3))


def test_split_sums_do_not_depend_on_the_order_of_blocks():
    a, b = operands(32, 32, 1024, BF16)
    program, first = run(
        lambda x, y: fg.matmul(x, y, out_dtype=fg.float32), a, b, target="gfx942", schedule=pinned(tile(splits=7))
    )
    with simulator.session(seed=1, resident_blocks=2):
        np.testing.assert_array_equal(program(a, b), first)


@pytest.mark.emulated
def test_few_blocks_take_bands_of_tiles_in_turn(target):
    record = tile(bm=32, bn=32, bk=32, group=2, blocks=3)
    assert check_product(*operands(90, 96, 64, BF16, batch=(2,)), target, record).kernels[0].launch.grid[0] == 3


@pytest.mark.emulated
@pytest.mark.parametrize("order", ["nt", "tn"])
def test_int8(target, order):
    skip_if_not_emulated()
    check_product(*operands(48, 80, 272, np.int8, order), target, tile(bm=32, bk=128))


@pytest.mark.parametrize("kinds", [pytest.param((0, 0), marks=pytest.mark.emulated), (0, 1)], ids=["same", "mixed"])
def test_fp8(target, kinds):
    skip_if_not_emulated()
    left, right = (native_fp8(target)[kind] for kind in kinds)
    # Eighths add exactly, however few bits the matrix unit keeps.
    a, b = (np.round(x * 2) / 8 for x in operands(40, 48, 272))
    # The emulator lacks the FP8/FP6/FP4 instruction that gfx950 takes by default, so there the older one runs.
    atom = (16, 16, 32) if os.environ.get("HIP_EMULATOR_ARCH") == "gfx950" else None
    check_product(a.astype(left), b.astype(right), target, tile(bm=32, bn=32, bk=128, atom=atom))


def test_fp8_that_the_target_lacks():
    check_product(*operands(40, 48, 80, ml_dtypes.float8_e4m3fn, "nn"), "gfx942", tile())


@pytest.mark.parametrize(("dtype", "atom"), [(np.float32, None), (np.float64, None), (BF16, (32, 32, 8))])
def test_other_mfma(dtype, atom):
    check_product(*operands(70, 66, 50, dtype, "nn"), "gfx942", tile(atom=atom))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("order", ["nt", "tn"])
def test_float64_on_tensor_cores(target, order):
    with simulator.session() as counts:
        check_product(*operands(70, 66, 50, np.float64, order), target, tile(bk=16, splits=1))
    assert counts.total.bank_conflicts == 0


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_tf32_rounds_to_nearest(target):
    a, b = operands(40, 48, 72, order="nn")
    a[3, 5] = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
    rounded = [((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for x in (a, b)]
    rounded[0][3, 5] = np.nan
    _, result = run(lambda x, y: fg.matmul(x, y, precision="tf32"), a, b, target=target, schedule=pinned(tile()))
    np.testing.assert_allclose(result, np.matmul(*wide(*rounded)), rtol=0, atol=5e-5)


def test_what_lies_beside_an_operand_stays_out_of_the_result(target):
    a, b = np.full((40, 112), np.nan, BF16), np.full((112, 56), np.inf, BF16)
    a[:37, :72], b[:72, :40] = matrix(37, 72, dtype=BF16), matrix(72, 40, dtype=BF16)
    check_product(a[:37, :72], b[:72, :40], target, tile(bk=32))


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250", "sm_80"])
@pytest.mark.parametrize("order", ["nt", "tn"])
def test_no_bank_conflicts(target, order):
    with simulator.session() as counts:
        check_product(*operands(128, 128, 128, BF16, order), target, tile(bm=128, bn=128, bk=64, warps_n=4))
    if not counts.total.shared_requests:
        pytest.skip("a real GPU ran it")
    assert counts.total.bank_conflicts == 0


def test_without_a_swizzle_there_are_conflicts():
    with simulator.session() as counts:
        check_product(*operands(64, 64, 64, BF16), "gfx942", tile(bk=64, cache_a="shared"))
    if not counts.total.shared_requests:
        pytest.skip("a real GPU ran it")
    assert counts.total.bank_conflicts > 0


@pytest.mark.parametrize("target", ["gfx950", "sm_80"])
def test_rows_that_lie_more_than_32_bits_apart(target, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    stride = (1 << 27) + 8
    sparse = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=(40 * stride,))
    a = np.lib.stride_tricks.as_strided(sparse, (40, 136), (2 * stride, 2))
    a[:], b = operands(40, 24, 136, np.float16)
    with simulator.session(sanitize=False, count=False):
        program = check_product(a, b, target, tile(bk=64))
    assert "Index = fx.Uint64" in program.source()
