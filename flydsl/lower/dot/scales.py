"""The scales of a block-scaled product, as `blocks.matmul.HopperProduct` asks for them."""

from __future__ import annotations

from flydsl.graph.ir.scaled_nodes import STEP
from flydsl.lower.module import Module
from flydsl.lower.scope import Scope
from flydsl.schedule.fusion.cost import SECTOR_BYTES
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.scalar import K, Load, M, N, in_order
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.schedule.plans.scaled.exprs import ScaledProduct


def scales_argument(module: Module) -> str:
    """With its comma, or nothing for a plain product."""
    product = module.kernel.region.products[0]
    if not isinstance(product, ScaledProduct):
        return ""
    (_, m, n, k), names = product.shape, []
    for buffer in dict.fromkeys(e.buffer for e in in_order(product.operands[2:]) if isinstance(e, Load)):
        # A step asks only for the next one's scales, which hides the cache's latency but not that of memory.
        each, thread = SECTOR_BYTES // buffer.dtype.itemsize, "(fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x)"
        live = f"blocks.Live().where(Index{thread} < ({buffer.size}) // {each})"
        module.line(f"blocks.prefetch({module.pointers[buffer]}, Index{thread} * {each}, {live})")
    for name, extent, scale in zip((M, N), (m, n), product.operands[2:], strict=True):
        names.append(module.fresh("scale"))
        with module.block(f"def {names[-1]}(row, step):"):
            module.line(f"row, step = fx.min(Index(row), {extent} - 1), Index(step)")
            place = {name: variable("row", extent), K: variable("step", ceil_div(k, STEP)) * STEP}
            module.line(f"return {Scope(module, [place], 1, 'blocks.Live()').value(scale)}")
    return f", lambda patch, step: ([{names[0]}(row, step) for row in patch.rows], {names[1]}(patch.column, step))"
