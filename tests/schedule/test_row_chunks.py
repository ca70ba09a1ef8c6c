"""A linear layer with cross-entropy and its gradients, for some of the rows at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
import flydsl.torch
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.runtime.program.execution import BufferPlan
from flydsl.schedule import RecordedSchedule
from flydsl.targets import TARGETS
from tests.support.graphs import normal


def loss(x, weight, bias, labels):
    return fg.mean(fg.cross_entropy((x @ weight.T + bias).named("logits").to(fg.float32), labels))


step = fg.value_and_grad(loss, (0, 1, 2))


@pytest.mark.parametrize("rows", [(7,), (3, 2)])
def test_chunks_give_the_loss_and_gradients_of_the_whole(rows):
    labels = np.random.default_rng(0).integers(0, 100, rows)
    labels.flat[3] = -100
    arrays = normal(*rows, 8), normal(100, 8), normal(100), labels
    program = step.compile(*arrays, target="gfx942", schedule=lambda s: s.chunk("logits", 2))
    assert max(buffer.size for buffer in program.buffers.temporaries if buffer.shape[-1:] == (100,)) <= 4 * 100

    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays[:3]]
    expected = F.cross_entropy(
        F.linear(*leaves).flatten(0, -2), torch.tensor(labels).flatten(), reduction="none"
    ).mean()
    value, gradients = program(*arrays)
    for actual, wanted in zip((value, *gradients), (expected, *torch.autograd.grad(expected, leaves)), strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=2e-6)
    saved = RecordedSchedule.from_json(program.schedule.to_json())
    assert 's.chunk("logits", 2)' in str(saved)
    assert [x.source for x in lower(program.function, program.target, saved).steps] == [
        x.source for x in program.lowered.steps
    ]


def test_large_logits_are_held_a_quarter_at_a_time_by_default():
    shapes, logits = ((8192, 512), (32768, 512)), 8192 * 32768 * 2
    gradient = fg.grad(lambda x, weight, labels: loss(x, weight, 0, labels), (0, 1))
    function = gradient.trace(*(fg.spec(shape, fg.bfloat16) for shape in shapes), fg.spec((8192,), fg.int64))
    lowered = lower(function, TARGETS["sm_90"])
    accumulator = 32768 * 512 * 4
    assert BufferPlan(lowered.inputs, lowered.outputs, lowered.steps, []).workspace_bytes < 1.25 * (
        logits / 4 + accumulator
    )


def test_logits_that_are_a_result_cannot_be_taken_in_chunks():
    with pytest.raises(ScheduleError, match=r"rows of y cannot be taken in chunks: all of \w+ is needed at once"):
        fg.jit(lambda x: (x @ x.T).named("y")).compile(
            normal(8, 8), target="gfx942", schedule=lambda s: s.chunk("y", 2)
        )


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


@pytest.mark.parametrize("is_linear", [True, False])
def test_pytorch_saves_the_gradients_instead_of_the_logits_if_they_are_linear_in_the_cotangent(is_linear):
    def fn(x, weight, labels):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits if is_linear else Clipped.apply(logits), labels)

    leaves = [torch.tensor(normal(512, 8, seed=seed), requires_grad=True) for seed in range(2)]
    labels, saved = torch.arange(512), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        result = torch.compile(fn, backend=flydsl.torch.backend, options={"early_gradients": True})(*leaves, labels)
    assert (max(saved) < 512 * 512) == is_linear
    torch.testing.assert_close(
        torch.autograd.grad(3 * result, leaves), torch.autograd.grad(3 * fn(*leaves, labels), leaves)
    )
