"""Chains in one kernel: dots that feed dots, passes over whole rows before and after them, and moved columns."""

import itertools

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import MmaTile
from flydsl.schedule.report.explain import explain
from flydsl.targets import TARGETS
from tests.support.dots import matrix, wide
from tests.support.graphs import BF16, normal, plans, run, softmax

F16 = np.float16
each_engine = pytest.mark.parametrize("target", ["sm_90", "gfx950"])


def weight(k, n, order="t", dtype=BF16, batch=(), seed=0):
    stored = matrix(*batch, k, n, order=order, seed=seed) * np.float32(k**-0.5)
    return stored.astype(dtype, order="K")


def linear(x, w, name="first"):
    return (x @ w).named(name)


def together(*names, beside=(), **fields):
    """The schedule that computes these stages in the kernel of "out"."""

    def schedule(s):
        for name in names or ["first"]:
            s[name].compute_at("out", s["out"].axes[0])
        for name in beside:
            s[name].compute_with("out")
        if fields:
            s["out"].plan(MmaTile(**fields))

    return schedule


def chained(fn, *arrays, target, names=(), **fields):
    program, result = run(fn, *arrays, target=target, schedule=together(*names, **fields))
    (kernel,) = program.kernels
    assert "blocks.matmul.chain" in kernel.source
    return result


def assert_near(actual, expected):
    """Each stage rounds to 16 bits, so the error is a few of the largest element's last places."""
    assert actual.shape == expected.shape
    eps = 2.0**-8 if actual.dtype == BF16 else 2.0**-11
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=4 * eps * np.abs(expected).max())


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("widths", "order", "dtype"),
    [((64, 64, 64, 64), "t", BF16), ((72, 40, 136, 24), "n", F16), ((3, 50, 21, 1), "t", BF16)],
)
def test_layers_with_biases_and_activations(target, widths, order, dtype):
    def mlp(x, w0, b0, w1, b1, w2):
        return fg.sigmoid(fg.relu(linear(x, w0) + b0) @ w1 + b1) @ w2  # sigmoid does not keep the padding at zero

    weights = [weight(k, n, order, dtype, seed=k) for k, n in itertools.pairwise(widths)]
    biases = [normal(n, dtype=dtype) for n in widths[1:3]]
    arrays = normal(70, widths[0], dtype=dtype), weights[0], biases[0], weights[1], biases[1], weights[2]
    x, w0, b0, w1, b1, w2 = wide(*arrays)
    expected = 1 / (1 + np.exp(-(np.maximum(x @ w0 + b0, 0) @ w1 + b1))) @ w2
    assert_near(chained(mlp, *arrays, target=target), expected)


@each_engine
def test_a_chain_rounds_as_separate_kernels_do(target):
    """Whole numbers make every sum exact, so only the roundings between the dots could differ."""

    def twice(x, w0, w1):
        return linear(x, w0) @ w1

    rng = np.random.default_rng(0)
    x, w0, w1 = (rng.integers(-9, 10, shape).astype(BF16) for shape in ((40, 48), (48, 32), (32, 16)))
    hidden = np.matmul(*wide(x, w0)).astype(BF16)
    assert (hidden != np.matmul(*wide(x, w0))).any()
    np.testing.assert_array_equal(chained(twice, x, w0, w1, target=target), np.matmul(*wide(hidden, w1)).astype(BF16))


@each_engine
def test_each_matrix_of_a_batch_has_its_own_weights(target):
    def fn(q, k, v, w):
        return (fg.tril(linear(q, k)) @ v) @ w

    arrays = normal(2, 40, 32, dtype=BF16), weight(32, 40, batch=(2,)), weight(40, 24, "n", batch=(2,)), weight(24, 16)
    q, k, v, w = wide(*arrays)
    assert_near(chained(fn, *arrays, target=target), np.tril(q @ k) @ v @ w)


@pytest.mark.emulated
def test_a_norm_after_a_dot_stores_its_input_and_its_statistics(target):
    def fn(x, w, residual, scale):
        total = (linear(x, w) + residual).named("total")
        return fg.layer_norm(total, scale), total, fg.max(total, axis=-1).named("largest")

    arrays = normal(45, 200, dtype=BF16), weight(200, 88), normal(45, 88, dtype=BF16) + BF16(3), normal(88, dtype=BF16)
    out, total, largest = chained(fn, *arrays, target=target, beside=["largest"])
    x, w, residual, scale = wide(*arrays)
    assert_near(total, x @ w + residual)
    assert_near(out, layer_norm(*wide(total)) * scale)
    np.testing.assert_array_equal(largest, total.max(-1))


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize(("n", "fields"), [(150, {"bn": 32}), (180, {"bn": 96, "turns": 2})])
def test_a_cluster_reduces_the_rows_of_its_tiles(target, n, fields):
    def fn(x, w, residual):
        scores = linear(x, w) + residual
        return fg.softmax(scores), fg.sum(scores.to(fg.float32), axis=-1).named("sum")

    fields = {"bm": 64, "warps_m": 4, "blocks": -(-n // fields["bn"])} | fields
    arrays = (
        normal(3 * fields["bm"] - 7, 72, dtype=F16),
        weight(72, n, dtype=F16),
        normal(3 * fields["bm"] - 7, n, dtype=F16),
    )
    with simulator.session(seed=1):
        out, total = chained(fn, *arrays, target=target, beside=["sum"], **fields)
    x, w, residual = wide(*arrays)
    assert_near(out, softmax(x @ w + residual))
    np.testing.assert_allclose(total, (x @ w + residual).sum(-1), atol=0.05)


@each_engine
def test_a_norm_before_a_dot(target):
    def fn(x, scale, w):
        return fg.rms_norm(x, scale).named("normed") @ w

    arrays = normal(50, 56, dtype=BF16), normal(56, dtype=BF16), weight(56, 168)
    x, scale, w = wide(*arrays)
    assert_near(chained(fn, *arrays, target=target, names=["normed"], bn=64, sweep=3), rms_norm(x) * scale @ w)


@each_engine
@pytest.mark.parametrize("names", [["first", "up"], ["first", "down"]])
def test_a_sum_of_dots_with_no_operand_in_common(target, names):
    def lora(x, w, down, up):
        return linear(x, w) + 1.5 * linear(linear(x, down, "down"), up, "up")

    arrays = normal(70, 200, dtype=BF16), weight(200, 120), weight(200, 8), weight(8, 120)
    program, out = run(lora, *arrays, target=target, schedule=together(*names, bn=64))
    x, w, down, up = wide(*arrays)
    assert "blocks.matmul.chain" in program.kernels[-1].source
    assert_near(out, x @ w + 1.5 * (x @ down @ up))


def halves(x, cos, sin, concat):
    low, high = x[..., :32], x[..., 32:]
    return x * cos + concat([-high, low], -1) * sin


def pairs(x, cos, sin, concat):
    even, odd = x[..., ::2, None], x[..., 1::2, None]
    return x * cos + concat([-odd, even], -1).reshape(x.shape) * sin


@each_engine
@pytest.mark.parametrize("rotate", [halves, pairs])
def test_a_norm_of_each_head_and_a_rotation(target, rotate):
    def fn(x, w, cos, sin):
        heads = fg.rms_norm(linear(x, w).reshape(2, 24, 3, 64))
        return rotate(fg.permute_dims(heads, (0, 2, 1, 3)), cos, sin, fg.concat)

    arrays = (
        normal(2, 24, 40, dtype=BF16),
        weight(40, 192),
        normal(24, 64, dtype=BF16),
        normal(24, 64, dtype=BF16, seed=1),
    )
    x, w, cos, sin = wide(*arrays)
    expected = rotate(rms_norm((x @ w).reshape(2, 24, 3, 64)).transpose(0, 2, 1, 3), cos, sin, np.concatenate)
    assert_near(chained(fn, *arrays, target=target), expected)


@each_engine
def test_packed_heads_are_split_rotated_and_written_to_a_cache(target):
    def fn(x, w, cos, sin, cache, places):
        q, k = fg.split(linear(x, w).reshape(20, 3, 64), [2, 1], axis=1)
        rotated = halves(k, cos, sin, fg.concat)
        return halves(q, cos, sin, fg.concat), fg.scatter(cache, (places,), rotated).named("cache")

    places = np.random.default_rng(0).permutation(32)[:20].astype(np.int32)
    tables = normal(20, 1, 64, dtype=BF16), normal(20, 1, 64, dtype=BF16, seed=1)
    arrays = normal(20, 40, dtype=BF16), weight(40, 192), *tables, normal(32, 1, 64, dtype=BF16)
    program, (q, written) = run(fn, *arrays, places, target=target, schedule=together(beside=["cache"], bn=64))
    x, w, cos, sin, cache = wide(*arrays)
    expected = halves((x @ w).reshape(20, 3, 64), cos, sin, np.concatenate)
    cache[places] = expected[:, 2:]
    assert len(program.kernels) == 2  # the first copies the cache
    assert_near(q, expected[:, :2])
    assert_near(written, cache)


@each_engine
def test_a_packed_result_is_stored_whole_beside_its_rotated_part(target):
    def fn(x, w, cos, sin):
        packed = linear(x, w)
        heads = fg.permute_dims(packed[..., :128].reshape(2, 64, 2, 64), (0, 2, 1, 3))
        return halves(heads, cos, sin, fg.concat), packed

    tables = normal(64, 64, dtype=BF16), normal(64, 64, dtype=BF16, seed=1)
    arrays = normal(2, 64, 24, dtype=BF16), weight(24, 192), *tables
    program, (q, packed) = run(fn, *arrays, target=target, schedule=together(bm=64, bn=64))
    x, w, cos, sin = wide(*arrays)
    products = program.lowered.scheduled.kernels[0].region.tile_products
    assert sorted(product.width for product in products) == [64, 128]  # so no column is multiplied twice
    assert_near(packed, x @ w)
    assert_near(q, halves((x @ w)[..., :128].reshape(2, 64, 2, 64).transpose(0, 2, 1, 3), cos, sin, np.concatenate))


@each_engine
def test_blocks_of_columns_are_scaled_by_their_largest_element(target):
    def fn(x, w):
        blocks = linear(x, w).reshape(30, 6, 32).to(fg.float32)
        largest = fg.max(abs(blocks), axis=-1, keepdims=True).named("largest")
        return (blocks / largest).to(fg.bfloat16), largest

    arrays = normal(30, 40, dtype=BF16), weight(40, 192)
    out, largest = chained(fn, *arrays, target=target, bn=128)
    blocks = np.matmul(*wide(*arrays)).reshape(30, 6, 32)
    np.testing.assert_allclose(largest, abs(blocks).max(-1, keepdims=True), rtol=2**-7)
    assert_near(out, blocks / largest)


@each_engine
def test_a_gate_and_a_skip_between_two_dots(target):
    def fn(x, w0, w1):
        gate, up = fg.split(linear(x, w0), 2, axis=-1)
        return fg.concat([fg.silu(gate) * up, x], -1) @ w1

    arrays = normal(33, 24, dtype=BF16), weight(24, 96), weight(72, 40)
    x, w0, w1 = wide(*arrays)
    gate, up = np.split(x @ w0, 2, -1)
    assert_near(chained(fn, *arrays, target=target), np.concatenate([silu(gate) * up, x], -1) @ w1)


@each_engine
def test_a_loop_takes_a_wide_gated_layer_in_parts(target):
    def fn(x, gate, up, down):
        normed = fg.rms_norm(x).named("normed")
        hidden = (fg.silu(normed @ gate) * (normed @ up)).named("hidden")
        return hidden @ down + x, hidden

    arrays = normal(40, 24, dtype=BF16), weight(24, 280), weight(24, 280, seed=1), weight(280, 24)
    out, hidden = chained(fn, *arrays, target=target, names=["normed"])
    x, gate, up, down = wide(*arrays)
    assert_near(hidden, silu(rms_norm(x) @ gate) * (rms_norm(x) @ up))
    assert_near(out, np.matmul(*wide(hidden, down)) + x)


@each_engine
def test_loops_find_the_norm_of_long_rows_before_a_narrow_dot(target):
    def fn(x, scale, w):
        wide_x = x.to(fg.float32)
        centred = wide_x - fg.mean(wide_x, axis=-1, keepdims=True).named("mean")
        return (centred * fg.rsqrt(fg.mean(centred * centred, axis=-1, keepdims=True))).to(x.dtype) * scale @ w

    arrays = normal(20, 408, dtype=BF16) + BF16(2), normal(408, dtype=BF16), weight(408, 16)
    x, scale, w = wide(*arrays)
    assert_near(chained(fn, *arrays, target=target, names=["mean"]), layer_norm(x) * scale @ w)


@pytest.mark.parametrize("target", ["gfx942"])
@pytest.mark.parametrize(("donated", "kernels"), [("x", 2), ("residual", 1)])
def test_a_chain_overwrites_only_what_no_other_tile_reads(target, donated, kernels):
    def fn(x, residual, w):
        return (linear(x, w) + linear(w[:24], w, "second") + residual).named("out")

    arrays = normal(24, 128, dtype=BF16), normal(24, 128, dtype=BF16, seed=1), weight(128, 128)
    x, residual, w = wide(*arrays)
    program = fg.jit(fn, donate=donated).compile(*arrays, target=target, schedule=together("first", "second", bn=64))
    assert_near(program(*arrays), x @ w + w[:24] @ w + residual)
    assert len(program.kernels) == kernels  # the second is a copy


@pytest.mark.parametrize("target", ["sm_90"])
def test_large_weights_that_tma_cannot_read_are_copied_first(target, monkeypatch):
    monkeypatch.setattr("flydsl.schedule.plans.chain.planning.MIN_WORK", 0)
    arrays = normal(20, 20, dtype=BF16), weight(20, 260), weight(260, 20)

    def fn(x, up, down):
        return fg.relu(linear(x, up)) @ down

    program, out = run(fn, *arrays, target=target, schedule=together())
    x, up, down = wide(*arrays)
    assert plans(program)[0] == "AligningCopy" and program.kernels[-1].plan.producer_warps == 4
    assert_near(out, np.maximum(x @ up, 0) @ down)


@each_engine
def test_dynamic_rows(target):
    def fn(x, w0, w1):
        return fg.layer_norm(fg.relu(linear(x, w0)) @ w1 + x).named("out")

    weights = weight(32, 48), weight(48, 32)
    jitted = fg.jit(fn, dynamic={"x": {0: fg.Dim(max=1000)}})
    program = jitted.compile(normal(9, 32, dtype=BF16), *weights, target=target, schedule=together())
    assert len(program.kernels) == 1
    for rows in (1, 150):
        x, w0, w1 = wide(given := normal(rows, 32, dtype=BF16), *weights)
        assert_near(program(given, *weights), layer_norm(np.maximum(x @ w0, 0) @ w1 + x))


def planned(fn, target, *shapes, schedule=None):
    specs = (fg.spec(shape, fg.bfloat16) for shape in shapes)
    return lower(fg.jit(fn).trace(*specs), TARGETS[target], schedule).scheduled.kernels


def three_layers(x, w):
    return (fg.relu(fg.relu(linear(x, w)) @ w) @ w).named("out")


def normed_sum(x, w):
    return fg.layer_norm(linear(x, w) + x).named("out")


@each_engine
@pytest.mark.parametrize(
    ("fn", "width", "kernels"), [(three_layers, 72, 1), (normed_sum, 768, 1), (three_layers, 1024, 3)]
)
def test_narrow_rows_are_chained_by_default(target, fn, width, kernels):
    assert len(planned(fn, target, (65536, width), (width, width))) == kernels


def test_explain_lists_the_steps():
    shapes = fg.spec((65536, 768), fg.bfloat16), fg.spec((768, 768), fg.bfloat16)
    text = explain(lower(fg.jit(normed_sum).trace(*shapes), TARGETS["sm_90"]).scheduled)
    assert text.count("reduce add over the cluster") >= 2 and "pipelined loop of 12 steps" in text


@pytest.mark.parametrize(
    ("target", "fn", "fields", "message"),
    [
        ("gfx942", normed_sum, {"bn": 64}, "one block holds a row that is reduced, so bn is 256"),
        ("sm_90", normed_sum, {"bn": 64, "cluster": 2}, "a row's tiles are one cluster"),
        ("sm_90", three_layers, {"splits": 2}, "cannot be split"),
        ("sm_90", three_layers, {"bm": 256, "warps_m": 4}, "registers"),
    ],
)
def test_a_chain_that_does_not_fit_is_refused_at_its_line(target, fn, fields, message):
    with pytest.raises(ScheduleError, match=rf"test_chains.py:\d+: .*{message}"):
        planned(fn, target, (512, 256), (256, 256), schedule=together(**fields))


def test_a_row_that_no_cluster_spans_stays_apart():
    function = fg.jit(lambda x, w: fg.softmax((x @ w.T).to(fg.float32)))
    graph = function.trace(fg.spec((2048, 256), fg.bfloat16), fg.spec((8192, 256), fg.bfloat16))
    assert len(lower(graph, TARGETS["sm_90"]).steps) > 1
