"""Activation checkpointing: dropout is drawn again from its seed, and a policy decides what is saved."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.usefixtures("without_kernels")
aten = torch.ops.aten


def saved_by(function, *inputs):
    """The result, and the tensors beside the inputs that its backward pass keeps."""
    saved, given = [], {x.data_ptr() for x in inputs}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False})(*inputs)
    return y, [x for x in saved if x.data_ptr() not in given]


def test_dropout_saves_only_seeds_and_draws_the_same_mask_again(machine):
    def layer(x):
        return F.dropout(x.exp(), 0.5)

    x = torch.randn(2, 500, device=machine, requires_grad=True)
    y, saved = saved_by(lambda x: torch.stack([checkpoint(layer, row, use_reentrant=False) for row in x]), x)
    assert {each.dtype for each in saved} == {torch.int64} and 0.15 < (y == 0).all(0).float().mean() < 0.35
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


KERNELS = [aten._scaled_dot_product_flash_attention_for_cpu, aten._scaled_dot_product_efficient_attention]


@pytest.mark.parametrize(
    ("kept", "shapes"),
    [([], []), ([aten.mm], [(6, 8)]), (KERNELS, [(1, 1, 6), (1, 1, 6), (1, 1, 6, 8)])],
    ids=["nothing", "products", "attention"],
)
def test_a_policy_is_obeyed(kept, shapes, machine):
    def layer(x, w):
        q = (x @ w).sin()[None, None]
        return F.scaled_dot_product_attention(q, q, q).sin()

    def function(x, w):
        contexts = functools.partial(create_selective_checkpoint_contexts, [each.default for each in kept])
        return checkpoint(layer, x, w, use_reentrant=False, context_fn=contexts)

    inputs = [torch.randn(shape, device=machine, requires_grad=True) for shape in ((6, 4), (4, 8))]
    y, saved = saved_by(function, *inputs)
    assert sorted(tuple(x.shape) for x in saved) == shapes
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (y, layer(*inputs)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
