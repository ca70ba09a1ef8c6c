"""A native test that torch tensors are laid out like those of an earlier call. Python would take ten times as long."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.runtime import environment
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT

Recognise = Callable[[Sequence[Any]], list[int] | None]


def never(values: Sequence[Any]) -> None:
    return None


def recogniser(examples: Sequence[Any]) -> Recognise:
    """Gives the addresses of values for which `scan` would give the same key as for these, and else None."""
    torch = sys.modules.get("torch")
    if torch is None or not examples or not all(isinstance(value, torch.Tensor) for value in examples):
        return never
    # It compares the class, dispatch keys, dtype, device, `requires_grad`, shape and strides.
    check = torch._C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    count, address_of, snapshot = len(examples), torch.Tensor.data_ptr, environment.snapshot
    settings, reduce, either = snapshot(), functools.reduce, operator.or_

    def recognise(values: Sequence[Any]) -> list[int] | None:
        if len(values) == count and check(*values) and snapshot() == settings:
            addresses = list(map(address_of, values))
            if 0 not in addresses and not reduce(either, addresses) % ALLOCATION_ALIGNMENT:
                return addresses
        return None

    return recognise if recognise(examples) else never
