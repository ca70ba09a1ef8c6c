"""Which code the guards read, which they trust, and which they can say nothing about."""

from __future__ import annotations

import enum
import os
import sys
import types
from typing import Any


class Origin(enum.Enum):
    USER = enum.auto()  # its code and its attributes are followed
    PURE = enum.auto()  # a library whose results depend on its arguments alone
    OPAQUE = enum.auto()  # any other library


_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_OTHER_LIBRARIES = frozenset({"flydsl", "numpy", "ml_dtypes", "torch", "sympy", "mlir", "pytest", "_pytest"})
_PURE = frozenset(
    """flydsl numpy ml_dtypes sympy mlir __future__ abc bisect builtins cmath collections contextlib copy dataclasses
    enum fractions functools heapq itertools json logging math numbers operator re statistics string struct textwrap
    types typing warnings""".split()  # noqa: SIM905
)
# The members of those that reach beyond their arguments.
IMPURE = {
    "builtins": frozenset({"__import__", "breakpoint", "eval", "exec", "globals", "input"}),
    "numpy": frozenset({"ctypeslib", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "random"}),
}
_PURE_IN_TORCH = frozenset({"Size", "Tensor", "device", "dtype", "finfo", "iinfo", "layout", "memory_format"})


def origin_of_module(module: object) -> Origin:
    if not isinstance(module, str):
        return Origin.USER
    top, *rest = module.split(".")
    if top in sys.stdlib_module_names:
        file = getattr(sys.modules.get(top), "__file__", None)  # a user's module may be called `test` or `code` too
        if top not in sys.modules or not (file is None or file.startswith(_STANDARD_LIBRARY)):
            return Origin.USER
        top = top if top in _PURE else top.lstrip("_")
    elif top not in _OTHER_LIBRARIES or module.startswith("flydsl.kernels"):
        return Origin.USER
    return Origin.PURE if top in _PURE and IMPURE.get(top, frozenset()).isdisjoint(rest) else Origin.OPAQUE


def is_model_config(value: Any) -> bool:
    """A configuration of Hugging Face's. Its methods lead to all of that library, but use only its data."""
    base = getattr(sys.modules.get("transformers.configuration_utils"), "PretrainedConfig", ())
    return isinstance(value, base)


def _is_extension(kind: type) -> bool:
    """Whether it is written in C, and so has state and code that cannot be seen."""
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(isinstance(member, native) and member.__objclass__ is kind for member in vars(kind).values())


def origin_of(definition: Any) -> Origin:
    """Of a function or a class."""
    scope, name = getattr(definition, "__globals__", None), getattr(definition, "__name__", "")
    module = scope.get("__name__") if isinstance(scope, dict) else getattr(definition, "__module__", None)
    if module in ("torch", "torch._C") and name in _PURE_IN_TORCH:
        return Origin.PURE
    origin = origin_of_module(module)
    if origin is Origin.USER and isinstance(definition, type) and _is_extension(definition):
        return Origin.OPAQUE
    return Origin.OPAQUE if origin is Origin.PURE and name in IMPURE.get(str(module).split(".")[0], ()) else origin
