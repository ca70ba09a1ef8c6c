"""Whether PyTorch may want to see a call. Every call asks, and importing `flydsl.torch` would load Dynamo."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any


def may_be_watched() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling() or probe(torch)())


@functools.cache
def probe(torch: Any) -> Callable[[], Any]:
    """A quick test that is true under each of PyTorch's transforms and tracers, and under some harmless modes."""
    try:
        native, forward_ad = torch._C, torch.autograd.forward_ad
        modes, function_modes = native._len_torch_dispatch_stack, native._len_torch_function_stack
        transforms, tracing, _ = native._are_functorch_transforms_active, native._is_tracing, forward_ad._current_level
        early_modes = torch._ops._len_torch_dispatch_stack_pre_dispatch
    except AttributeError:  # `flydsl.torch` then looks for itself, and says what is missing
        return lambda: True
    return lambda: (
        modes() or transforms() or tracing() or forward_ad._current_level >= 0 or (function_modes() and early_modes())
    )


def profiler() -> tuple[Any, Callable[[str], Any]]:
    """What has the attribute `_is_profiler_enabled`, and the context manager that names a stretch of the profile."""
    try:
        torch = sys.modules["torch"]
        _ = torch.autograd.profiler._is_profiler_enabled
        return torch.autograd.profiler, torch._C._profiler._RecordFunctionFast
    except (KeyError, AttributeError):
        return types.SimpleNamespace(_is_profiler_enabled=False), contextlib.nullcontext
