"""Compile hints: requests to the code generator for every kernel that a jit function launches."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from flydsl.dsl.fastmath import fastmath
from flydsl.errors import ArgumentError

_FLOAT_HINTS = ("fastmath", "fast_fp_math", "unsafe_fp_math")
NAMES = (*_FLOAT_HINTS, "waves_per_eu", "maxnreg", "llvm_options")

_ambient: ContextVar[Mapping[str, Any]] = ContextVar("compile hints", default=MappingProxyType({}))
current = _ambient.get


def check(hints: Any) -> None:
    if not isinstance(hints, Mapping):
        raise ArgumentError(f"hints: expected a dict such as {{'waves_per_eu': 2}}, not {hints!r}")
    if unknown := hints.keys() - set(NAMES):
        raise ArgumentError(f"hints: {min(unknown, key=str)!r} is not one of {', '.join(NAMES)}")


@contextmanager
def applied(hints: Mapping[str, Any], *, alone: bool = False) -> Iterator[None]:
    """Adds `hints` to those of the enclosing context, for the jit functions called and the kernels traced inside."""
    check(hints)
    merged = dict(hints) if alone else {**current(), **hints}
    flags = merged.get("fastmath")
    if flags is None and (alone or hints.keys() & set(_FLOAT_HINTS)):
        flags = bool(merged.get("fast_fp_math") or merged.get("unsafe_fp_math"))
    token = _ambient.set(merged)
    try:
        with fastmath(flags):
            yield
    finally:
        _ambient.reset(token)


def _llvm_option(name: Any, value: Any) -> str:
    option = f"-{name}={str(value).lower() if isinstance(value, bool) else value}"
    if not isinstance(value, int | str) or not re.fullmatch(r"-\w[\w-]*=[\w-]+", option):
        raise ArgumentError(f"llvm_options: {name!r} must name an option, and {value!r} be a bool, an int or a word")
    return option


def kernel_requests() -> dict[str, Any]:
    """The current hints, as attributes of a kernel."""
    hints = current()
    options = hints.get("llvm_options") or {}
    if not isinstance(options, Mapping):
        raise ArgumentError(f"llvm_options: expected a dict such as {{'enable-post-misched': False}}, not {options!r}")
    return {
        "rocdl.waves_per_eu": hints.get("waves_per_eu"),
        "max_registers": hints.get("maxnreg"),
        "llvm_options": [_llvm_option(*pair) for pair in options.items()] or None,
    }
