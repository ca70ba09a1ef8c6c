"""Attention whose batch, heads or lengths are known only at run time. One program takes each list of sizes."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.schedule import FlashAttention
from tests.support.attention import assert_accurate, documents, exact, operands, variant
from tests.support.dynamic import programs_of
from tests.support.graphs import pinned, plans


def check(function, expected, sizes, dynamic, target, plan=None, **fixed):
    jitted = fg.jit(function, dynamic=dynamic, target=target, schedule=plan and pinned(plan))
    for size in sizes:
        q, k, v, g = operands(**fixed | size)
        table = documents(len(q), max(q.shape[2], k.shape[2], 2))
        for result, value in zip(jitted(q, k, v, g, table), expected(q, k, v, g, table), strict=False):
            assert_accurate(result, value, q.dtype)
    (program,) = programs_of(jitted)
    return program


def over(sizes):
    """Makes every axis dynamic that differs among the sizes."""
    dims = {name: fg.Dim(max=max(size[name] for size in sizes)) for name in sizes[0]}
    own, other = {0: "batch", 2: "queries"}, {0: "batch", 2: "keys"}
    axes = {"q": own, "g": own, "k": other, "v": other, "table": {0: "batch"}}
    dynamic = {key: {axis: dims[name] for axis, name in each.items() if name in dims} for key, each in axes.items()}
    return dynamic | {"table": dynamic["table"] | {1: fg.Dim(max=1024)}}


def lengths(*pairs):
    return [{"queries": queries, "keys": keys} for queries, keys in pairs]


def forward(options, sizes, target, plan=None, **fixed):
    def function(q, k, v, g, table):
        out, lse = fg.flash_attention(q, k, v, **options(fg, q, k, table), return_lse=True)
        return out.named("out"), lse

    def expected(q, k, v, g, table):
        return exact(q, k, v, **options(np, q, k, table))

    return check(function, expected, sizes, over(sizes), target, plan, **fixed)


def named(name):
    return lambda xp, q, k, table: variant(name, xp, table)


@pytest.mark.emulated
@pytest.mark.parametrize(("name", "survey"), [("plain", 0), ("window", 0), ("alibi", 0), ("documents", 1)])
def test_variants(target, name, survey):
    sizes = lengths((131, 131), (2, 2), (1, 1), (64, 128), (70, 33), (5, 150))
    program = forward(named(name), sizes, target, FlashAttention(br=64, bc=32, splits=1), heads=2, key_heads=1)
    assert plans(program) == ["MaskSurvey"] * survey + ["FlashAttention"]


@pytest.mark.parametrize(
    "mask",
    [
        lambda m, n: lambda b, h, q, k: k <= q + (n - m),
        lambda m, n: lambda b, h, q, k: (2 * k >= q - 40 * h) & (3 * k < 2 * q + n - 90) & (q < m - 70),
        lambda m, n: lambda b, h, q, k: k == n - 1 - q,
        lambda m, n: lambda b, h, q, k: (k < n // 4) | (k // 48 == q // 48),
    ],
    ids=["last_with_last", "slanted", "antidiagonal", "prefix_and_chunks"],
)
def test_masks_that_use_the_lengths(target, mask):
    sizes, plan = lengths((140, 200), (200, 65), (3, 64)), FlashAttention(br=64, bc=32, splits=2)
    forward(lambda xp, q, k, table: {"mask_mod": mask(q.shape[2], k.shape[2])}, sizes, target, plan)


def test_hidden_tiles_are_not_read():
    def window(q, k, v):
        return fg.flash_attention(q, k, v, mask_mod=lambda b, h, i, j: j >= k.shape[2] - 64).named("out")

    jitted = fg.jit(window, dynamic={"k": [2], "v": [2]}, target="gfx942", schedule=pinned(FlashAttention(splits=1)))

    def requests(keys):
        with simulator.session() as run:
            jitted(*operands(heads=1, queries=16, keys=keys)[:3])
        return run.total.global_requests

    assert requests(1024) == requests(320) and len(programs_of(jitted)) == 1


@pytest.mark.parametrize("name", ["plain", "causal"])
def test_decoding_with_a_growing_cache(target, name):
    sizes = [{"batch": b, "queries": m, "keys": n} for b, m, n in [(2, 3, 700), (1, 1, 1), (3, 2, 129), (1, 4, 256)]]
    program = forward(named(name), sizes, target, heads=4, key_heads=2, dtype=np.float16)
    assert program.kernels[0].plan.splits > 1
    assert program.kernels[0].plan.tma == (target == "sm_90")


@pytest.mark.parametrize(
    ("name", "queries", "keys"),
    [("soft_cap", 140, 70), ("documents", 70, 270), pytest.param("causal", 9, 70, marks=pytest.mark.emulated)],
)
def test_gradients(target, name, queries, keys):
    def function(q, k, v, g, table):
        return fg.vjp(lambda *xs: fg.flash_attention(*xs, **variant(name, fg, table)), q, k, v)[1](g)

    def expected(q, k, v, g, table):
        return exact(q, k, v, g, **variant(name, np, table))

    sizes = lengths((queries, keys), (2, 64), (queries // 2, 3))
    check(function, expected, sizes, over(sizes), target, heads=2, key_heads=1)


def test_plain_code_with_dynamic_batch_and_heads(target):
    def function(q, k, v, g, table):
        n = q.shape[2]
        scores = fg.where(fg.arange(n)[:, None] >= fg.arange(n), q @ k.mT * 32**-0.5, -np.inf)
        return (fg.softmax(scores) @ v,)

    def expected(q, k, v, g, table):
        return exact(q, k, v, **variant("causal", np, table))

    sizes = [{"batch": b, "heads": h, "queries": n, "keys": n} for b, h, n in [(2, 3, 70), (3, 2, 129), (2, 2, 65)]]
    dynamic = {name: [0, 1, 2] for name in "qkvg"} | {"table": [0, 1]}
    assert plans(check(function, expected, sizes, dynamic, target)) == ["FlashAttention"]


def test_a_head_size_is_fixed_and_groups_of_heads_keep_their_size():
    jitted = fg.jit(lambda q, k, v: fg.flash_attention(q, k, v), dynamic={name: [1, 3] for name in "qkv"})
    for heads, key_heads, depth in [(4, 2, 16), (6, 3, 16), (6, 2, 16)]:
        q, k, v, _ = operands(heads=heads, key_heads=key_heads, queries=5, keys=9, depth=depth)
        with pytest.warns(RuntimeWarning, match="Python number") if key_heads == 2 else np.errstate():
            assert_accurate(jitted(q, k, v), exact(q, k, v)[0])
    assert len(programs_of(jitted)) == 2
