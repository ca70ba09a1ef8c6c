"""The bar for a result: against float64, its error is at most twice eager PyTorch's, plus a few ULP."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Float64(TorchFunctionMode):
    """Turns a function's own conversions to floats into conversions to float64."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        to_float = function is torch.Tensor.to and any(getattr(arg, "is_floating_point", 0) is True for arg in args)
        if to_float or function in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            return args[0].double()
        return function(*args, **(kwargs or {}))


def as_tuple(outputs: Any) -> tuple[torch.Tensor, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def in_float64(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    with _Float64():
        return as_tuple(function(*wide))


def error_over_bar(result: Any, eager: Any, exact: Sequence[torch.Tensor]) -> float:
    """At most 1 for a result that passes. Integers, shapes, dtypes, infinities and NaNs must be eager's."""
    if len(as_tuple(result)) != len(exact):
        return math.inf
    return max(map(_ratio, as_tuple(result), as_tuple(eager), exact))


def _ratio(result: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> float:
    if (result.shape, result.dtype) != (eager.shape, eager.dtype):
        return math.inf
    if not result.is_floating_point() or not result.numel():
        return 0.0 if torch.equal(result, eager) else math.inf
    info = torch.finfo(result.dtype)
    result, eager = result.double(), eager.double()
    special = ~(eager.isfinite() & exact.isfinite())
    same = (result == eager) | (result.isnan() & eager.isnan())
    if (special & ~same).any() or not (special | result.isfinite()).all():
        return math.inf
    error, eager_error = ((x - exact).abs_().masked_fill_(special, 0) for x in (result, eager))
    # Narrow floats are computed in float32, so they need no more slack than their one rounding.
    slack = exact.abs().masked_fill_(special, 0).clamp_(min=info.tiny).mul_(info.eps * (4 if info.bits >= 32 else 1))
    # The worst element catches a local fault, and the mean a small fault everywhere.
    worst = (error / (2 * eager_error.max() + slack)).max()
    typical = error.mean() / (2 * eager_error.mean() + slack.mean())
    return float(max(worst, typical))
