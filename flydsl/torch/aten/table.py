"""The table of lowerings.

A lowering takes `out`, the fake tensor (or tuple of them) that PyTorch gives for the operator, and then the
operator's own arguments with traced tensors in place of PyTorch's. Its result is cast to `out`'s dtype. One that
raises a `FlyError` leaves the operator to PyTorch, and the message is reported as the reason.

An objection does so before the graph is cut into runs, and for all the values of dynamic sizes. It takes the positions
of the results that are read, and then the operator's arguments with fake tensors. It returns the reason or None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import flydsl.graph as fg
from flydsl.graph import Tensor

Lowering = Callable[..., Any]
L = TypeVar("L", bound=Lowering)

# By "aten.add" for all the overloads of an operator, or by "aten.max.dim" for one.
LOWERINGS: dict[str, Lowering] = {}
OBJECTIONS: dict[Lowering, Callable[..., str | None]] = {}


def lowers(*names: str, namespace: str = "aten", unless: Callable[..., str | None] | None = None) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        LOWERINGS.update((f"{namespace}.{name}", lowering) for name in names)
        OBJECTIONS.update({lowering: unless} if unless else {})
        return lowering

    return register


def find_lowering(operator: Any) -> Lowering | None:
    if not hasattr(operator, "overloadpacket"):
        return None
    return LOWERINGS.get(str(operator)) or LOWERINGS.get(str(operator.overloadpacket))


def shape_of(fake: Any) -> tuple[int, ...]:
    return tuple(fake.shape)


def axes_of(x: Tensor, dim: Any) -> Any:
    """In PyTorch no dims means all of them, and a tensor of rank 0 accepts the dims 0 and -1."""
    return None if not x.ndim or (isinstance(dim, list | tuple) and not dim) else dim


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else fg.reshape(x, 1)


def per_axis(setting: Any, rank: int) -> list[int]:
    """One number, alone or in a list, stands for all the axes."""
    numbers = list(setting) if isinstance(setting, list | tuple) else [setting]
    return numbers * rank if len(numbers) == 1 else numbers
