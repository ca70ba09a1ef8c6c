"""Backward graphs, autocast, optimisers, random numbers and several processes."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flydsl.torch
from tests.torch.trainee import STEPS, batches, losses, make_model


def compiled(function, **options):
    return torch.compile(function, backend="flydsl", options={"fallback": False, **options})


def test_the_loss_follows_eagers_with_a_compiled_optimiser(machine):
    model = make_model().to(machine)
    twin = copy.deepcopy(model)
    optimiser, eager_optimiser = (torch.optim.AdamW(m.parameters(), lr=0.02, foreach=True) for m in (model, twin))
    ours = losses(compiled(model), compiled(optimiser.step), model, batches(machine))
    eager = losses(twin, eager_optimiser.step, twin, batches(machine))
    assert len(eager) == STEPS and eager[-1] < eager[0] / 2
    assert ours == pytest.approx(eager, rel=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.Adam(weights, lr=0.1, amsgrad=True, weight_decay=0.1, foreach=True),
        lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
        lambda weights: torch.optim.RMSprop(weights, lr=0.1, centered=True, foreach=False),
    ],
    ids=["Adam", "SGD", "RMSprop"],
)
def test_an_optimiser_step_is_one_program_that_writes_in_place(make, machine):
    ours = [torch.randn(shape, device=machine, requires_grad=True) for shape in ((5, 7), (7,), (3, 4), (33,))]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    step, eager_step = compiled(make(ours).step), make(theirs).step
    for _ in range(3):
        for weight, twin in zip(ours, theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        with flydsl.torch.record() as report:
            step()
        eager_step()
    torch.testing.assert_close(ours, theirs)
    (program,) = report.programs
    assert all(output.into is not None for output in program.function.outputs)


def test_cheap_values_are_recomputed(without_kernels):
    x, saved = torch.randn(4, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = compiled(lambda x: x.sin().cos().sin() * x)(x)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]
    expected = torch.autograd.grad((x.sin().cos().sin() * x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), expected)


def test_sizes_that_change():
    def function(x, weight):
        heads = (x @ weight).unflatten(-1, (2, 8)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        return F.layer_norm(attended + x, (16,)).cumsum(1).sin().mean() + 0 * F.dropout(x).sum()

    dynamic = torch.compile(function, backend="flydsl", dynamic=True, fullgraph=True, options={"fallback": False})
    for batch, length in ((3, 5), (4, 7), (3, 5)):
        inputs = torch.randn(batch, length, 16, requires_grad=True), (torch.randn(16, 16) / 4).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(each(*inputs), inputs) for each in (dynamic, function)))


def test_autocast(machine):
    model = make_model().to(machine)
    twin, (tokens, labels) = copy.deepcopy(model), next(batches(machine))
    with torch.autocast(machine, torch.bfloat16):
        ours, eager = compiled(model)(tokens), twin(tokens)
    torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.02)
    assert ours.dtype == torch.bfloat16
    for logits in (ours, eager):
        F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()).backward()
    for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert weight.grad.dtype == torch.float32
        assert (weight.grad - other.grad).norm() <= 0.03 * other.grad.norm()


def test_dropout_follows_the_seed_and_its_gradient_the_mask(machine):
    x = torch.ones(64, 128, device=machine, requires_grad=True)
    function = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    torch.manual_seed(1)
    (first, second), (later, _) = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x)[0], first)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 1 / 0.75], device=machine))
    for other, both_dropped in ((first, 0.25), (second, 0.0625), (later, 0.0625)):
        assert float(((first == 0) & (other == 0)).float().mean()) == pytest.approx(both_dropped, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_distributions(without_kernels):
    def function(x):
        drawn = torch.rand_like(x), torch.randn_like(x), x.clone().uniform_(2, 5), x.clone().normal_(1, 3)
        return *drawn, torch.bernoulli(x), x.clone().bernoulli_(0.7), torch.rand(x.shape, dtype=torch.bfloat16)

    x = torch.full((200, 100), 0.2).t()
    for ours, eager in zip(compiled(function)(x), function(x), strict=True):
        assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
        levels = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])
        quantiles = [each.float().quantile(levels) for each in (ours, eager)]
        torch.testing.assert_close(*quantiles, rtol=0, atol=0.08 * float(eager.std()))


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
def test_random_numbers_can_be_left_to_pytorch(without_kernels):
    def function(x):
        return x + torch.randn_like(x) * torch.rand(5)

    x, results = torch.randn(4, 5), []
    for each in (compiled(function, fallback=True, fallback_random=True), function):
        torch.manual_seed(3)
        results.append(each(x))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
def test_a_checkpoint_draws_the_same_mask_again(without_kernels):
    x = torch.ones(16, 32, requires_grad=True)
    result = compiled(lambda x: checkpoint(lambda y: F.dropout(y, 0.5) * y, x, use_reentrant=False), fallback=True)(x)
    assert 0 < result.count_nonzero() < x.numel()
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], 2 * result)


@pytest.mark.skipif(not torch.distributed.is_available() or sys.platform != "linux", reason="needs gloo on Linux")
def test_two_processes_under_ddp_fsdp_and_tensor_parallelism(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "FLYDSL_DEVICE": "simulator", "FLYDSL_SANITIZE": "0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.torch.trainee", str(rank), str(tmp_path / "rendezvous")],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=900)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(outputs)
