"""What fuses, at full size. Nothing here is run."""

import pytest

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.schedule.report.explain import explain
from flydsl.targets import get_target

N = 8192


def lowered(fn, *shapes, dtype=fg.float32, target="gfx942"):
    return lower(fg.jit(fn).trace(*(fg.spec(shape, dtype) for shape in shapes)), get_target(target))


def temporaries(result):
    return [buffer for step in result.steps for buffer in step.writes if buffer.role == "temporary"]


def test_a_softmax_written_out_is_the_same_kernel_as_the_composite():
    def by_hand(x):
        e = fg.exp(x - fg.max(x, axis=-1, keepdims=True))
        return e / fg.sum(e, axis=-1, keepdims=True)

    (mine,), (theirs,) = (lowered(fn, (N, 1000)).steps for fn in (by_hand, fg.softmax))
    assert mine.source == theirs.source


def test_outputs_that_share_an_input_share_a_kernel():
    assert len(lowered(lambda x: (x + 1, fg.exp(x), fg.sum(x, axis=1)), (N, N)).steps) == 1
    assert len(lowered(lambda x, y: (x + 1, y + 1), (N, N), (N, 7)).steps) == 2


def test_a_cheap_value_is_recomputed_rather_than_stored():
    def fn(x):
        wide = x.to(fg.float32) * 3
        return wide - fg.sum(wide)

    assert all(buffer.size < N for buffer in temporaries(lowered(fn, (N, N), dtype=fg.bfloat16)))


def test_a_value_of_many_inputs_is_stored_rather_than_recomputed():
    def fn(a, b, c, d):
        total = a + b + c + d
        return total - fg.sum(total)

    result = lowered(fn, *[(N, N)] * 4)
    assert [buffer.size for buffer in temporaries(result)].count(N * N) == 1


def test_a_costly_value_is_not_recomputed_across_a_broadcast():
    def fn(x, v):
        for _ in range(8):
            v = fg.sin(fg.erf(v))
        return x + v

    assert [buffer.shape for buffer in temporaries(lowered(fn, (N, N), (N,)))] == [(N,)]


def test_one_long_row_is_spread_over_blocks_rather_than_fused():
    result = lowered(fg.softmax, (1, 1 << 26))
    assert [type(step.plan).__name__ for step in result.steps] == [
        "ReductionTree",
        "ReductionTree",
        "ElementwiseVector",
    ]
    assert "one kernel for both would be slower" in explain(result.scheduled)


def test_a_kernel_that_must_run_between_two_keeps_them_apart():
    def fn(x):
        first = fg.exp(x)
        return first, first - fg.sum(first, axis=0) / fg.sum(first, axis=1, keepdims=True).T

    result = lowered(fn, (N, N))
    assert len(result.steps) > 1
    assert "not fused" in explain(result.scheduled)


def test_a_permuted_input_is_reduced_in_memory_order():
    (first, _) = lowered(lambda x: fg.sum(x.T), (N, N)).steps
    assert "counting" not in first.source


def test_indices_widen_only_when_a_tensor_needs_it():
    assert "Index = fx.Uint32" in lowered(lambda x: x + 1, (1 << 30,), dtype=fg.int8).steps[0].source
    assert "Index = fx.Uint64" in lowered(lambda x: x + 1, ((1 << 32) + 8,), dtype=fg.int8).steps[0].source


@pytest.mark.parametrize(
    "step",
    [
        lambda x: fg.tanh(x) * x,
        lambda x: x + fg.roll(x, 1, axis=0),
        lambda x: x.reshape((20, 3)).T.reshape((6, 10)).T.reshape((6, 10)),
        fg.softmax,
    ],
    ids=["diamonds", "stencil", "shuffles", "reductions"],
)
def test_deep_graphs_are_cut_into_kernels_of_bounded_size(step):
    def fn(x):
        for _ in range(40):
            x = step(x)
        return x

    steps = lowered(fn, (6, 10)).steps
    assert len(steps) <= 30
    assert max(len(step.source) for step in steps) < 200_000
