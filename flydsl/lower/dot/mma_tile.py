"""`MmaTile` on MFMA, WMMA and `mma.sync`."""

from __future__ import annotations

from typing import cast

from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import Module
from flydsl.lower.spelling import type_name
from flydsl.schedule.plans.dot.atoms import Atom
from flydsl.schedule.plans.dot.mma_tile import atom_of
from flydsl.schedule.plans.dot.records import MmaTile


def expand(module: Module, parts: Parts | None = None) -> str:
    parts = parts or Parts(module)
    problem, fields = parts.problem, parts.fields
    atom = atom_of(problem, module.target, cast(MmaTile, module.kernel.plan))
    warps = (fields["warps_m"], fields["warps_n"])
    threads = warps[0] * warps[1] * module.target.wave
    # A lane's run of narrow elements would fill only a part of a sector, so lanes trade runs in pairs.
    is_narrow = any(s.placement == "element" and s.buffer.dtype.itemsize < 4 for s in module.kernel.stores)
    is_mfma = module.target.matrix == "mfma" and (atom.shape[1], atom.width) == (16, 4)
    trades = is_narrow and (module.target.vendor == "nvidia" or is_mfma)
    width = 2 * atom.width if trades and fields["bn"] % (2 * atom.shape[1] * warps[1]) == 0 else atom.width

    tiling, operands, epilogue = parts.tiling(), parts.staged_operands(threads), parts.epilogue(width)
    operation = module.assign("operation", operation_text(atom))
    options = f"operation={operation}, warps={warps}, stages={fields['stages']}{parts.swizzle()}"
    module.line(f"{MATMUL}.mma_tile({tiling}, {operands}, {epilogue}, {options})")
    return module.text(parts.blocks, threads)


def operation_text(atom: Atom) -> str:
    a, b = map(type_name, atom.types)
    forms = {"nvvm.MmaSync": f"{a}, elem_ty_b={b}", "rocdl.cdna4.MFMAScale": f"{b}, {a}"}
    types = a if a == b else forms.get(atom.family, f"({b}, {a})")
    return f"fx.{atom.family}({', '.join(map(str, atom.shape))}, {types}{', xf32=True' * atom.xf32})"
