"""`BlockTile`: a dot on the vector units."""

from __future__ import annotations

import math

from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import Module
from flydsl.lower.spelling import type_name


def expand(module: Module, parts: Parts | None = None) -> str:
    parts = parts or Parts(module)
    problem, fields, (bm, bn, _) = parts.problem, parts.fields, parts.tile
    tm, tn, dtype = fields["tm"], fields["tn"], problem.accumulator
    threads = bm // tm * (bn // tn)

    tiling, operands = parts.tiling(), parts.staged_operands(threads)
    epilogue = parts.epilogue(math.gcd(tn, module.target.access_bytes // dtype.itemsize))
    options = f"dtype={type_name(dtype)}, thread_tile={(tm, tn)}, stages={fields['stages']}{parts.swizzle()}"
    module.line(f"{MATMUL}.block_tile({tiling}, {operands}, {epilogue}, {options})")
    # Two blocks on a unit hide each other's barriers, if the compiler keeps to the registers that this leaves.
    paired = module.target.vendor == "nvidia" and threads == 256 and tm * tn * len(problem.bs) * dtype.itemsize <= 256
    return module.text(parts.blocks, threads, blocks_per_unit=2 if paired else None)
