"""Epilogues that split, pair, concatenate and scatter a dot's columns, and those that are long enough to be loops."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.schedule import BlockTile, MmaTile
from flydsl.targets import TARGETS
from tests.support.dots import operands, wide
from tests.support.graphs import BF16, assert_close, normal, plans, run

M, N, K = 40, 96, 72


def product(a, b):
    return fg.matmul(a, b, out_dtype=fg.float32).named("acc")


def in_one_kernel(record, *others):
    def schedule(s):
        s["acc"].plan(record).compute_at("out", s["out"].axes[0])
        for name in others:
            s[name].compute_with("out")

    return schedule


HALVES = {"side by side": (np.s_[:, : N // 2], np.s_[:, N // 2 :]), "interleaved": (np.s_[:, ::2], np.s_[:, 1::2])}


@pytest.mark.emulated
@pytest.mark.parametrize("halves", HALVES)
def test_a_packed_gate_that_also_saves_its_input(target, halves):
    gate, up = HALVES[halves]

    def fn(a, b, bias):
        both = (product(a, b) + bias).named("both")
        return fg.relu(both[gate]) * both[up] / 64, both

    arrays = (*operands(M, N, K, BF16), normal(N))
    program, (out, both) = run(fn, *arrays, target=target, schedule=in_one_kernel(MmaTile(splits=1), "both"))
    a, b, bias = wide(*arrays)
    assert plans(program) == ["MmaTile"] and "chain" not in program.source()
    assert_close(both, a @ b + bias, terms=16 * K)
    assert_close(out, np.maximum(*wide(both[gate]), 0) * both[up] / 64)


def test_two_dots_are_concatenated(target):
    def fn(a, b, c):
        return fg.concat([product(a, b), -fg.matmul(a, c, out_dtype=fg.float32).named("other")], axis=-1)

    arrays = (*operands(M, 32, K, BF16), normal(K, 32, dtype=BF16))
    program, out = run(fn, *arrays, target=target, schedule=in_one_kernel(BlockTile(splits=1), "other"))
    a, b, c = wide(*arrays)
    assert plans(program) == ["BlockTile"]
    assert_close(out, np.concatenate([a @ b, -(a @ c)], -1), terms=16 * K)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_dot_is_written_to_rows_of_a_cache(target, splits):
    def fn(a, b, cache, places):
        return fg.scatter(cache, (places,), product(a, b).reshape(M, 3, 32))

    places = np.random.default_rng(0).permutation(64)[:M].astype(np.int32) - 32
    arrays = (*operands(M, N, K, BF16), normal(64, 3, 32))
    program, out = run(fn, *arrays, places, target=target, schedule=in_one_kernel(MmaTile(splits=splits, bk=32)))
    a, b, cache = wide(*arrays)
    cache[places] = (a @ b).reshape(M, 3, 32)
    assert plans(program).count("MmaTile") == 1 and len(program.kernels) <= 1 + splits
    assert_close(out, cache, terms=16 * K)


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_a_large_packed_gate_is_one_kernel_by_default(target):
    def swiglu(x, w):
        gate, up = fg.split(x @ w.mT, 2, axis=-1)
        return fg.silu(gate) * up

    specs = fg.spec((8192, 1024), fg.bfloat16), fg.spec((8192, 1024), fg.bfloat16)
    (kernel,) = lower(fg.jit(swiglu).trace(*specs), TARGETS[target]).scheduled.kernels
    assert len(kernel.region.products) == 2


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize("input_stages", [0, 2])
def test_a_long_epilogue_is_a_loop_over_pieces(target, input_stages):
    def fn(a, b, bias, residual):
        out = fg.tanh(fg.erf(fg.sin(product(a, b) / 16 + bias)) + residual)
        return out, fg.max(out, axis=-1).named("largest")

    arrays = (*operands(150, 120, 64, BF16), normal(120), normal(150, 120))
    record = MmaTile(bm=128, bn=128, warps_m=4, turns=1, blocks=1, input_stages=input_stages, producer_warps=4)
    program, (out, largest) = run(fn, *arrays, target=target, schedule=in_one_kernel(record, "largest"))
    expected, _ = fg.jit(fn).reference(*arrays)
    assert "LoopedEpilogue" in program.kernels[0].source
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_array_equal(largest, out.max(-1))
