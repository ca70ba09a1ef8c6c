"""A custom operator that changes its arguments works on the real tensors, unless their old values are still needed."""

import pytest
import torch

import flydsl.torch

pytestmark = [pytest.mark.usefixtures("without_kernels"), pytest.mark.filterwarnings("ignore:flydsl leaves")]
addresses = []


@torch.library.custom_op("flydsl_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    addresses.append(total.data_ptr())
    total.add_(1).add_(x)
    return x * 2


accumulate.register_fake(lambda total, x: torch.empty_like(x))


def an_input(total, x):
    return accumulate(total, x) + total


def a_row_twice(total, x):
    accumulate(total[1], x[0])
    before = total.sum()
    accumulate(total[1], x[1])
    return before, total


def after_a_write(total, x):
    total[0] = x[1].exp()
    return accumulate(total, x), total * 2


def a_temporary(total, x):
    y = x.exp()
    accumulate(y, x)
    return y


def before_a_write(total, x):
    accumulate(total, x)
    y = total.sin()
    total.mul_(3)
    return y


def old_value_copied(total, x):
    x.copy_(total)
    return accumulate(total, x + 1)


@pytest.mark.parametrize("case", [an_input, a_row_twice, after_a_write, a_temporary, before_a_write, old_value_copied])
def test_values_and_addresses(case, machine):
    ours = [torch.randn(2, 3, device=machine) for _ in range(2)]
    theirs = [x.clone() for x in ours]
    expected = case(*theirs)
    addresses.clear()
    with flydsl.torch.record() as report:
        found = torch.compile(case, backend="flydsl", fullgraph=True)(*ours)
    torch.testing.assert_close((found, ours), (expected, theirs))
    assert {fallback.operator for fallback in report.fallbacks} == {"flydsl_tests.accumulate.default"}
    real = {an_input: ours[0], a_row_twice: ours[0][1], after_a_write: ours[0], a_temporary: found}
    if case in real:
        assert set(addresses) == {real[case].data_ptr()}


def test_values_that_were_merged_or_saved_are_not_changed(machine):
    def function(w):
        total, x, scale = torch.zeros_like(w), torch.zeros_like(w), w.detach().exp()
        y = w * scale
        changed = scale.clone()
        return y + accumulate(total, x) + total + x + accumulate(changed, x) + changed

    w = torch.randn(3, device=machine, requires_grad=True)
    results = [run(w) for run in (torch.compile(function, backend="flydsl", fullgraph=True), function)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), w)) for y in results))


@pytest.mark.gpu
def test_a_replay_changes_the_real_tensor(monkeypatch):
    monkeypatch.undo()
    total, x = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda")
    torch._dynamo.mark_static_address(total)
    compiled = torch.compile(an_input, backend="flydsl", mode="reduce-overhead")
    assert [compiled(total, x)[0].item() for _ in range(4)] == [4, 6, 8, 10] and total[0] == 8
