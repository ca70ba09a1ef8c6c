"""Instructions that change only when things happen."""

from __future__ import annotations

from flydsl.isa.meaning import Effect
from flydsl.isa.table import AMD, NVIDIA, intrinsic

_NOTHING = Effect(lambda lanes, operand: None)

intrinsic("prefetch", NVIDIA, "llvm.nvvm.prefetch.global.L2", (), _NOTHING)
intrinsic("sleep", NVIDIA, "llvm.nvvm.nanosleep", (), _NOTHING)  # in nanoseconds
intrinsic("sleep", AMD, "llvm.amdgcn.s.sleep", (), _NOTHING)  # in steps of 64 clocks
