import math

import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from flydsl import ArgumentError, KernelFault, TraceError
from flydsl.kernels import moe
from tests.support.library import close, randint, randn, wide

GATES = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def gated(sums, gate):
    return sums if gate is None else GATES[gate](sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1]


def experts_in_turn(x, weights, experts, up, down):
    result = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(up)):
        inner = gated(F.linear(*wide(x, up[expert])), "silu").to(x.dtype)
        result += F.linear(*wide(inner, down[expert])) * (weights * (experts == expert)).sum(-1, keepdim=True)
    return result


@pytest.mark.parametrize(("target", "renormalize"), [("gfx942", True), ("sm_90", False)])
def test_route_with_ties_and_masked_experts(target, renormalize):
    logits = randn(9, 13)
    logits[0], logits[1, :-1] = 1, -math.inf
    weights, experts = moe.route(logits, 3, renormalize)
    expected = logits.double().sort(descending=True, stable=True).indices[:, :3]
    assert torch.equal(experts, expected.int())
    chances = logits.double().softmax(-1).gather(1, expected)
    close(weights, chances / chances.sum(-1, keepdim=True) if renormalize else chances, torch.float32)


@pytest.mark.parametrize(("target", "tokens"), [("gfx1100", 90), ("gfx942", 1), ("sm_90", 5501)])
def test_sort_is_stable_and_skips_empty_experts(target, tokens):
    experts = torch.tensor([1, 1, 1, 1, 3, 4, -1, 6, 1 << 32])[randint(0, 9, tokens, 3)]
    order = moe.sort_tokens(experts, 6, 64)
    slots, owners, rows = torch.full(experts.shape, -1), [], torch.full((order.tokens.numel(),), -1)
    for expert in range(6):
        count = int((experts == expert).sum())
        slots[experts == expert] = 64 * len(owners) + torch.arange(count)
        owners += [expert] * math.ceil(count / 64)
    rows[slots[slots >= 0]] = (slots >= 0).nonzero()[:, 0]
    assert torch.equal(order.slots, slots.int())
    assert torch.equal(order.tokens.flatten(), rows.int())
    assert order.used == len(owners)
    assert order.owners.tolist() == owners + [5] * (len(order.owners) - len(owners))


def test_the_reference_evaluator_launches_the_sort():
    order = moe.sort_tokens.reference(torch.tensor([[1], [0], [1]]), 2, 64)
    assert order.slots.tolist() == [[64], [0], [65]]


def check_grouped(rows, n, k, gate, dtype=torch.bfloat16, tiles=3):
    x, weights = randn(tiles, rows, k, dtype=dtype), randn(3, n, k, dtype=dtype, scale=k**-0.5)
    owners = randint(0, 3, tiles)
    owners[-1] = 1 << 20  # of a tile that is not used
    result = moe.grouped_linear(x, weights, owners, torch.tensor([tiles - 1], dtype=torch.int32), gate)
    close(result[:-1], gated(x[:-1].double() @ weights[owners[:-1]].double().mT, gate), dtype)


def test_grouped_linear_with_ragged_tiles(target):
    check_grouped(128, 272, 136, "gelu_tanh", torch.float16)


@pytest.mark.parametrize(("target", "gate"), [("gfx950", "gelu"), ("sm_80", "relu")])
def test_other_gates(target, gate):
    check_grouped(64, 16, 8, gate)


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize("rows", [64, 128])
def test_persistent_blocks_take_several_tiles(target, rows):
    check_grouped(rows, 8, 16, None, tiles=140)


@pytest.mark.parametrize(
    ("target", "tiles", "rows", "k"), [("gfx942", 2, 64, 24), ("sm_90", 2, 128, 328), ("sm_90", 134, 64, 72)]
)
def test_gathering_rows_and_zeros(target, tiles, rows, k):
    x, weights, owners = randn(9, k), randn(3, 16, k, scale=k**-0.5), randint(0, 3, tiles)
    tokens, used = randint(-3, 9, tiles, rows), torch.tensor([tiles], dtype=torch.int32)
    gathered = x[tokens].double() * (tokens >= 0)[..., None]
    expected = gated(gathered @ weights[owners].double().mT, "silu")
    close(moe.grouped_linear(x, weights, owners, used, "silu", tokens), expected)


def test_the_simulator_reports_a_bad_owner_or_count(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    x, weights, one = randn(1, 64, 8), randn(1, 8, 8), torch.ones(1, dtype=torch.int32)
    with pytest.raises(KernelFault, match="owners names an expert without weights"):
        moe.grouped_linear(x, weights, one, one)
    with pytest.raises(KernelFault, match="used counts more tiles"):
        moe.grouped_linear(x, weights, one * 0, one * 2)
    with pytest.raises(KernelFault, match=r"tokens names a row that x lacks|index is out of range"):
        moe.grouped_linear(x[0], weights, one * 0, one, tokens=one.expand(1, 64) * 64)


@pytest.mark.emulated
def test_layer_with_empty_experts(target):
    x, logits, up, down = randn(21, 40), randn(21, 5), randn(5, 48, 40, scale=0.2), randn(5, 40, 24, scale=0.2)
    logits[:, [0, 3]] = -30
    chosen, experts = logits.double().topk(2)
    close(moe.moe(x, logits, up, down, 2), experts_in_turn(x, chosen.softmax(-1), experts, up, down), slack=4e-3)


@pytest.mark.parametrize("target", ["sm_90"])
def test_choices_of_other_ranks_add_nothing(target):
    x, up, down, weights = randn(5, 16), randn(2, 16, 16), randn(2, 16, 8), randn(5, 2, dtype=torch.float32)
    for experts in (torch.tensor([[0, -1], [2, 1], [-1, -1], [1, 0], [1, 1]]), torch.full((5, 2), -1)):
        expected = experts_in_turn(x, weights, experts, up, down)
        close(moe.apply_experts(x, weights, experts, up, down), expected, slack=4e-3)
    assert moe.apply_experts(x[:0], weights[:0], experts[:0], up, down).shape == (0, 16)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_full_size_layer_takes_few_launches_and_does_not_spill(target):
    shapes = (4096, 2048), (4096, 64), (64, 2048, 2048), (64, 2048, 1024)
    kernels = moe.moe.compile(*(fg.spec(shape, fg.bfloat16) for shape in shapes), 8, target=target).kernels
    assert len(kernels) <= (6 if target == "sm_90" else 7)
    assert not any(kernel.resources.spills for kernel in kernels)


X, UP, DOWN, LOGITS = randn(4, 16), randn(3, 32, 16), randn(3, 16, 16), randn(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moe.moe(X, LOGITS, UP, DOWN, 4), "k: expected an integer from 1 to 3, got 4"),
        (lambda: moe.moe(X.float(), LOGITS, UP, DOWN, 1), "x: float32 is not supported; use one of float16, bfloat16"),
        (lambda: moe.moe(X, LOGITS, DOWN, DOWN, 1), r"up: expected shape \(3, 32, 16\)"),
        (lambda: moe.moe(X, LOGITS, UP[:, :24], DOWN[..., :12], 1), "inner size must be a positive multiple of 8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_a_gradient_is_refused_with_the_way_out():
    with pytest.raises(TraceError, match=r"has no gradient; .* torch.no_grad"):
        fg.jit(fg.grad(lambda x, *rest: fg.sum(moe.moe(x, *rest, 1)))).trace(X, LOGITS, UP, DOWN)
