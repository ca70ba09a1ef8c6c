"""The matrix instructions that take both operands from registers, and how fast each target runs them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.targets import Target

# Multiply-adds of 16-bit floats in the time that memory takes for a byte, as a good kernel reaches them.
_RATES = {"gfx90a": 45, "gfx942": 70, "gfx950": 90, "gfx1100": 50, "gfx1201": 110, "gfx1250": 120}
_RATES |= {"sm_80": 70, "sm_89": 70, "sm_90": 55}


@dataclass(frozen=True)
class Atom:
    """`family` names its class in `fx`. A thread's sums come in runs of `width` columns."""

    family: str
    shape: tuple[int, int, int]
    types: tuple[DType, DType]
    width: int
    rate: float
    repeats: int = 1  # how many lanes hold each element of an operand
    xf32: bool = False  # AMD's TF32

    def slice_bytes(self, target: Target) -> int:
        """The bytes of a row that a wave reads at once, if each lane reads 16."""
        lanes = target.wave // (self.shape[0] * self.repeats)
        return max(self.shape[2] * self.types[0].itemsize, 16 * lanes)


def atoms_for(problem: Problem, target: Target) -> list[Atom]:
    """The best first. 8-bit floats that the target cannot multiply become bfloat16, which holds each exactly."""
    if len({b.dtype for b in problem.bs}) > 1:
        return []
    types = (problem.a.dtype, problem.bs[0].dtype)
    found = _atoms(types, problem.accumulator, problem.tf32, target)
    if not found and all(dtype.is_float and dtype.bits == 8 for dtype in types):
        found = _atoms((dtypes.bfloat16, dtypes.bfloat16), problem.accumulator, False, target)
    return list(found)


@functools.cache
def _atoms(types: tuple[DType, DType], sums: DType, tf32: bool, target: Target) -> tuple[Atom, ...]:
    (a, b), size = types, types[0].itemsize
    rate = _RATES[target.isa] * 2 / size
    if target.vendor == "nvidia":
        if a == b == dtypes.float64:
            return (Atom("nvvm.MmaSync", (16 if target.isa == "sm_90" else 8, 8, 4), types, 2, rate / 2),)
        bytes_fit = size == b.itemsize == 1 and a.is_float == b.is_float and "bool" not in (a.kind, b.kind)
        # Ada's FP8 `mma.sync` keeps only about 14 bits of its sum, and Blackwell's has not been measured.
        fp8_fits = target.isa == "sm_90" and "fnuz" not in a.name + b.name
        floats_fit = a == b and a.is_float and (size == 2 or (size == 4 and tf32))
        fits = floats_fit or (bytes_fit and (fp8_fits or not a.is_float))
        return (Atom("nvvm.MmaSync", (16, 8, 32 // size), types, 2, rate),) if fits and sums.bits == 32 else ()

    from flydsl.isa.amd_matrix import INSTRUCTIONS

    found = []
    for entry in INSTRUCTIONS:
        # The instruction's first operand is b.
        fits = b.name in entry.a_types and a.name in entry.b_types and entry.c_type == sums.name
        if entry.target != target.isa or not fits or entry.name.startswith("wmma_scale"):
            continue
        if (is_tf32 := entry.family == "xf32") and not tf32:
            continue
        family = "rocdl.cdna4.MFMAScale" if "scale" in entry.name else f"rocdl.{target.matrix.upper()}"
        repeats = 2 if target.isa == "gfx1100" else 1
        width = 1 if repeats == 2 or size == 8 else 4 if target.matrix == "mfma" else 8
        shape = (entry.side, entry.side, entry.depth)
        found.append(
            Atom(family, shape, types, width, rate / 4 if size > 2 and not is_tf32 else rate, repeats, is_tf32)
        )
    return tuple(sorted(found, key=lambda atom: (atom.shape[0], -atom.shape[2])))
