"""`ElementwiseVector`: each block takes one run of the flattened output."""

from __future__ import annotations

from flydsl.lower.module import Module
from flydsl.lower.passes import Passes
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.schedule.geometry import ceil_div
from flydsl.schedule.index import variable
from flydsl.schedule.scalar import COL


def expand(module: Module) -> str:
    kernel = module.kernel
    threads, width, unroll = (kernel.plan.pinned()[name] for name in ("threads", "width", "unroll"))
    length, run = kernel.region.cols, threads * unroll
    vectors = ceil_div(length, width)
    blocks = ceil_div(vectors, run)
    module.reach(blocks * run * width)

    module.line(f"layout = fx.make_layout((({threads}, {blocks}), {unroll}), ((1, {run}), {threads}))")
    module.line("thread = (Index(fx.thread_idx.x), Index(fx.block_idx.x))")
    module.line(f"sweep = blocks.Sweep({length}, layout, thread, width={width}, index=Index)")
    outer = Scope(module, [], 1, "blocks.Live()")
    place = {COL: variable("at.col", vectors) * width + variable(ELEMENT, width)}
    passes = Passes(outer, lambda: Scope(module, [place], width, "at.live", outer))
    module.line(f"sweep.run({passes.body(kernel.stores)})")
    return module.text(blocks, threads)
