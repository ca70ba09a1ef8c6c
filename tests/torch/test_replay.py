"""CUDA and HIP graphs."""

import copy

import pytest
import torch

import flydsl.torch
from flydsl.torch.run import replay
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


def scaled(x, factor):
    return (x * factor).sin() * torch.tensor(1.001) + factor * 2


def test_scalars_on_the_host_move_to_the_device(monkeypatch):
    devices = []
    monkeypatch.setattr(replay, "obstacle", lambda module: devices.append(replay.devices_of(module)) or "of a test")
    function, x = replayed(scaled), torch.randn(4, device="meta", requires_grad=True)
    with pytest.warns(flydsl.torch.ReplayWarning):
        for factor in (1.5, 2.5, 3.5):
            function(x, factor).sum().backward()
    assert devices == [{x.device}] * 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::flydsl.torch.ReplayWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_float_that_changes_is_replayed(dtype):
    function, x = replayed(scaled), torch.randn(64, device="cuda", dtype=dtype, requires_grad=True)
    for factor in (1.501, 2.502, 3.503, 4.504, 5.505, 6.506):
        torch.compiler.cudagraph_mark_step_begin()
        with flydsl.torch.record() as report:
            results = [(y := run(x, factor), torch.autograd.grad(y.sum(), x)) for run in (function, scaled)]
        torch.testing.assert_close(*results)
        del y, results
    assert not report.programs
