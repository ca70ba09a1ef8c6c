"""`MmaTile` for few rows, with both operands in registers, alone or joined with its neighbours."""

from __future__ import annotations

from dataclasses import replace

from flydsl.lower.dot.mma_tile import operation_text
from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import BLOCK, Module
from flydsl.lower.spelling import type_name
from flydsl.lower.tiles import print_inside
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.dot.few_rows import Lanes
from flydsl.schedule.plans.dot.joined import Joined
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, upper_bound


def expand(module: Module) -> str:
    kernel, target = module.kernel, module.target
    joined = kernel if isinstance(kernel, Joined) else None
    dots = joined.dots if joined else (kernel,)
    prologue, beside, rows = (joined.prologue, joined.beside, joined.on_chip) if joined else (None, None, None)
    lanes = [Lanes.of_kernel(dot, target, resident=bool(prologue)) for dot in dots]
    weights = [load.buffer for each in lanes for b in each.problem.bs for load in b.loads]
    if module.overlaps and "blocks" not in kernel.plan.pinned():
        module.waits_itself = True
        module.early = tuple(dict.fromkeys(weights)) if all(buffer in module.settled for buffer in weights) else ()
        module.prefetch_small_inputs()

    module.need_allocator()
    ready = "fx.wait_for_dependencies" if module.waits_itself else None
    if prologue and rows:
        module.pointers[rows] = module.assign(
            "rows", f"blocks.shared_array(shared, {type_name(rows.dtype)}, {rows.shape[0] * rows.strides[0]})"
        )
        ready = _prologue(module, prologue, ready)
    jobs: dict[str, Extent] = {}
    size, dtype = max(each.partial_sums for each in lanes), type_name(lanes[0].problem.accumulator)
    scratch = module.assign("scratch", f"blocks.shared_array(shared, {dtype}, {size})")
    for dot, each in zip(dots, lanes, strict=True):
        with module.block(f"def {(name := module.fresh('product'))}(block):"), module.printing(dot):
            jobs[name] = _product(module, each, ready, scratch)
    if beside:
        with module.block(f"def {(name := module.fresh('store_rows'))}({BLOCK}):"):
            module.line("fx.wait_for_dependencies()" * module.waits_itself)
            jobs[name] = print_inside(module, beside)
    if len(jobs) == 1:
        module.line(f"{name}(Index(fx.block_idx.x))")
    else:
        module.line(f"blocks.dispatch(Index(fx.block_idx.x), [{', '.join(jobs)}], {list(jobs.values())})")
    if rows:
        del module.pointers[rows]

    # Left to itself, ptxas saves registers by putting loads off until they are needed.
    blocks = sum(jobs.values())
    per_unit = min(*(each.blocks_per_unit for each in lanes), ceil_div(upper_bound(blocks), target.units))
    limit = per_unit if target.vendor == "nvidia" else None
    return module.text(blocks, lanes[0].threads, cluster=lanes[0].cluster, blocks_per_unit=limit)


def _prologue(module: Module, kernel: Kernel, wait: str | None) -> str:
    """The function that waits, if the kernel does, and then computes A."""
    with module.block(f"def {(rows := module.fresh('compute_rows'))}({BLOCK}):"):
        groups = print_inside(module, kernel)
    with module.block(f"def {(ready := module.fresh('ready'))}():"):
        module.line(f"{wait}()" if wait else "")
        for group in range(groups):
            module.line(f"{rows}(Index({group}))")
        module.line("fx.barrier()")
    return ready


def _product(module: Module, lanes: Lanes, ready: str | None, scratch: str) -> Extent:
    """Prints the work of `module.kernel` for `block`, and returns the blocks that it takes."""
    parts, target = Parts(module, lanes.problem), module.target  # `lanes` knows A by its identity
    # AMD's atoms are printed with B first, for the engine that swaps their operands.
    atom = replace(lanes.atom, types=lanes.atom.types[::-1]) if target.vendor == "amd" else lanes.atom
    module.reach(parts.problem.k + (parts.fields["stages"] + 1) * parts.tile[2])

    tiling = parts.tiling(skips=False)
    a, *bs = (parts.operand(x, lanes.width(x), lanes.along(x)) for x in parts.problem.operands)
    epilogue, operation = parts.epilogue(lanes.epilogue_width), module.assign("operation", operation_text(atom))
    options = f"operation={operation}, warps={lanes.warps}, stages={parts.fields['stages']}, run={lanes.run}"
    further = {"ready": ready, "early": bool(module.early), "resident": lanes.resident}
    further |= {"cluster": lanes.cluster > 1, "scratch": scratch}
    options += "".join(f", {name}={value}" for name, value in further.items() if value)
    module.line(
        f"{MATMUL}.few_rows({tiling}, {a}, [{', '.join(bs)}], {epilogue}, {options}, block=block, shared=shared)"
    )
    return parts.blocks
