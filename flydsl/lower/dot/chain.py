"""Prints a chain: a `Product` or a `Pass` of `blocks.matmul.chain` for each step, and the function that runs them."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.lower.dot.mma_tile import operation_text
from flydsl.lower.dot.parts import CHIPLETS, MATMUL, Parts
from flydsl.lower.dot.wgmma import Descriptors
from flydsl.lower.module import Module
from flydsl.lower.spelling import tuple_of
from flydsl.schedule.ir.chains import Moved, TileProduct
from flydsl.schedule.ir.scalar import COL, Expr, Load, Reduced
from flydsl.schedule.plans.chain.geometry import Geometry
from flydsl.schedule.plans.chain.hopper import HopperGeometry
from flydsl.schedule.plans.chain.matrix_units import MmaGeometry
from flydsl.schedule.plans.chain.planning import geometry_of
from flydsl.schedule.plans.chain.steps import Loop, Multiply, Pass, Step
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.dot.tma import operand_view, shifted_start
from flydsl.schedule.plans.rows.geometry import ceil_div

CHAIN = f"{MATMUL}.chain"


def expand(module: Module) -> str:
    geometry = geometry_of(module.kernel, module.target)
    return (_Hopper if isinstance(geometry, HopperGeometry) else _MatrixUnits)(module, geometry).text()


class _Printer:
    def __init__(self, module: Module, geometry: Geometry) -> None:
        self.module, self.geometry = module, geometry
        self.names: dict[Step, str] = {}
        self.tiles: dict[object, str] = {}  # the name of each value that a step gives
        self.scalars: set[Expr] = set()  # of the kept values, those that are the same along a vector

    def operands(self, step: Multiply, parts: Parts) -> tuple[str, str, int]:
        """The text of A and of B, and the terms of a step."""
        raise NotImplementedError

    def options(self, step: Pass, parts: Parts, epilogue: str, loads: Sequence[Load]) -> list[str]:
        """The engine's own keywords of a pass."""
        return []

    def run(self, engine: str, options: str) -> None:
        module, g = self.module, self.geometry
        module.reach(g.batches * (g.m + g.bm * g.cluster))
        counts = {"tiles": g.tiles, "sweep": g.sweep, "group": g.fields["group"]}
        given = "".join(f", {name}={count}" for name, count in counts.items() if count > 1)
        shape = module.extent(*g.chain.space.shape[:2])
        tiling = module.assign("tiling", f"{CHAIN}.ChainTiling({shape}, {g.bm}{given}, index=Index)")
        for step in g.program.steps:
            self.names[step] = self._product(step) if isinstance(step, Multiply) else self._pass(step)

        name = module.fresh("steps")
        with module.block(f"def {name}(block):"):
            self._call(g.program.head)
            sections = [(count, module.fresh("one_tile")) for count in g.counts]
            for section, (_, function) in zip(g.program.sections, sections, strict=True):
                with module.block(f"def {function}():"):
                    self._call(section.steps, once=[step for step in section.steps if step not in g.tiled_steps])
            if sections:
                module.line(f"block.each_tile({', '.join(f'({count}, {function})' for count, function in sections)})")
        module.line(f"{CHAIN}.{engine}({tiling}, [{', '.join(self.names.values())}], {options}).run({name})")

    def _columns(self, step: Step) -> str:
        tiled = ", tiled=True" * (step in self.geometry.tiled_steps | self.geometry.looped_steps)
        return f"{CHAIN}.Columns({step.width}, {self.geometry.width(step)}{tiled})"

    def _parts(self, step: Step, bk: int = 1) -> Parts:
        return Parts(self.module, step.problem, (self.geometry.bm, self.geometry.width(step), bk))

    def _product(self, step: Multiply) -> str:
        a, b, bk = self.operands(step, self._parts(step, self.geometry.depth(step)))
        arguments = f"{a}, {b}, {self._columns(step)}, terms={step.product.terms}, bk={bk}"
        arguments += f", part={self.geometry.part}" * (step in self.geometry.totals)
        return self.module.assign("product", f"{CHAIN}.Product({arguments})")

    def _pass(self, step: Pass) -> str:
        module, parts, width = self.module, self._parts(step), self.geometry.run
        loads = [e for e in step.exprs if isinstance(e, Load) and not e.inputs]
        sources, scope, parameters = parts.result_sources(loads, width)
        tiles, compute = [module.fresh(e.label or "tile") for e in step.takes], module.fresh("compute")
        with module.block(f"def {compute}({', '.join(['at', *tiles, *parameters])}):"):
            for e, name in zip(step.takes, tiles, strict=True):
                scope.define(e, name, is_vector=COL in e.free and e not in self.scalars)
            module.line(f"return {tuple_of([scope.value(result) for result in step.results])}")
        self.scalars.update(e for e in step.kept if not scope.known[e].is_vector)
        stores = ", ".join(parts.store(store, width) for store in step.stores)
        epilogue = module.assign("epilogue", f"{MATMUL}.Epilogue({width}, {compute}, [{stores}], {sources})")
        options = [f"kept={len(step.kept)}"] * bool(step.kept)
        options += [f"reducer={module.reducer(step.reductions)}"] if step.reductions else []
        options += [f"segment={step.segment}"] * bool(step.segment)
        options += self.options(step, parts, epilogue, loads)
        return module.assign("row_pass", f"{CHAIN}.Pass({', '.join([self._columns(step), epilogue, *options])})")

    def _call(self, steps: Sequence[Step | Loop], once: Sequence[Step] = ()) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
                continue
            arguments = ", ".join([self.names[step], *(self._tile(e, step) for e in step.takes)])
            if step in self.geometry.totals:
                self.module.line(f"block.accumulate({arguments})")
            elif isinstance(step, Multiply):
                self.module.line(f"{self._named(step.gives)[0]} = block.multiply({arguments})")
            else:
                results = [*([] if step in self.geometry.looped_steps else self._results(step)), *step.kept]
                self._unpack(results, f"block.{'apply_once' if step in once else 'apply'}({arguments})")

    def _loop(self, loop: Loop) -> None:
        name = self.module.fresh("one_part")
        with self.module.block(f"def {name}():"):
            self._call(loop.body)
        carried: list[Step] = [
            *(step for step in loop.steps if isinstance(step, Pass) and step.reductions),
            *loop.totals,
        ]
        arguments = [str(ceil_div(loop.width, self.geometry.part)), name, *(self.names[step] for step in carried)]
        self._unpack(
            [each for step in carried for each in self._results(step)], f"block.each_part({', '.join(arguments)})"
        )

    @staticmethod
    def _results(step: Step) -> Sequence[object]:
        """Of a product, or of a pass's reductions."""
        return (
            step.gives
            if isinstance(step, Multiply)
            else [(r, k) for r in step.reductions for k in range(len(r.operands))]
        )

    def _named(self, values: Sequence[object]) -> list[str]:
        for value in values:
            hint = "sums" if isinstance(value, TileProduct) else "kept" if isinstance(value, Expr) else "total"
            self.tiles[value] = self.module.fresh(getattr(value, "label", None) or hint)
        return [self.tiles[value] for value in values]

    def _unpack(self, values: Sequence[object], call: str) -> None:
        self.module.line(f"{tuple_of(self._named(values))} = {call}" if values else call)

    def _tile(self, e: Expr, step: Step) -> str:
        if isinstance(step, Pass) and isinstance(e, Moved):
            return self.module.assign(
                "moved", f"block.moved({self.tiles[e.operands[0]]}, {self.geometry.shifts(step, e)})"
            )
        return self.tiles[(e.reduction, e.position) if isinstance(step, Pass) and isinstance(e, Reduced) else e]


class _MatrixUnits(_Printer):
    geometry: MmaGeometry

    def text(self) -> str:
        g, chiplets = self.geometry, CHIPLETS.get(self.module.target.isa, 1)
        options = f"operation={operation_text(g.atom)}, warps={g.warps}, run={g.run}, stages={g.fields['stages']}"
        self.run("MmaChain", options + f", chiplets={chiplets}" * (chiplets > 1))
        return self.module.text(g.grid, g.threads)

    def operands(self, step: Multiply, parts: Parts) -> tuple[str, str, int]:
        def staged(operand: Operand, rows: int) -> str:
            return parts.operand(operand, parts.load_width(operand, rows, self.geometry.threads))

        a = staged(step.problem.a, parts.tile[0]) if step.streamed else "None"
        return a, staged(step.problem.bs[0], parts.tile[1]), parts.tile[2]


class _Hopper(_Printer):
    geometry: HopperGeometry

    def text(self) -> str:
        g, fields = self.geometry, self.geometry.fields
        self.descriptors = Descriptors(self.module)
        options = f"groups={g.groups}, stages={fields['stages']}, blocks={fields['blocks']}"
        options += f", turns={g.turns}" * (g.turns > 1)
        options += f", cluster={g.cluster}" * (g.cluster > 1) + ", spans_rows=True" * g.spans_rows
        self.run("HopperChain", f"{options}, room={g.room}, buffers={g.buffers}")
        host = self.descriptors.host
        return self.module.text(fields["blocks"], g.all_threads, cluster=g.cluster, blocks_per_unit=1, host=host)

    def operands(self, step: Multiply, parts: Parts) -> tuple[str, str, int]:
        g, (bm, bn, bk), (b,) = self.geometry, parts.tile, step.problem.bs
        left = operand_view(step.problem.a) if step.streamed else None
        a = self.descriptors.operand("a", left, (bm, bk)) if left else "None"
        if step not in g.resident and (right := operand_view(b)):
            return a, self.descriptors.operand("b", right, (bn, bk), g.stacked), bk
        return a, parts.operand(b, parts.load_width(b, bn, g.all_threads)), bk

    def options(self, step: Pass, parts: Parts, epilogue: str, loads: Sequence[Load]) -> list[str]:
        g, outlets = self.geometry, []
        for store in step.stores:
            if view := g.outlet(step, store):
                outlets.append(self.descriptors.matrices("c", view, "outlet_atom", str(g.width(step))))
            else:
                start = shifted_start(step.problem, store)
                outlets.append("None" if start is None else parts.rows(store.buffer, start))
        options = [f"outlets=[{', '.join(outlets)}]"] * bool(outlets) + ["settles=True"] * g.outlasts_a_product(step)
        if views := g.staged(step):
            shape = (g.bm, g.piece(step))
            staged = (
                f"{epilogue}.sources[{loads.index(load)}]: {self.descriptors.operand('d', view, shape)}"
                for load, view in views.items()
            )
            options += [f"staged={{{', '.join(staged)}}}", f"span={g.span(step)}"]
        return options
