"""`fg.loop`: what it means, what it refuses, and its gradients."""

import numpy as np
import pytest
import torch

import flydsl.graph as fg
from flydsl.errors import ArgumentError, TraceError
from flydsl.lower import lower
from flydsl.schedule import StateLoop
from flydsl.targets import TARGETS
from tests.support.graphs import normal


@pytest.mark.parametrize("reverse", [False, True])
def test_it_is_a_python_loop_over_nested_values(reverse):
    h, xs, weight = normal(3, 4), normal(3, 5, 4), normal(4, 4)

    def step(xp, weight, state, x):
        h = xp.tanh(state["h"] @ weight + x[0] * x[1])
        return {"count": state["count"] + 1, "h": h}, (h.sum(-1), None)

    @fg.jit
    def run(h, xs, weight):
        return fg.loop(lambda *a: step(fg, weight, *a), {"h": h, "count": 0}, (xs, xs + 1), axis=1, reverse=reverse)

    state, ys = {"h": h, "count": 0}, np.zeros((3, 5), np.float32)
    for t in range(5)[:: -1 if reverse else 1]:
        state, (ys[:, t], _) = step(np, weight, state, (xs[:, t], xs[:, t] + 1))
    for last, (sums, nothing) in (run(h, xs, weight), run.reference(h, xs, weight)):
        assert last["count"] == 5 and nothing is None
        np.testing.assert_allclose(last["h"], state["h"], atol=1e-5)
        np.testing.assert_allclose(sums, ys, atol=1e-5)


def test_it_takes_a_length_no_state_or_no_steps():
    @fg.jit
    def run(x):
        doubled, _ = fg.loop(lambda h, _: (2 * h, None), x, length=3)
        _, ranked = fg.loop(lambda _, row: (None, row - fg.max(row)), None, x)
        return doubled, ranked, *fg.loop(lambda h, row: (h + row, h), x[0], x[:0])

    doubled, ranked, unchanged, empty = run(x := normal(4, 6))
    np.testing.assert_array_equal(doubled, 8 * x)
    np.testing.assert_array_equal(ranked, x - x.max(1, keepdims=True))
    np.testing.assert_array_equal(unchanged, x[0])
    assert empty.shape == (0, 6)


def test_parts_of_the_state_and_the_sequences_may_be_empty():
    fn = fg.jit(lambda h, xs: fg.loop(lambda s, x: ((2 * s[0] + fg.sum(x), s[1]), None), (h, h[:0]), xs)[0])
    full, empty = fn(h := normal(4), normal(3, 0))
    assert np.array_equal(full, 8 * h) and empty.shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fg.loop(lambda h, r: h + r, x[0], x), TraceError, "must return the next state and a y"),
        (lambda x: fg.loop(lambda h, r: ((h, r), None), x[0], x), TraceError, "not nested like init"),
        (lambda x: fg.loop(lambda h, r: (h + r, None), 0.0, x), TraceError, r"init from float32\[\] into float32\[6\]"),
        (lambda x: fg.loop(lambda h, r: (h > r, None), x[0], x), TraceError, "keep its shape and dtype"),
        (lambda x: fg.loop(lambda h, r: (h, None), x[0], (x, x.T)), ArgumentError, r"xs\[0\] has 4, and xs\[1\] has 6"),
        (lambda x: fg.loop(lambda h, r: (h, None), x[0]), ArgumentError, "needs xs or a length"),
        (lambda x: fg.loop(lambda h, r: (h, None), x[0], length=-1), ArgumentError, "negative"),
    ],
)
def test_a_mistake_is_an_error_at_its_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        fg.jit(call).trace(normal(4, 6))
    assert caught.value.location.file == __file__


def test_a_value_of_one_step_cannot_leave_the_loop():
    @fg.jit
    def leaking(x):
        seen = []
        fg.loop(lambda h, row: (seen.append(h + row) or h, None), x[0], x)
        return seen[0]

    with pytest.raises(TraceError, match="only inside its loop"):
        leaking(normal(4, 6))


def _gated(xp, stop, weight, h, x):
    h = xp.sigmoid(h @ weight + x) * stop(h)
    return h, xp.softmax(h, -1)


def _loss(h, xs, weight):
    last, ys = fg.loop(lambda *a: _gated(fg, fg.stop_gradient, weight, *a), h, xs, axis=1, reverse=True)
    return fg.sum(last) + fg.sum(ys * ys * xs)


def _loss_in_torch(h, xs, weight):
    total = 0
    for x in xs.unbind(1)[::-1]:
        h, y = _gated(torch, torch.detach, weight, h, x)
        total = total + (y * y * x).sum()
    return total + h.sum()


def test_gradients_reach_the_state_the_sequences_and_captured_tensors(target):
    arrays = normal(3, 8), normal(3, 4, 8), normal(8, 8)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(_loss_in_torch(*leaves), leaves)
    for actual, wanted in zip(fg.grad(_loss, (0, 1, 2))(*arrays), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-6)


def test_the_gradient_of_a_recurrent_layer_keeps_its_batch_apart_and_runs_forward_once():
    def loss(weight, h, xs):
        return fg.sum(fg.loop(lambda h, x: (h := fg.tanh(h @ weight + x), h), h, xs)[1] ** 2)

    specs = (fg.spec(shape, fg.bfloat16) for shape in ((32, 32), (4096, 32), (9, 4096, 32)))
    steps = lower(fg.value_and_grad(loss).trace(*specs), TARGETS["gfx950"]).steps
    assert [step.plan.tile[0] < 4096 for step in steps if isinstance(step.plan, StateLoop)] == [True, True]


def test_a_gradient_takes_dynamic_sizes():
    gradient = fg.grad(_loss, 2)
    dynamic = fg.jit(lambda h, xs, weight: gradient(h, xs, weight), dynamic={"h": [0], "xs": [0, 1]})
    arrays = normal(3, 4), normal(3, 5, 4), normal(4, 4)
    np.testing.assert_allclose(dynamic(*arrays), gradient.reference(*arrays), atol=2e-6)


def test_second_derivatives_keep_the_rules_inside_the_step():
    h, xs, weight = (normal(*shape, dtype=np.float64) for shape in ((2, 3), (2, 3, 3), (3, 3)))
    actual = fg.grad(lambda w, h, xs: fg.sum(fg.grad(_loss, 1)(h, xs, w) ** 2)).reference(weight, h, xs)
    h, xs, weight = (torch.tensor(x, requires_grad=True) for x in (h, xs, weight))
    (first,) = torch.autograd.grad(_loss_in_torch(h, xs, weight), xs, create_graph=True)
    np.testing.assert_allclose(actual, torch.autograd.grad((first**2).sum(), weight)[0], atol=1e-12)


def test_pytorch_differentiates_a_loop():
    ours, theirs = ([torch.tensor(normal(*s), requires_grad=True) for s in ((3, 8), (3, 4, 8), (8, 8))] for _ in "ab")
    fg.jit(_loss)(*ours).backward()
    _loss_in_torch(*theirs).backward()
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])
