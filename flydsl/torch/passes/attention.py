"""Traces `scaled_dot_product_attention` as one operator with a backward of its own, on every device.

PyTorch would choose a vendor's kernel, or a decomposition that multiplies in float32 and saves the scores.
"""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F

from flydsl.torch import private
from flydsl.torch.passes.operators import LIBRARY, operator
from flydsl.torch.passes.shards import are_independent_shards, on_each_shard

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Tensors are (batch, heads, sequence, features). `seed` is for dropout. `atomics` lets gradients differ between runs.
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, bool causal, float scale, float p, bool atomics"
FIRST_ARGUMENT = {"flydsl.attention": 0, "flydsl.attention_backward": 2}  # where those begin


def _by_token(like: torch.Tensor, features: Any) -> torch.Tensor:
    """With the heads of a token together if the query's are, so that merging them is a view, as in eager mode."""
    batch, heads, length, _ = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty((batch, length, heads, features)).transpose(1, 2)
    return like.new_empty((batch, heads, length, features))


@operator(f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """The result, and each row's peak and total."""
    return _by_token(q, v.shape[-1]), *(q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))


@operator(f"attention_backward(Tensor grad, Tensor[] results, {_ARGUMENTS}, bool for_mask) -> Tensor[]")
def _attention_backward(grad: Any, results: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> list[torch.Tensor]:
    gradients = [_by_token(x, x.shape[-1]) for x in (q, k, v)]
    return [*gradients, mask.new_empty(mask.shape)] if rest[-1] else gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: torch.Tensor, *unused: Any) -> tuple[Any, ...]:
    saved, for_mask = ctx.saved_tensors, ctx.needs_input_grad[3]
    gradients = torch.ops.flydsl.attention_backward(grad, saved[:3], *saved[3:], *ctx.settings, for_mask)
    return (*gradients, *[None] * (9 - len(gradients)))


torch.library.register_autograd("flydsl::attention", _backward, setup_context=_save, lib=LIBRARY)


def _is_ours(q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, grouped: bool) -> bool:
    """False for what is invalid too, which PyTorch then reports."""
    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    traced = (private.FakeTensor, private.FunctionalTensor)
    if any(type(x) not in traced or x.device != q.device or not x.numel() for x in tensors):
        return False
    if private.are_transforms_active() or q.dtype not in _DTYPES or not 0 <= dropout < 1:
        return False
    if not q.dtype == k.dtype == v.dtype or min(q.ndim, k.ndim, v.ndim) < (3 if grouped else 2):
        return False
    if k.shape[-2] != v.shape[-2] or q.shape[-1] != k.shape[-1] or (layers := _layers(q, k, v, grouped)) is None:
        return False
    if mask is None:
        return True
    scores = (*layers, q.shape[-2], k.shape[-2])
    fits = mask.ndim <= len(scores) and all(m in (1, s) for m, s in zip(mask.shape[::-1], scores[::-1], strict=False))
    return fits and not causal and mask.dtype in (torch.bool, torch.float32, q.dtype)


def _layers(q: Any, k: Any, v: Any, grouped: bool) -> tuple[Any, ...] | None:
    """The result's axes before the last two, which end with the heads. None if the operands do not broadcast."""
    shapes = [x.shape[:-2] for x in (q, k, v)]
    if grouped:
        if k.shape[-3] != v.shape[-3] or q.shape[-3] % k.shape[-3]:
            return None
        shapes = [(*shape[:-1], q.shape[-3]) for shape in shapes]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except (RuntimeError, ValueError):
        return None


def _heads(x: Any) -> Any:
    return x.shape[-3] if x.ndim > 2 else 1


def _of_rank_four(x: Any, batch: tuple[Any, ...], heads: Any) -> Any:
    """Broadcasts to `batch` and `heads`, and makes one axis of the former."""
    shape = (*batch, heads, *x.shape[-2:])
    x = x if x.shape == shape else x.expand(shape)
    return x if x.ndim == 4 else x.reshape(-1, *shape[-3:])


def _as_mask(mask: Any, batch: tuple[Any, ...]) -> Any:
    """One that all of the batch shares keeps an extent of 1."""
    mask = mask if mask.ndim >= 4 else mask[(None,) * (4 - mask.ndim)]
    is_shared = all(extent == 1 for extent in mask.shape[:-3])
    return _of_rank_four(mask, tuple(mask.shape[:-3]) if is_shared else batch, mask.shape[-3])


def draw_seed(device: torch.device) -> torch.Tensor:
    """Floats, since flydsl's kernels make those. Each has 24 random bits."""
    return torch.rand(2, dtype=torch.float32, device=device)


def allows_atomics() -> bool:
    """Dynamo guards on the switch."""
    return not torch.are_deterministic_algorithms_enabled()


def _traced(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if are_independent_shards(query, key, value, attn_mask):
        local = functools.partial(_traced, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
        return on_each_shard(local, (query, key, value))
    if not _is_ours(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            arguments = (query, key, value, attn_mask, dropout_p, is_causal)
            return private.call_composite(_SDPA, *arguments, scale=scale, enable_gqa=enable_gqa)
    layers = _layers(query, key, value, enable_gqa) or ()
    batch, key_heads = layers[:-1], torch.sym_max(_heads(key), _heads(value))
    q = _of_rank_four(query, batch, layers[-1] if layers else 1)
    k, v = (_of_rank_four(x, batch, key_heads) for x in (key, value))
    mask = None if attn_mask is None else _as_mask(attn_mask, batch)
    seed = draw_seed(q.device) if dropout_p else None
    scale = 1 / math.sqrt(int(q.shape[-1])) if scale is None else scale
    result = torch.ops.flydsl.attention(q, k, v, mask, seed, is_causal, scale, dropout_p, allows_atomics())[0]
    return result if len(layers) == 2 else result.reshape(*layers, *result.shape[-2:])


def axis_order(x: torch.Tensor) -> list[int]:
    """The axes of more than one element, from the outermost in memory."""
    strides = [stride if isinstance(stride, int) else private.hint_of(stride) or 0 for stride in x.stride()]
    return sorted((k for k, n in enumerate(x.shape) if not (isinstance(n, int) and n == 1)), key=lambda k: -strides[k])


def _laid_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    if axis_order(x) == order:
        return x
    order = [*(axis for axis in range(x.ndim) if axis not in order), *order]
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def keep_layouts(module: torch.nn.Module) -> None:
    """Gives each result the strides of the kernel that eager mode would choose, on which a later `view` may rely."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            calls = [node for node in each.graph.nodes if node.target is F.scaled_dot_product_attention]
            for node in (node for node in calls if "example_value" in node.meta):
                users = list(node.users)
                with each.graph.inserting_after(node):
                    new = each.graph.call_function(_laid_out, (node, axis_order(node.meta["example_value"])))
                new.meta.update(node.meta)
                for user in users:
                    user.replace_input_with(node, new)
            if calls:
                each.recompile()


def as_one_operator() -> AbstractContextManager[None]:
    return private.composite_replaced(_SDPA, _traced)
