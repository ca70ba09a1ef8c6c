"""`MmaTile` on TMA and wgmma. Few blocks take many tiles each, so that every ring wraps around."""

import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend.nvidia.ptxas import find_ptxas
from flydsl.errors import ScheduleError
from flydsl.schedule import MmaTile
from tests.support.graphs import BF16, normal

pytestmark = pytest.mark.parametrize("target", ["sm_90"], indirect=True)

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SMALL = {"bm": 64, "bn": 64, "warps_m": 4, "turns": 1, "splits": 1, "cluster": 1, "blocks": 2}


def compiled(fn, *arrays, target, **fields):
    """`fn` names a product "acc", whose plan gets the fields."""
    plan = MmaTile(producer_warps=4, **fields)
    return fg.jit(fn).compile(*arrays, target=target, schedule=lambda s: s["acc"].plan(plan))


def linear(a, b):
    return (a @ b.T).named("acc")


def wide(x):
    return x.astype(np.float64)


def whole(*shape, dtype=BF16, seed=0):
    """Small integers, whose products and sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def assert_near(actual, expected, terms):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(wide(actual), expected, rtol=float(ml_dtypes.finfo(actual.dtype).eps), atol=2e-6 * terms)


@pytest.mark.parametrize(
    "fields",
    [
        {"stages": 1},
        {"stages": 3, "bn": 96, "bk": 32, "blocks": 4, "group": 2},
        {"stages": 2, "bm": 128, "bn": 256, "warps_m": 8, "cluster": 2},
        {"stages": 4, "bm": 128, "warps_m": 8, "bk": 128},
        {"stages": 2, "bm": 128, "turns": 2, "cluster": 2},
        {"stages": 3, "turns": 3, "bn": 32},
        {"stages": 5, "turns": 2, "bn": 256},
        {"stages": 4, "bm": 192, "warps_m": 12, "splits": 3},
        {"stages": 3, "bm": 128, "warps_m": 8, "cluster": 2, "resident": 2, "sweep": 2},
        {"stages": 2, "cluster": 4, "blocks": 4, "resident": 1, "sweep": 3},
    ],
    ids=lambda fields: "-".join(f"{name}{value}" for name, value in fields.items()),
)
def test_geometries_on_ragged_tiles(target, fields):
    a, b = normal(263, 168, dtype=BF16), normal(136, 168, dtype=BF16)
    program = compiled(linear, a, b, target=target, **SMALL | fields)
    assert "wgmma.mma_async" in program.kernels[0].assembly
    assert_near(program(a, b), wide(a) @ wide(b).T, 168)


@pytest.mark.parametrize(("flip_a", "flip_b", "bn"), [(0, 1, 128), (1, 0, 64), (1, 1, 96)])
def test_transposed_operands(target, flip_a, flip_b, bn):
    a, b = normal(136, 72, dtype=np.float16), normal(104, 72, dtype=np.float16)
    a, b = (np.asfortranarray(x) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
    program = compiled(linear, a, b, target=target, **SMALL | {"bn": bn, "bm": 128, "cluster": 2})
    assert_near(program(a, b), wide(a) @ wide(b).T, 72)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 8), (67, 1, 1), (5, 37, 61)])
def test_odd_extents_in_aligned_rows(target, m, n, k):
    a, b = normal(m + 1, 72, dtype=BF16)[1:, 8 : 8 + k], normal(n, 64, dtype=BF16)[:, :k]
    assert_near(compiled(linear, a, b, target=target)(a, b), wide(a) @ wide(b).T, k)


def test_batches_that_broadcast_and_interleave(target):
    a = normal(2, 70, 3, 40, dtype=BF16).transpose(0, 2, 1, 3)
    b = normal(2, 1, 40, 72, dtype=BF16)
    program = compiled(lambda a, b: (a @ b).named("acc"), a, b, target=target, **SMALL | {"bk": 16, "splits": 2})
    assert_near(program(a, b), wide(a) @ wide(b), 40)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(E4M3, E5M2, fg.float32), (np.int8, np.int8, fg.int32), (np.float32, np.float32, fg.float32)],
)
def test_other_types(target, left, right, result):
    def product(a, b):
        options = {"precision": "tf32"} if left is np.float32 else {"out_dtype": result}
        return fg.dot_general(a, b, contract=((1,), (1,)), **options).named("acc")

    a, b = whole(70, 272, dtype=left), whole(72, 272, dtype=right)
    np.testing.assert_array_equal(compiled(product, a, b, target=target, **SMALL)(a, b), wide(a) @ wide(b).T)


def test_inputs_for_each_column_are_dealt_to_lanes_when_registers_are_short(target):
    def scaled(a, b, scale, flags):
        return fg.where(flags, fg.matmul(a, b.T, out_dtype=fg.float32).named("acc") * scale, 1)

    a, b, scale = whole(40, 32, dtype=E4M3), whole(136, 32, dtype=E4M3), normal(136, dtype=np.float32)
    program = compiled(scaled, a, b, scale, scale > 0, target=target, **SMALL | {"bm": 128, "bn": 96, "turns": 2})
    assert "shfl.sync.idx" in program.kernels[0].assembly
    assert_near(program(a, b, scale, scale > 0), np.where(scale > 0, wide(a) @ wide(b).T * scale, 1), 0)


def test_a_warpgroup_adds_the_fp8_steps_of_two_bands_in_turn(target):
    a, b = whole(200, 272, dtype=E4M3), whole(40, 272, dtype=E4M3)
    program = compiled(linear, a, b, target=target, **SMALL | {"bm": 256, "warps_m": 8})
    np.testing.assert_array_equal(program(a, b), wide(a) @ wide(b).T)


@pytest.mark.parametrize("n", [112, 75])
def test_an_epilogue_with_inputs_and_outputs_of_every_kind(target, n):
    def fused(a, b, bias, scale, residual):
        y = (linear(a, b).to(fg.float32) + bias) * scale[:, None] + residual
        return y, y.to(fg.float16), fg.clip(y, -100, 100).to(fg.int8), y > 0

    arrays = whole(131, 24), whole(n, 24), whole(n), whole(131, dtype=np.float32), whole(131, n)
    program = compiled(fused, *arrays, target=target, **SMALL | {"bm": 128, "turns": 2, "blocks": 1})
    a, b, bias, scale, residual = map(wide, arrays)
    y = (a @ b.T + bias) * scale[:, None] + residual
    assert len(program.kernels) == 1
    for actual, expected in zip(program(*arrays), (y, y, y.clip(-100, 100), y > 0), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("k", "fields"), [(24, {"turns": 2}), (24, {"sweep": 2}), (328, {"bn": 256})])
def test_inputs_that_the_loop_cannot_hide_are_asked_of_the_cache(target, k, fields):
    a, b, base = whole(2, 70, k), whole(2, 264, k), whole(2, 70, 264)
    fields = SMALL | fields | {"input_stages": 0}
    program = compiled(lambda a, b, base: (a @ b.mT).named("acc") + base, a, b, base, target=target, **fields)
    assert "prefetch.global.L2" in program.kernels[0].assembly
    np.testing.assert_array_equal(program(a, b, base), wide(a) @ wide(b).swapaxes(1, 2) + wide(base))


@pytest.mark.parametrize(
    ("k", "fields"),
    [
        (24, {"input_stages": 1}),
        (24, {"input_stages": 3, "turns": 2, "bn": 96, "blocks": 1}),
        (24, {"input_stages": 1, "turns": 3, "bn": 32}),
        (72, {"input_stages": 2, "bm": 128, "warps_m": 8, "cluster": 2, "resident": 2, "sweep": 2}),
        (328, {"input_stages": 1, "bm": 128, "bn": 128, "stages": 2}),
    ],
)
def test_whole_inputs_wait_in_shared_memory(target, k, fields):
    def fused(a, b, base, shared, steps, odd, bias):
        return fg.matmul(a, b.mT, out_dtype=fg.float32).named("acc") + base + 3 * shared + steps * odd + bias

    a, b, base, shared = whole(2, 150, k), whole(2, 264, k), whole(2, 150, 264), whole(150, 264, dtype=np.float32)
    steps, odd = whole(2, 150, 288, dtype=np.int8)[..., 16:280], whole(2, 150, 265)[..., 1:]
    arrays = a, b, base, shared, steps, odd, whole(264)
    program = compiled(fused, *arrays, target=target, **SMALL | fields)
    assert "ldmatrix" in program.kernels[0].assembly and program.source().count(".sources[") == 3
    a, b, base, shared, steps, odd, bias = map(wide, arrays)
    np.testing.assert_array_equal(program(*arrays), a @ b.swapaxes(1, 2) + base + 3 * shared + steps * odd + bias)


@pytest.mark.parametrize("adds", [False, True])
def test_the_schedule_of_a_short_loop_gives_its_plan_again(target, adds):
    def function(a, b, base):
        return linear(a, b) + base if adds else linear(a, b)

    specs = [fg.spec(shape, fg.bfloat16) for shape in [(782, 64), (272, 64), (782, 272)]]
    program = compiled(function, *specs, target=target)
    assert bool(program.kernels[0].plan.input_stages) == adds
    again = fg.jit(function).compile(*specs, target=target, schedule=program.schedule)
    assert again.kernels[0].plan == program.kernels[0].plan


@pytest.mark.parametrize(("n", "bn", "splits"), [(67, 64, 1), (95, 96, 1), (83, 32, 2)])
def test_rows_that_start_anywhere_are_stored_in_wide_vectors(target, n, bn, splits):
    def products(a, b):
        y = (a @ b.mT).named("acc")
        return y, y.to(fg.int8), y.to(fg.float64)

    a, b = whole(2, 35, 72), whole(2, n, 72)
    program = compiled(products, a, b, target=target, **SMALL | {"bn": bn, "splits": splits})
    assert re.search(r"st\.global\.(v4\..32|v2\..64)", program.kernels[0].assembly)
    for actual in program(a, b):
        np.testing.assert_array_equal(actual, wide(a) @ wide(b).swapaxes(1, 2))


@pytest.mark.parametrize("transposed", [False, True])
def test_two_products_share_their_instructions(target, transposed):
    def gated(x, gate, up):
        return fg.maximum(linear(x, gate), 0).to(fg.float32) * (x @ up.T) + 1

    x, gate, up = whole(130, 40), whole(72, 40), whole(72, 40, seed=1)
    gate, up = map(np.asfortranarray, (gate, up)) if transposed else (gate, up)
    program = compiled(gated, x, gate, up, target=target, **SMALL | {"cluster": 2})
    assert [kernel.plan.atom for kernel in program.kernels] == [(64, 128, 16)]
    expected = np.maximum(wide(x) @ wide(gate).T, 0) * (wide(x) @ wide(up).T) + 1
    np.testing.assert_array_equal(program(x, gate, up), expected)


@pytest.mark.parametrize(
    "fields", [{"bm": 128, "turns": 2}, {"bm": 128, "warps_m": 8, "cluster": 2, "resident": 2, "sweep": 2}]
)
def test_row_reductions_never_store_the_product(target, fields):
    def nearest(a, b, offsets):
        scores = linear(a, b).to(fg.float32) - offsets
        return fg.argmax(scores, axis=1), fg.sum(scores, axis=1)

    a, b, offsets = whole(261, 48), whole(151, 48), whole(151, dtype=np.float32) + 100
    program = compiled(nearest, a, b, offsets, target=target, **SMALL | fields)
    scores = wide(a) @ wide(b).T - offsets
    assert "cp.async.bulk.commit_group" not in program.kernels[0].assembly
    for actual, expected in zip(program(a, b, offsets), (scores.argmax(1), scores.sum(1)), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_column_reduction_over_a_batch(target):
    def totals(a, b):
        return fg.sum((a @ b).named("acc").to(fg.float32) + 1, axis=(0, 1))

    a, b = whole(2, 150, 32), whole(2, 32, 72)
    program = compiled(totals, a, b, target=target, **SMALL | {"cluster": 2})
    np.testing.assert_array_equal(program(a, b), (wide(a) @ wide(b) + 1).sum((0, 1)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bm": 128, "bn": 256, "stages": 5}, r"B of shared memory; sm_90 has 232,448 B.*These fit: stages=4"),
        ({"bm": 256, "bn": 256, "stages": 2}, r"registers.*These fit: bm=256 with bn=128"),
        ({"bm": 96}, "a multiple of 64 rows, not 96"),
        ({"bn": 40}, "bn is a multiple of 32, not 40"),
        ({"cluster": 2, "blocks": 3}, "3 blocks are not whole clusters"),
        ({"turns": 2, "resident": 1}, "turns exclude"),
        ({"input_stages": 2}, "need an epilogue that reads a whole, aligned matrix"),
    ],
)
def test_refusals(target, fields, message):
    with pytest.raises(ScheduleError, match=message):
        compiled(linear, *[fg.spec((1024, 1024), fg.bfloat16)] * 2, target=target, **fields)


def _gelu(x, weight, bias):
    return fg.gelu(x @ weight.T + bias, approximate="tanh")


def _gated(x, gate, up):
    return fg.silu(x @ gate.T) * (x @ up.T)


def _nearest(points, centroids, norms):
    return fg.max((points @ centroids.T).to(fg.float32) - norms, axis=1)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (linear, [(3000, 2056), (5000, 2056)]),
        (_gelu, [(16384, 1024), (4096, 1024), (4096,)]),
        (_gated, [(8192, 2048)] * 3),
        (_nearest, [(131072, 128), (4096, 128), (4096,)]),
    ],
)
def test_default_kernels_assemble_cleanly(target, fn, shapes, tmp_path):
    ptxas = find_ptxas() or pytest.skip("needs ptxas")
    program = fg.jit(fn).compile(*(fg.spec(shape, fg.bfloat16) for shape in shapes), target=target)
    (kernel,) = (kernel for kernel in program.kernels if isinstance(kernel.plan, MmaTile))
    (tmp_path / "kernel.ptx").write_text(kernel.assembly)
    command = [ptxas, "-arch=sm_90a", "-v", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert kernel.plan.producer_warps == 4
    assert " 0 bytes spill stores" in report
    assert not re.search("serialized|ignored", report)
    # `setmaxnreg` waits for ever unless the block starts with the whole register file.
    threads = 32 * (4 + kernel.plan.warps_m * kernel.plan.turns)
    assert f"Used {65536 // threads // 8 * 8} registers" in report
