"""Distributions as functions of uniform numbers, so that they fuse. They are decompositions of ATen's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from flydsl.torch.passes import value_checks  # noqa: F401  (it defines flydsl::require)

aten = torch.ops.aten
Decomposition = Callable[..., Any]


def drawn_like(draw: Decomposition, x: Any, dtype: Any = None) -> Any:
    """Random numbers with the strides that `x` would give an elementwise result."""
    wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.float32
    numbers = draw(x.shape, dtype=dtype or wide, device=x.device)
    return numbers if x.is_contiguous() else aten.copy(torch.empty_like(x, dtype=numbers.dtype), numbers)


def _waiting_times(x: Any) -> Any:
    """Exponential numbers. None is 0, since samplers divide by them."""
    uniform = drawn_like(torch.rand, x)
    return (-torch.log1p(-uniform)).clamp_min(torch.finfo(uniform.dtype).eps / 4)


def _exponential(x: Any, lambd: float = 1, *, generator: Any = None) -> Any:
    if generator is not None or not x.is_floating_point() or not lambd > 0:
        return NotImplemented
    least = torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps if lambd < math.inf else 0
    return (_waiting_times(x) / lambd).clamp_min(least).to(x.dtype)


def _geometric(x: Any, p: float, *, generator: Any = None) -> Any:
    if generator is not None or x.is_complex() or not 0 < p < 1:
        return NotImplemented
    return torch.ceil(_waiting_times(x) / -math.log1p(-p)).to(x.dtype)


def _cauchy(x: Any, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Any:
    if generator is not None or not x.is_floating_point() or not sigma > 0:
        return NotImplemented
    uniform = drawn_like(torch.rand, x)
    centred = (uniform - 0.5).clamp_min(torch.finfo(uniform.dtype).eps / 2 - 0.5)
    return (torch.tan(centred * math.pi) * sigma + median).to(x.dtype)


def _log_normal(x: Any, mean: float = 1, std: float = 2, *, generator: Any = None) -> Any:
    if generator is not None or not x.is_floating_point() or not std > 0:
        return NotImplemented
    return torch.exp(drawn_like(torch.randn, x) * std + mean).to(x.dtype)


def _multinomial(weights: Any, count: Any, replacement: bool = False, *, generator: Any = None) -> Any:
    """Without replacement, the categories race, each at the rate of its weight."""
    is_valid = weights.is_floating_point() and weights.ndim in (1, 2) and weights.shape[-1] > 0 and count > 0
    if generator is not None or not is_valid or (not replacement and count > weights.shape[-1]):
        return NotImplemented  # PyTorch raises, unless it was the generator
    weights = weights.contiguous().to(torch.promote_types(weights.dtype, torch.float32))
    # A bad weight counts as NaN, and so does the largest of its row.
    weights = torch.where((weights >= 0) & (weights < math.inf), weights, math.nan)
    largest = weights.amax(-1, keepdim=True)
    if count == 1:
        chosen = (weights / _waiting_times(weights)).argmax(-1, keepdim=True)
    elif not replacement:
        chosen = (weights / _waiting_times(weights)).topk(count).indices
    else:  # sums of integers never fall, in whatever order they are made, so a weight of 0 is never drawn
        edges = (weights.double() / largest * 2.0**36).long().cumsum(-1)
        drawn = torch.rand((*weights.shape[:-1], count), dtype=torch.float64, device=weights.device)
        total = edges[..., -1:]
        chosen = torch.searchsorted(edges, torch.minimum((drawn * total).long(), total - 1), right=True)
    message = "multinomial needs finite weights that are not negative, and a positive one in each row"
    return torch.ops.flydsl.require((largest > 0).expand(chosen.shape), chosen, message)


SAMPLERS: dict[Any, Decomposition] = {
    aten.exponential.default: _exponential,
    aten.geometric.default: _geometric,
    aten.cauchy.default: _cauchy,
    aten.log_normal.default: _log_normal,
    aten.multinomial.default: _multinomial,
}
