"""`ElementwiseVector`: each block takes one run of the flattened output. An `ElementwisePack` has several of them."""

from __future__ import annotations

from flydsl.lower.module import Module
from flydsl.lower.passes import Passes
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.schedule.geometry import ceil_div
from flydsl.schedule.index import variable
from flydsl.schedule.kernels import Kernel
from flydsl.schedule.scalar import COL
from flydsl.sizes import Extent, most


def expand(module: Module) -> str:
    threads = module.kernel.plan.pinned()["threads"]
    return module.text(_sweep(module, module.kernel, threads, "Index(fx.block_idx.x)"), threads)


def expand_pack(module: Module) -> str:
    threads, parts = module.kernel.plan.pinned()["threads"], {}
    for kernel in module.kernel.parts:
        name = module.fresh("part")
        with module.block(f"def {name}(block):"):
            parts[name] = _sweep(module, kernel, threads, "block")
    module.line(f"blocks.dispatch(Index(fx.block_idx.x), [{', '.join(parts)}], {list(parts.values())})")
    return module.text(sum(parts.values()), threads)


def _sweep(module: Module, kernel: Kernel, threads: int, block: str) -> Extent:
    """Prints one region's work, and returns the blocks that it takes."""
    width, unroll = (kernel.plan.pinned()[name] for name in ("width", "unroll"))
    length, run = kernel.region.cols, threads * unroll
    vectors = ceil_div(length, width)
    blocks = ceil_div(vectors, run)
    module.reach(blocks * run * width)

    module.line(f"layout = fx.make_layout((({threads}, {most(blocks)}), {unroll}), ((1, {run}), {threads}))")
    module.line(f"thread = (Index(fx.thread_idx.x), {block})")
    module.line(f"sweep = blocks.Sweep({module.extent(length)}, layout, thread, width={width}, index=Index)")
    outer = Scope(module, [], 1, "blocks.Live()")
    place = {COL: variable("at.col", vectors) * width + variable(ELEMENT, width)}
    passes = Passes(outer, lambda: Scope(module, [place], width, "at.live", outer))
    module.line(f"sweep.run({passes.body(kernel.stores)})")
    return blocks
