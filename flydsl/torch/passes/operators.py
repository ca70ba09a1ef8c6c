"""Operators of our own, which stand in ATen graphs for what has a better lowering than its parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from flydsl.errors import CompileError

F = TypeVar("F", bound=Callable[..., Any])

LIBRARY = torch.library.Library("flydsl", "FRAGMENT")


def operator(schema: str, run: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Decorates the function that gives the operator's results on fake tensors. Without `run` it is only lowered."""
    name = schema.partition("(")[0]

    def only_lowered(*args: Any) -> NoReturn:
        given = ", ".join(f"{x.dtype}{list(x.shape)} on {x.device}" for x in args if isinstance(x, torch.Tensor))
        raise CompileError(f"flydsl cannot compile {name} of {given}")

    def register(fake: F) -> F:
        LIBRARY.define(schema)
        LIBRARY.impl(name, run or only_lowered, "CompositeExplicitAutograd")
        torch.library.register_fake(f"flydsl::{name}", fake, lib=LIBRARY)
        return fake

    return register
