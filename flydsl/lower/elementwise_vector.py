"""`ElementwiseVector`: each block takes one run of the flattened output. An `ElementwisePack` has several of them."""

from __future__ import annotations

from flydsl.graph.ir.rounding import integer_range
from flydsl.lower.module import Module
from flydsl.lower.passes import Passes
from flydsl.lower.scope import ATOMICS, ELEMENT, Scope
from flydsl.lower.spelling import application, number
from flydsl.schedule.ir.index import Division, Index, variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.plans.elementwise.bins import OnChip, on_chip
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, is_dynamic, upper_bound
from flydsl.targets import Target

WARPS_IN_A_LINE = 4  # at least, since a warp with a vector that crosses into the next line runs both forms


def expand(module: Module) -> str:
    threads = module.kernel.plan.pinned()["threads"]
    if bins := on_chip(module.kernel, module.target):
        return _expand_on_chip(module, threads, bins)
    return module.text(_sweep(module, module.kernel, threads, "block_number"), threads)


def _expand_on_chip(module: Module, threads: int, bins: OnChip) -> str:
    """A scatter whose blocks each take many runs, into shared memory."""
    (store,), name, run = module.kernel.stores, module.fresh("bins"), module.fresh("run")
    pointer, dtype, combine = module.pointers[store.buffer], store.buffer.dtype, str(store.combine)
    identity = (-0.0 if dtype.is_float else 0) if combine == "add" else integer_range(dtype)[combine == "minimum"]
    arguments = f"{pointer}, {bins.size}, {bins.copies}, fx.{ATOMICS[combine]}, {number(identity, dtype)}"
    module.line(f"{name} = blocks.Bins(fx.SharedAllocator(), {arguments})")
    module.line(f"{pointer} = {name}.pointer")
    with module.block(f"def {run}(block, _):"):
        runs = _sweep(module, module.kernel, threads, "block")
    module.reach(runs + bins.blocks)
    module.line(f"fx.loop(block_number, Index({runs}), Index({bins.blocks}), {run})")
    module.line(f"{name}.flush(lambda left, right: {application(combine, ['left', 'right'], dtype)})")
    return module.text(bins.blocks, threads)


def expand_pack(module: Module) -> str:
    threads, parts = module.kernel.plan.pinned()["threads"], {}
    for kernel in module.kernel.parts:
        name = module.fresh("part")
        with module.block(f"def {name}(block):"):
            parts[name] = _sweep(module, kernel, threads, "block")
    module.line(f"blocks.dispatch(block_number, [{', '.join(parts)}], {list(parts.values())})")
    return module.text(sum(parts.values()), threads)


def _sweep(module: Module, kernel: Kernel, threads: int, block: str) -> Extent:
    """Prints one region's work, and returns the blocks that it takes."""
    width, unroll = (kernel.plan.pinned()[name] for name in ("width", "unroll"))
    length, run = kernel.region.cols, threads * unroll
    vectors = ceil_div(length, width)
    blocks = ceil_div(vectors, run)
    module.reach(blocks * run * width)

    module.line(f"layout = fx.make_layout((({threads}, {upper_bound(blocks)}), {unroll}), ((1, {run}), {threads}))")
    module.line(f"thread = (Index(fx.thread_idx.x), {block})")
    module.line(f"sweep = blocks.Sweep({module.extent(length)}, layout, thread, width={width}, index=Index)")
    outer = Scope(module, [], 1, "blocks.Live()")
    place = {COL: variable("at.col", vectors) * width + variable(ELEMENT, width)}
    body = Passes(outer, lambda: Scope(module, [place], width, "at.live", outer)).body(kernel.stores)
    if unroll > 1 or (size := _long_line(kernel.region, width, module.target)) is None:
        module.line(f"sweep.run({body})")
        return blocks

    module.line(f"line, along = sweep.first * {width} // {size}, sweep.first * {width} % {size}")
    start = variable("line", ceil_div(length, size)) * size + variable("along", size - width + 1)
    in_line = start + variable(ELEMENT, width)
    quick = Passes(outer, lambda: _InOneLine(module, place, in_line, width, outer)).body(kernel.stores)
    with module.block(f"if along <= {size - width}:  # the vector lies in one line"):
        module.line(f"sweep.run({quick})")
    with module.block("else:"):
        module.line(f"sweep.run({body})")
    return blocks


def _long_line(region: Region, width: int, target: Target) -> int | None:
    """The length of an inner axis that vectors do not divide, if few warps have a vector that crosses its end."""
    atoms = [atom for expr in region.exprs for index in expr.indices for atom, _ in index.terms]
    sizes = set()
    while atoms:
        if isinstance(atom := atoms.pop(), Division):
            atoms += [inner for inner, _ in atom.operand.terms]
            if atom.operand == variable(COL, region.cols) and not is_dynamic(atom.divisor) and atom.divisor % width:
                sizes.add(atom.divisor)
    return min(sizes) if sizes and min(sizes) >= WARPS_IN_A_LINE * target.wave * width else None


class _InOneLine(Scope):
    """Divides the position `in_line` instead, so that a quotient is the same for the whole vector."""

    def __init__(self, module: Module, place: dict[str, Index], in_line: Index, width: int, outer: Scope) -> None:
        super().__init__(module, [place], width, "at.live", outer)
        self._in_line = in_line

    def _place(self, index: Index) -> Index:
        divided = Index(tuple(term for term in index.terms if isinstance(term[0], Division)))
        placed = divided.substitute(lambda v: self._in_line if v.name == COL and not v.source else None)
        return super()._place(index - divided + placed)
