"""The approximate float32 instructions from which `fx.math` is built.

All of them read a subnormal operand as zero and flush a subnormal result. The simulator rounds them correctly; real
hardware may be off by `ULP_ERRORS`, and on NVIDIA `log2` by 2^-22 absolute between 0.5 and 2.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from flydsl.isa.meaning import Array, Lanewise
from flydsl.isa.table import AMD, NVIDIA, intrinsic, ptx

# The larger of the two vendors' documented errors. NVIDIA counts exp2's from the correctly rounded result.
ULP_ERRORS = {"exp2": 2.5, "log2": 2, "rcp": 1, "rsqrt": 2, "sqrt": 2}

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def _flush(x: Array) -> Array:
    tiny = np.abs(x) < _SMALLEST_NORMAL
    return np.where(tiny, np.copysign(np.float32(0), x), x) if tiny.any() else x


def approximate(name: str, function: Callable[[Array], Array], x: Array) -> Array:
    return _flush(rounded(name, function(_flush(x).astype(np.float64))))


def rounded(name: str, exact: Array) -> Array:
    """What the instruction called `name` makes of its exact result. Tests put a worst-case model here."""
    return exact.astype(np.float32)


def _define(name: str, amd: str, nvidia: str, function: Callable[[Array], Array]) -> None:
    meaning = Lanewise(functools.partial(approximate, name, function))
    intrinsic(name, AMD, f"llvm.amdgcn.{amd}", ("f32",), meaning)
    intrinsic(name, NVIDIA, f"llvm.nvvm.{nvidia}", ("f32",), meaning)


_define("exp2", "exp2", "ex2.approx.ftz", np.exp2)
_define("log2", "log", "lg2.approx.ftz.f", np.log2)
_define("rcp", "rcp", "rcp.approx.ftz.f", np.reciprocal)
_define("rsqrt", "rsq", "rsqrt.approx.ftz.f", lambda x: 1 / np.sqrt(x))
_define("sqrt", "sqrt", "sqrt.approx.ftz.f", np.sqrt)
# NVIDIA promises only a relative error of 2^-11 for this one, so nothing but fast math uses it.
ptx("tanh", NVIDIA, "tanh.approx.f32 $0, $1;", ("f32",), Lanewise(lambda x: np.tanh(x.astype(float)).astype(x.dtype)))
