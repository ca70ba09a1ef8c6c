"""Amends PyTorch's decompositions where they treat a scalar, or a NaN, otherwise than its GPU kernels do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
Decomposition = Callable[..., Any]


def _with_rounded_operands(decomposition: Decomposition, *operands: Any) -> Any:
    """The decomposition widens a narrow float first, so that a scalar would keep bits which the kernel never sees."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    like = max(tensors, key=lambda x: x.ndim)
    if like.dtype not in (torch.float16, torch.bfloat16) or not like.ndim:
        return decomposition(*operands)

    return decomposition(*(x.to(like.dtype) if isinstance(x, torch.Tensor) and not x.ndim else x for x in operands))


def _isin(decomposition: Decomposition, elements: Any, tested: Any, **options: Any) -> Any:
    """`tested` counts for the common dtype, also if it has no axes."""
    return decomposition(elements, tested.reshape(-1), **options)


def _hardtanh_backward(decomposition: Decomposition, grad: Any, x: Any, *limits: Any) -> Any:
    """The kernel compares with the limits in float32."""
    return decomposition(grad, x.to(torch.promote_types(x.dtype, torch.float32)), *limits)


def _logit_backward(decomposition: Decomposition, grad: Any, x: Any, *rest: Any, **options: Any) -> Any:
    """The decomposition gives a NaN the gradient 0, which would hide it from a loss scaler."""
    return torch.where(x.isnan(), x, decomposition(grad, x, *rest, **options))


def _smooth_l1_backward(decomposition: Decomposition, grad: Any, x: Any, target: Any, *rest: Any) -> Any:
    gradient = decomposition(grad, x, target, *rest)
    return torch.where((x - target).isnan(), torch.nan, gradient)


# Each takes PyTorch's decomposition, and then the operator's arguments.
AMENDED: dict[Any, Decomposition] = {
    aten.lerp.Tensor: _with_rounded_operands,
    aten.xlogy.Tensor: _with_rounded_operands,
    aten.special_xlog1py.default: _with_rounded_operands,
    aten.hardtanh_backward.default: _hardtanh_backward,
    aten.isin.Tensor_Tensor: _isin,
    aten.logit_backward.default: _logit_backward,
    aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
}
