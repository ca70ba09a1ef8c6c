"""A native test that torch tensors are laid out like those of an earlier call. Python would take ten times as long."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.runtime import environment
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT

Recognise = Callable[[Sequence[Any]], list[int] | None]


def address_of() -> Callable[[Any], int]:
    address: Callable[[Any], int] = sys.modules["torch"].Tensor.data_ptr
    return address


def layout_test(examples: Sequence[Any]) -> Callable[..., bool] | None:
    """It compares each argument's class, dispatch keys, dtype, device, `requires_grad`, shape and strides.

    None unless the examples are all tensors, and fully aligned.
    """
    torch = sys.modules.get("torch")
    if torch is None or not examples or not all(isinstance(value, torch.Tensor) for value in examples):
        return None
    if any(value.data_ptr() % ALLOCATION_ALIGNMENT or not value.data_ptr() for value in examples):
        return None
    guards = torch._C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def never(values: Sequence[Any]) -> None:
    return None


def recogniser(examples: Sequence[Any]) -> Recognise:
    """Gives the addresses of values for which `scan` would give the same key as for these, and else None."""
    if (is_alike := layout_test(examples)) is None:
        return never
    count, address, is_unchanged = len(examples), address_of(), environment.watch()

    def recognise(values: Sequence[Any]) -> list[int] | None:
        if len(values) == count and is_alike(*values) and is_unchanged():
            addresses = [*map(address, values)]
            if math.gcd(ALLOCATION_ALIGNMENT, *addresses) == ALLOCATION_ALIGNMENT and 0 not in addresses:
                return addresses
        return None

    return recognise
