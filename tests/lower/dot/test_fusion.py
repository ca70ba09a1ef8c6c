"""Prologues, epilogues and reductions in a dot's kernel, and what the cost model keeps apart."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.schedule import BlockTile, MmaTile
from flydsl.targets import TARGETS
from tests.support.dots import matrix, operands, wide
from tests.support.graphs import BF16, assert_close, normal, plans, run, softmax

M, N, K = 45, 50, 72
RECORDS = [
    BlockTile(bm=32, bn=32, bk=8, tm=2, tn=4, splits=1),
    MmaTile(bm=32, bn=32, bk=32, warps_m=2, warps_n=2, splits=1),
]
engines = pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)


def product(a, b, name="acc"):
    return fg.matmul(a, b, out_dtype=fg.float32).named(name)


def fused(fn, *arrays, target, record, kernels=1, inlined=()):
    """Runs `fn` with the stage "acc" in the kernel of "out", and the `inlined` stages as its prologues."""

    def schedule(s):
        s["acc"].plan(record).compute_at("out", s["out"].axes[0])
        for name in inlined:
            s[name].compute_inline()

    program, result = run(fn, *arrays, target=target, schedule=schedule)
    assert (plans(program)[0], len(program.kernels)) == (type(record).__name__, kernels)
    return result


@engines
@pytest.mark.emulated
def test_epilogue_with_extra_inputs_and_outputs(target, record):
    def fn(a, b, bias, scale, residual):
        acc = product(a, b)
        return fg.tanh((acc + bias) * scale / 8) + residual.mT, acc.to(fg.bfloat16)

    arrays = (*operands(M, N, K, BF16), normal(N), normal(M, 1), normal(N, M))
    out, narrow = fused(fn, *arrays, target=target, record=record)
    a, b, bias, scale, residual = wide(*arrays)
    assert_close(out, np.tanh((a @ b + bias) * scale / 8) + residual.T, terms=K)
    assert_close(narrow, a @ b, terms=K)


@engines
def test_prologues_that_do_not_map_zero_to_zero(target, record):
    def fn(x, weight, scale):
        return product((x + 1).named("a"), (weight.to(fg.bfloat16).named("w") * scale).named("b")) * 2

    x, weight, scale = matrix(M, K, dtype=BF16), matrix(K, N, dtype=np.int8, order="t"), normal(N, dtype=BF16) / 64
    out = fused(fn, x, weight, scale.astype(BF16), target=target, record=record, inlined="abw")
    assert_close(out, 2 * np.matmul(*wide(x + BF16(1), weight.astype(BF16) * scale.astype(BF16))), terms=64 * K)


@engines
def test_gathered_and_padded_operands(target, record):
    def fn(table, ids, b):
        return product(fg.take(table, ids, axis=0), fg.concat([b, b[:8] * 2], axis=0)) * 2

    table, ids, b = matrix(9, 40, dtype=BF16), np.arange(21, dtype=np.int32) * 5 % 9, matrix(32, 24, dtype=BF16)
    out = fused(fn, table, ids, b, target=target, record=record)
    table, b = wide(table, b)
    assert_close(out, 2 * table[ids] @ np.concatenate([b, b[:8] * 2]), terms=64 * 40)


@engines
def test_two_dots_that_share_an_operand(target, record):
    def fn(x, gate, up):
        return fg.tanh(product(x, gate) / 8) * product(x, up, "other")

    arrays = (*operands(M, N, K, BF16), matrix(K, N, dtype=BF16, seed=2))
    x, gate, up = wide(*arrays)
    assert_close(fused(fn, *arrays, target=target, record=record), np.tanh(x @ gate / 8) * (x @ up), terms=64 * K)


@engines
@pytest.mark.emulated
def test_row_and_column_reductions(target, record):
    a, b = operands(M, N, K, BF16, batch=(2,))
    exact = np.matmul(*wide(a, b))
    # Every product is below zero, which is what a padded lane would hold.
    peaks = fused(lambda x, y: fg.max(product(x, y) - 99, axis=-1), a, b, target=target, record=record, kernels=2)
    assert_close(peaks, (exact - 99).max(-1), terms=K)
    sums = fused(lambda x, y: fg.sum(product(x, y) + 1, axis=(0, 1)), a, b, target=target, record=record, kernels=2)
    assert_close(sums, (exact + 1).sum((0, 1)), terms=16 * 2 * M * K)


@engines
def test_reductions_of_tuples(target, record):
    a, b = operands(M, N, K, BF16)
    exact = np.matmul(*wide(a, b))
    found = fused(lambda x, y: fg.argmax(product(x, y), axis=-1), a, b, target=target, record=record, kernels=2)
    np.testing.assert_array_equal(found, exact.argmax(-1))


def test_log_sum_exp_never_stores_the_product(target):
    def fn(x, y):
        acc = product(x, y)
        peak = fg.max(acc, axis=-1, keepdims=True)
        return peak[:, 0] + fg.log(fg.sum(fg.exp(acc - peak), axis=-1))

    a, b = operands(M, N, K, BF16)
    result = fused(fn, a, b, target=target, record=RECORDS[1], kernels=2)
    assert_close(result, np.logaddexp.reduce(np.matmul(*wide(a, b)), axis=-1), terms=16 * K)


def test_the_epilogue_of_split_sums_runs_once(target):
    a, b = operands(M, N, 4 * K, BF16)
    record = MmaTile(bm=32, bn=32, bk=32, warps_m=2, warps_n=2, splits=3)
    result = fused(lambda x, y: fg.max(product(x, y) + 1, axis=-1), a, b, target=target, record=record, kernels=2)
    assert_close(result, np.matmul(*wide(a, b)).max(-1) + 1, terms=16 * K)


def test_what_needs_whole_rows_gets_a_kernel_of_its_own_if_no_tile_spans_them(target):
    a, b = operands(8, 4100, 16, BF16)
    program, result = run(lambda x, y: fg.softmax(product(x, y) / 8, axis=-1), a, b, target=target)
    assert len(program.kernels) == 2
    np.testing.assert_allclose(result, softmax(np.matmul(*wide(a, b)) / 8), rtol=2e-5)


def default_plans(fn, *shapes, target):
    function = fg.jit(fn).trace(*(fg.spec(shape, fg.bfloat16) for shape in shapes))
    return [type(step.plan).__name__ for step in lower(function, TARGETS[target]).steps]


def test_large_products_take_their_epilogues(target):
    def gated(x, gate, up, bias):
        return fg.tanh(x @ gate.mT + bias) * (x @ up.mT)

    assert default_plans(gated, (4096, 2048), (4096, 2048), (4096, 2048), (4096,), target=target) == ["MmaTile"]


def test_what_lies_between_two_dots_is_the_epilogue_of_the_first():
    def block(x, gate, up, down):
        return (fg.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT

    found = default_plans(block, (8, 2048), (8192, 2048), (8192, 2048), (2048, 8192), target="sm_90")
    assert found.count("MmaTile") == 2


def test_merged_heads_need_no_copy():
    def project(q, w):
        return fg.reshape(fg.permute_dims(fg.flash_attention(q, q, q), (0, 2, 1, 3)), (2048, 1024)) @ w

    assert default_plans(project, (2, 16, 1024, 64), (1024, 1024), target="sm_90") == ["FlashAttention", "MmaTile"]


def test_a_temporary_with_odd_rows_is_padded_and_not_copied(target):
    def project(x, w):
        return fg.softmax(x) @ w

    assert "AligningCopy" not in default_plans(project, (4096, 5001), (5001, 1024), target=target)
    x, w = normal(70, 1029, dtype=BF16), normal(1029, 64, dtype=BF16)

    def schedule(s):
        s["weights"].compute_root()
        s["out"].plan(MmaTile(producer_warps=4) if target == "sm_90" else MmaTile())

    program, result = run(lambda x, w: product(fg.abs(x).named("weights"), w), x, w, target=target, schedule=schedule)
    assert program.lowered.steps[0].writes[0].strides == (1088, 1)
    assert_close(result, np.matmul(*wide(abs(x), w)), terms=1029)


def test_a_costly_prologue_is_not_repeated_for_every_tile(target):
    found = default_plans(lambda x, w: fg.tanh(fg.exp(x)) @ w, (4096, 4096), (4096, 4096), target=target)
    assert found == ["ElementwiseVector", "MmaTile"]
