"""How ATen operators without a lowering are rewritten into those with one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from flydsl.torch import private
from flydsl.torch.aten import find_lowering
from flydsl.torch.passes.embeddings import sum_touched_rows
from flydsl.torch.passes.sampling import SAMPLERS, drawn_like
from flydsl.torch.passes.scalars import AMENDED
from flydsl.torch.passes.value_checks import CHECKED, probability

aten = torch.ops.aten
Decomposition = Callable[..., Any]

# Outside Core ATen's own list, but made of operators that we lower.
_ALSO_DECOMPOSED = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training as_strided_copy batch_norm_backward dist
    grid_sampler_2d hardtanh leaky_relu linalg_vector_norm narrow_copy native_batch_norm native_group_norm
    new_empty_strided permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_nearest2d upsample_trilinear3d view_copy
"""
_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp log log10 log1p log2 max mul neg reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""

_OWN: dict[Any, Decomposition] = {}
_RANDOM: dict[Any, Decomposition] = dict(SAMPLERS)


def _decomposes(table: dict[Any, Decomposition], *operators: Any) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        table.update(dict.fromkeys(operators, function))
        return function

    return register


def _only_floats(decomposition: Decomposition, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """The decomposition of an integer `linspace` does not round its ends as eager mode does."""
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    return decomposition(*args, dtype=dtype, **kwargs)


@_decomposes(_OWN, aten._native_batch_norm_legit_no_training.default)
def _inference_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    """One multiply-add for each element of a narrow float; the rest depends on the channel alone."""
    wide, empty = torch.promote_types(x.dtype, torch.float32), x.new_zeros(0)
    scale = torch.rsqrt(variance.to(wide) + eps) * (1 if weight is None else weight.to(wide))
    centred, shift = x.to(wide), torch.zeros_like(scale) if bias is None else bias.to(wide)
    along = (-1, *[1] * (x.ndim - 2))
    if x.dtype == wide:  # a large mean would cost precision
        centred = centred - mean.to(wide).view(along)
    else:
        shift = shift - mean.to(wide) * scale
    saved = (empty, empty) if x.device.type == "cpu" else (mean.to(wide).clone(), torch.rsqrt(variance.to(wide) + eps))
    return (centred * scale.view(along) + shift.view(along)).to(x.dtype), *saved


def _for_each(function: Decomposition, *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    return [function(*(x[k] if isinstance(x, list | tuple) else x for x in args), **kwargs) for k in range(count)]


def _with_value(function: Decomposition) -> Decomposition:
    return lambda x, first, second, value=1: function(x, first, second, value=value)


def _unrounded_power(x: Any, exponent: Any) -> Any:
    """Unlike `pow`, `_foreach_pow` does not round an exponent that is a number to a narrow float."""
    if isinstance(exponent, torch.Tensor) or x.dtype not in (torch.float16, torch.bfloat16):
        return torch.pow(x, exponent)
    return x.float().pow(exponent).to(x.dtype)


def _foreach_table() -> dict[Any, Decomposition]:
    functions = {name: getattr(torch, name) for name in _FOREACH.split()}
    functions |= {
        "addcdiv": _with_value(torch.addcdiv),
        "addcmul": _with_value(torch.addcmul),
        "copy": aten.copy,
        "maximum": torch.clamp_min,
        "minimum": torch.clamp_max,
        "norm": torch.linalg.vector_norm,
        "pow": _unrounded_power,
        "zero": torch.zeros_like,
    }
    table: dict[Any, Decomposition] = {}
    for name, function in functions.items():
        packet = getattr(aten, f"_foreach_{name}", None)
        for overload in packet.overloads() if packet else ():
            on_host = name.startswith("addc") and overload == "Tensor"  # its values are one tensor on the host
            if not overload.endswith("out") and not on_host:
                table[getattr(packet, overload)] = functools.partial(_for_each, function)
    if "dtype" in (argument.name for argument in aten._foreach_norm.Scalar._schema.arguments):
        table[aten._foreach_norm.Scalar] = _norms
    return table


def _norms(tensors: Sequence[Any], ord: Any = 2, dtype: Any = None) -> list[Any]:
    return [torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]


def _like(draw: Decomposition, x: Any, *, dtype: Any = None, device: Any = None, **placement: Any) -> Any:
    if device not in (None, x.device) or placement.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    return drawn_like(draw, x, dtype or x.dtype)


_RANDOM[aten.rand_like.default] = functools.partial(_like, torch.rand)
_RANDOM[aten.randn_like.default] = functools.partial(_like, torch.randn)


@_decomposes(_RANDOM, aten.native_dropout.default)
def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = drawn_like(torch.rand, x) >= p
    return keep * x * (0.0 if p == 1 else 1 / (1 - p)), keep


@_decomposes(_RANDOM, aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default)
def _bernoulli(x: Any, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    if p is None:
        x = p = x.contiguous()
    if isinstance(p, torch.Tensor):
        p = probability(p, "p")
    elif not 0 <= p <= 1:
        return NotImplemented  # PyTorch raises
    return (drawn_like(torch.rand, x) < p).to(x.dtype)


@_decomposes(_RANDOM, aten.normal_functional.default)
def _normal(x: Any, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    if generator is not None or x.is_complex():
        return NotImplemented
    return (drawn_like(torch.randn, x) * std + mean).to(x.dtype)


@_decomposes(_RANDOM, aten.uniform.default)
def _uniform(x: Any, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if generator is not None or x.is_complex():
        return NotImplemented
    numbers = (drawn_like(torch.rand, x) * (high - low) + low).to(x.dtype)
    return torch.where(numbers == high, low, numbers)  # rounding can reach the open end


@_decomposes(_OWN, aten.angle.default)
def _angle(x: Any) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * torch.pi)


@_decomposes(_OWN, aten.put.default)
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@_decomposes(_OWN, aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Any, v: Any, g: Any, norms: Any, dim: int) -> Any:
    grad, wide = (x.to(torch.promote_types(v.dtype, torch.float32)) for x in (grad, v))
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    along = ((grad * wide).sum(others, keepdim=True) if others else grad * wide) / norms
    return (g / norms * (grad - wide * along / norms)).to(v.dtype), along.to(g.dtype)


@_decomposes(_OWN, aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Any, features: int, heads: int, *rest: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls when it is not training. Its mask hides wherever it is not zero."""
    *projections, gelu, norm_first, eps = rest[:7]
    norms, feeds, (mask, mask_type) = rest[7:11], rest[11:15], (*rest[15:], None, None)[:2]
    if x.is_nested:
        return NotImplemented
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(y: Any) -> Any:
        q, k, v = F.linear(y, *projections[:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        return F.linear(mixed.transpose(1, 2).flatten(2), *projections[2:])

    def feed(y: Any) -> Any:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(y, *feeds[:2])), *feeds[2:])

    for block, weights in ((attend, norms[:2]), (feed, norms[2:])):
        norm = functools.partial(
            F.layer_norm, normalized_shape=(features,), weight=weights[0], bias=weights[1], eps=eps
        )
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x.contiguous()


@functools.cache
def decompositions(*, own_random: bool) -> dict[Any, Decomposition]:
    if torch.version.hip:  # ROCm's batch norm is `miopen_batch_norm`, which importing this rewrites as the native one
        _ = private.inductor_decompositions
    extra = private.get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    table = {**dict(private.core_aten_decompositions().items()), **extra, **_foreach_table(), **_OWN}
    table[aten.linspace.default] = functools.partial(_only_floats, table[aten.linspace.default])
    for operator, wrapper in (CHECKED | AMENDED | {aten.embedding_dense_backward.default: sum_touched_rows}).items():
        if operator in table:
            table[operator] = functools.partial(wrapper, table[operator])
    for operator, function in _RANDOM.items():
        table.pop(operator, None)
        if own_random:
            table[operator] = function
    return {operator: function for operator, function in table.items() if find_lowering(operator) is None}


def detach_as_alias(graph: torch.fx.Graph) -> None:
    """Autograd saves results through `detach`, past which AOTAutograd would never compute a value again.

    As a decomposition it would reach the body of a `scan` too, whose saved values must not be its results.
    """
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        with graph.inserting_before(node):
            alias = graph.call_function(aten.alias.default, node.args)
        node.replace_all_uses_with(alias, propagate_meta=True)
        graph.erase_node(node)
