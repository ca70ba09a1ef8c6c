"""CUDA and HIP graphs."""

import copy

import pytest
import torch

import flydsl.torch
from tests.torch.trainee import batches, losses, make_model


def replayed(function):
    return torch.compile(function, backend="flydsl", mode="reduce-overhead")


def test_host_tensors_run_without_a_graph_and_say_so():
    x = torch.randn(5)
    with pytest.warns(flydsl.torch.ReplayWarning, match="on cpu, not on one GPU"):
        torch.testing.assert_close(replayed(lambda x: x * 2 + 1)(x), x * 2 + 1)


@pytest.mark.gpu
@torch.no_grad()
def test_a_replay_sees_new_inputs_and_updates_buffers():
    total, expected = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    torch._dynamo.mark_static_address(total)

    def function(x, total):
        total += x.softmax(-1).sum(0)
        return x * total

    compiled = replayed(function)
    for _ in range(5):
        x = torch.randn(8, 64, device="cuda")
        with flydsl.torch.record() as report:
            torch.testing.assert_close(compiled(x, total), function(x, expected))
    torch.testing.assert_close(total, expected)
    assert not report.programs  # the last call launched nothing from Python


@pytest.mark.gpu
def test_each_replay_draws_new_random_numbers():
    function, x = replayed(lambda x: torch.nn.functional.dropout(x)), torch.ones(256, device="cuda")
    assert len({tuple(function(x).tolist()) for _ in range(5)}) == 5


@pytest.mark.gpu
def test_training():
    model = make_model().cuda()
    twin = copy.deepcopy(model)
    ours, eager = (
        losses(forward, torch.optim.SGD(each.parameters(), lr=0.3).step, each, batches("cuda"))
        for forward, each in ((replayed(model), model), (twin, twin))
    )
    assert ours == pytest.approx(eager, rel=1e-3)
