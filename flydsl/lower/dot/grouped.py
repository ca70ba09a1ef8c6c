"""Grouped products. The engines are those of dots, on parts of the operands that the kernel finds as it runs."""

from __future__ import annotations

from flydsl.graph.ir.grouped_nodes import BAD_ENDS
from flydsl.lower.dot import block_tile, mma_tile, wgmma
from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import Module
from flydsl.lower.scope import Scope
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import BATCH
from flydsl.schedule.plans.dot.engine import DotKernel
from flydsl.schedule.plans.dot.problem import Along, Operand
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.tma import TmaView, operand_view, shifted_start, store_view
from flydsl.schedule.plans.dot.wgmma_shape import WARPGROUP, Shape
from flydsl.schedule.plans.grouped.planning import cut_axis, product_of, wgmma_target
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.sizes import Extent, gcd, is_dynamic

FEW_ROWS, SWIZZLED_ROWS = 32, 8  # TMA takes about as long to fill a row with zeros as to fetch one


def expand(module: Module, kernel: DotKernel) -> str:
    if kernel.engine == "wgmma":
        return _on_hopper(module)
    return {"mma_tile": mma_tile, "block_tile": block_tile}[kernel.engine].expand(module, _GroupParts(module))


def _groups(parts: Parts) -> str:
    """A `blocks.matmul.Groups`."""
    module, product = parts.module, product_of(parts.kernel.region)
    end, (_, m, _, k) = module.fresh("end"), product.shape
    with module.block(f"def {end}(group):"):
        module.line("group = Index(group)")
        scope = Scope(module, [{BATCH: variable("group", product.groups)}], 1, "blocks.Live()")
        module.line(f"return {scope.value(product.operands[2])}")
    length, check = module.extent(m if product.cuts == "rows" else k), module.check(BAD_ENDS, product.origin)
    return module.assign("groups", f'{MATMUL}.Groups("{product.cuts}", {product.groups}, {length}, {end}, {check})')


class _GroupParts(Parts):
    """Prints the whole product's parts, and then has a `blocks.matmul.GroupTile` narrow them to the block's group."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.product, self._mine = product_of(self.kernel.region), module.fresh("mine")

    @property
    def blocks(self) -> Extent:
        if self.product.cuts == "terms":
            return super().blocks
        (_, m, n, _), (bm, bn, _) = self.problem.extents, self.tile
        return (m // bm + self.product.groups + 1) * ceil_div(n, bn)

    def tiling(self, *, skips: bool = True) -> str:
        shape = self.module.extent(1, *self.problem.extents[1:])
        whole = f"{MATMUL}.Tiling({shape}, {self.tile}, group={self.fields['group']}, index=Index)"
        self.module.line(f"{self._mine} = {MATMUL}.GroupTile({_groups(self)}, {whole})")
        return f"{self._mine}.tiling"

    def operand(self, operand: Operand, width: int, along: Along | None = None) -> str:
        """A group may start anywhere, so no vector runs along the axis that is cut."""
        axis = cut_axis(self.product, self.problem, operand)
        return super().operand(operand, width, along if axis is None else "rows" if axis else "cols")

    def staged_operands(self, threads: int) -> str:
        return f"*{self._mine}.factors({super().staged_operands(threads)})"

    def epilogue(self, width: int) -> str:
        return f"{self._mine}.epilogue({super().epilogue(width)})"


def _on_hopper(module: Module) -> str:
    parts, descriptors = Parts(module), wgmma.Descriptors(module)
    problem, plan, product = parts.problem, parts.fields, product_of(module.kernel.region)
    shape, (_, m, n, k) = Shape.of(MmaTile(**plan)), problem.extents
    module.reach(problem.batch * (problem.m + shape.bm * shape.cluster))

    def matrices(hint: str, view: TmaView, axis: int | None, function: str, arguments: str, rows: str = "") -> str:
        if axis is None:
            return descriptors.matrices(hint, view, function, arguments)
        atom, tensor = module.fresh(f"map_{hint}"), wgmma.tensor_text(module, *view[:4])
        descriptors.host[atom] = f"{MATMUL}.{function}({MATMUL}.clipped_view({tensor}, {axis}), {arguments})"
        return module.assign(hint, f"{MATMUL}.Clipped({atom}, {axis}{rows})")

    def factor(operand: Operand) -> str:
        if (view := operand_view(operand)) is None:
            raise TypeError("the wgmma engine was given an operand that TMA cannot read")
        hint, rows, cluster = ("a", shape.bm, 1) if operand is problem.a else ("b", shape.bn, shape.cluster)
        is_short = operand is problem.a and product.cuts == "rows" and problem.m <= min(rows // 2, FEW_ROWS)
        rows = max(power_above(problem.m), SWIZZLED_ROWS) if is_short else rows
        options = f"{(rows, shape.bk)}, contiguous={view.contiguous}, cluster={cluster}"
        return matrices(
            hint, view, cut_axis(product, problem, operand), "tma_atom", options, f", rows={rows}" * is_short
        )

    def outlet(store: Store) -> str:
        if (view := store_view(problem, store)) and view.strides[-2]:
            return matrices(
                "c", view, 0 if product.cuts == "rows" else None, "outlet_atom", str(shape.piece(problem) or shape.bn)
            )
        start = shifted_start(problem, store)
        return "None" if start is None else parts.rows(store.buffer, start)

    (a, *bs), outlets = map(factor, problem.operands), list(map(outlet, module.kernel.stores))
    terms = k if is_dynamic(k) else ceil_div(k, shape.bk) * shape.bk  # no step is cut short
    counts = f"groups={shape.groups}, turns={shape.turns}, cluster={shape.cluster}, band={plan['group']}"
    arguments = f"{module.extent(1, m, n, terms)}, {parts.tile}, {plan['stages']}, {plan['blocks']}, {counts}"
    tiling, groups = module.assign("tiling", f"{MATMUL}.HopperTiling({arguments})"), _groups(parts)
    ragged = product.cuts == "rows" or gcd(m) % (shape.bm * shape.cluster) != 0, gcd(n) % shape.bn != 0
    finish = wgmma.fragments(parts, descriptors, outlets, ragged, wgmma_target(module.target, product))
    module.line(f"{MATMUL}.GroupedProduct(shared, {tiling}, {groups}, {a}, [{', '.join(bs)}]).run({finish})")
    threads = WARPGROUP * (1 + shape.consumers)
    return module.text(plan["blocks"], threads, cluster=shape.cluster, blocks_per_unit=1, host=descriptors.host)
