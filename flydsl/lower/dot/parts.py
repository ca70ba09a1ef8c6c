"""Prints what every engine takes: the tiling, the operands with their prologues, and the epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from flydsl.lower.module import Module
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.lower.spelling import tuple_of, type_name
from flydsl.schedule.fusion.splitting import PART, SPLIT
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.images import WindowLoad
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Expr, K, Load, Reduction, in_order
from flydsl.schedule.plans.dot.problem import Along, Operand, Problem
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.sizes import Extent

VECTOR_BYTES = 16
MATMUL = "blocks.matmul"
CHIPLETS = {"gfx942": 8, "gfx950": 8}


def _vectors(name: str, extent: Extent, width: int) -> Index:
    return variable(name, ceil_div(extent, width)) * width + variable(ELEMENT, width)


class Parts:
    """Each method prints some lines of the kernel's body, and returns the name of what they define."""

    def __init__(self, module: Module, step: Problem | None = None, tile: tuple[int, int, int] | None = None) -> None:
        """In a chain, each `step` has parts and a `tile` of its own."""
        self.module, self.kernel = module, module.kernel
        self.problem, self.fields = step or Problem.of(self.kernel.region), self.kernel.plan.pinned()
        self.tile = tile or (self.fields["bm"], self.fields["bn"], self.fields["bk"])
        p = self.problem
        module.reach(max(p.batch * (p.m + self.tile[0]), p.n + self.tile[1], p.k + self.tile[2]))

    @property
    def blocks(self) -> Extent:
        (batch, m, n, _), (bm, bn, _) = self.problem.extents, self.tile
        return self.fields.get("blocks") or batch * ceil_div(m, bm) * ceil_div(n, bn) * self.fields["splits"]

    def swizzle(self) -> str:
        """The engine's keyword for operands that are not to be swizzled, with its comma."""
        wanted = tuple(self.fields.get(name) != "shared" for name in ("cache_a", "cache_b"))
        return "" if all(wanted) else f", swizzle={wanted}"

    def tiling(self, *, skips: bool = True) -> str:
        """An engine that `skips` leaves out the steps at which B is zero."""
        options = self.fields | {"chiplets": CHIPLETS.get(self.module.target.isa, 1)}
        given = [f"{name}={options[name]}" for name in ("splits", "group", "chiplets") if options[name] > 1]
        given += [f"blocks={options['blocks']}"] if "blocks" in options else []
        spans = self.problem.spans(*self.tile[1:]) if skips and options["splits"] == 1 else ()
        given += [f"spans={spans}"] if spans else []
        arguments = ", ".join([self.module.extent(*self.problem.extents), str(self.tile), *given, "index=Index"])
        return self.module.assign("tiling", f"{MATMUL}.Tiling({arguments})")

    def operand(self, operand: Operand, width: int, along: Along | None = None) -> str:
        """A `blocks.matmul.Operand`. Its sources are `early_loads([operand.expr])`, in that order."""
        along, hint = along or operand.along, "a" if operand is self.problem.a else "b"
        if operand.direct and along == operand.along and operand.is_aligned(width * operand.dtype.itemsize):
            start = operand.direct.start
            moves = f", lambda batch: {self.module.index(start)}" if start != Index() else ""
            self.module.reach(operand.loads[0].offset.bounds[1])
            strides = self.module.extent(*operand.direct.strides)
            memory = f"{MATMUL}.Strided({self.module.pointers[operand.direct.buffer]}, {strides}{moves})"
            return self.module.assign(hint, f"{MATMUL}.Operand.of({memory}, {width})")

        down, across = (width, 1) if along == "rows" else (1, width)
        place = {
            BATCH: variable("at.batch", self.kernel.region.extents[BATCH]),
            operand.row: _vectors("at.row", operand.rows, down),
            K: _vectors("at.col", operand.cols, across),
        }

        def scope() -> Scope:
            return Scope(self.module, [place], width, "at.live")

        loads = early_loads([operand.expr])
        sources, inner, parameters = self._sources(loads, scope, operand.row, K)
        arguments = f'{type_name(operand.dtype)}, "{along}", {width}, {sources}'
        if loads != [operand.expr] or not inner.known[operand.expr].is_vector:
            name = self.module.fresh(f"compute_{hint}")
            with self.module.block(f"def {name}({', '.join(['at', *parameters])}):"):
                self.module.line(f"return {inner.value(operand.expr)}")
            arguments += f", {name}"
        elif (
            (load := operand.window_vectors) and along == operand.along and width * load.dtype.itemsize == VECTOR_BYTES
        ):
            arguments += f", images={self._images(load)}"
        return self.module.assign(hint, f"{MATMUL}.Operand({arguments})")

    def windows(self, load: WindowLoad) -> str:
        """A `blocks.matmul.Windows`."""
        images = load.images
        window = ", ".join(
            f"{name}={getattr(images.window, name)}" for name in ("taps", "stride", "dilation", "before")
        )
        terms = f"channels={images.shape[-1] // images.groups}, depth={images.depth}" + ", contiguous=0" * (
            load.pixel == K
        )
        return self.module.assign("windows", f"{MATMUL}.Windows({self._extents(images.positions)}, {window}, {terms})")

    def _images(self, load: WindowLoad) -> str:
        images = load.images
        pointer = self.module.pointers[load.buffer] + (f" + {images.start}" if images.start else "")
        layout = f"{self._extents(images.shape[1:-1])}, {self._extents(images.strides[:-1])}"
        return self.module.assign("images", f"{MATMUL}.Images({pointer}, {layout}, {self.windows(load)})")

    def _extents(self, extents: Sequence[Extent]) -> str:
        return tuple_of([self.module.extent(extent) for extent in extents])

    def staged_operands(self, threads: int) -> str:
        """The text of `a, [b, ...]`, for a block whose threads all load."""
        sizes = [self.tile[0], *[self.tile[1]] * len(self.problem.bs)]
        pairs = zip(self.problem.operands, sizes, strict=True)
        a, *bs = (self.operand(operand, self.load_width(operand, rows, threads)) for operand, rows in pairs)
        return f"{a}, [{', '.join(bs)}]"

    def load_width(self, operand: Operand, rows: int, threads: int) -> int:
        """The widest access, unless that would leave threads idle or is not aligned."""
        narrowest = min((load.dtype.itemsize for load in operand.loads if len(load.free) > 1), default=4)
        widest = min(self.module.target.access_bytes // narrowest, power_above(rows * self.tile[2] // threads))
        width = math.gcd(widest, rows if operand.along == "rows" else self.tile[2])
        aligned = (n // narrowest for n in (16, 8, 4) if narrowest <= n <= width * narrowest and operand.is_aligned(n))
        return next(aligned, width)

    @cached_property
    def _results(self) -> list[Expr]:
        region = self.kernel.region
        reductions = [r for r in (*region.reductions, *region.column_reductions) if r in self.kernel.partials]
        return [*(store.value for store in self.kernel.stores), *(e for r in reductions for e in r.operands)]

    @cached_property
    def epilogue_loads(self) -> list[Load]:
        """What the epilogue's sources read, in their order."""
        return early_loads(self._results, self.kernel.region.products)

    def epilogue(self, width: int) -> str:
        """A `blocks.matmul.Epilogue`. Its stores are `kernel.stores`, and its sums have the accumulator's dtype."""
        module, region, results, loads = self.module, self.kernel.region, self._results, self.epilogue_loads
        sources, scope, parameters = self.result_sources(loads, width)

        sums, compute = [module.fresh(p.label or "sums") for p in region.products], module.fresh("finish")
        with module.block(f"def {compute}({', '.join(['at', *sums, *parameters])}):"):
            for product, name in zip(region.products, sums, strict=True):
                scope.define(product, name, is_vector=True)
                if product.dtype != self.problem.accumulator:
                    module.line(f"{name} = {name}.to({type_name(product.dtype)})")
            module.line(f"return {tuple_of([scope.value(result) for result in results])}")

        stores = [self.store(store, width) for store in self.kernel.stores]
        arguments = [str(width), compute, f"[{', '.join(stores)}]", sources]
        if region.reductions:
            arguments.append(f"along_rows={self._partial(region.reductions, 1)}")
        if region.column_reductions:
            arguments.append(f"down_columns={self._partial(region.column_reductions, width)}")
        if region.products[0].holes is not None:
            arguments.append(f"holes={self._holes()}")
        return self.module.assign("epilogue", f"{MATMUL}.Epilogue({', '.join(arguments)})")

    def result_sources(self, loads: Sequence[Load], width: int) -> tuple[str, Scope, list[str]]:
        """As `_sources` gives them, for loads at the result's rows and columns."""
        return self._sources(loads, lambda: self._result_scope(width), ROW, COL)

    def _holes(self) -> str:
        """A `blocks.matmul.Holes`."""
        problem, side = self.problem, ", in_a=True" * (self.kernel.region.products[0].holes == 0)
        a, *bs = (self.operand(operand, 1) for operand in problem.operands)
        sums = f"{self.module.extent(*problem.extents[1:])}, {type_name(problem.accumulator)}"
        return self.module.assign("holes", f"{MATMUL}.Holes({a}, [{', '.join(bs)}], {sums}{side})")

    def store(self, store: Store, width: int, along: Along = "cols") -> str:
        """A function that stores one vector of the result."""
        name = self.module.fresh(f"store_{self.module.pointers[store.buffer]}")
        with self.module.block(f"def {name}(at, value):"):
            scope = self._result_scope(width, along)
            for index in store.roots[1:]:
                scope.value(index)
            scope.store(store.buffer, store.offset, "value", scope.value(store.valid) if store.valid else None)
        return name

    def rows(self, buffer: Buffer, start: Index) -> str:
        """A `blocks.matmul.Rows` of the result."""
        place = self._result_place(1)
        first = self.module.index(start.substitute(lambda v: place.get(v.name)))
        return self.module.assign("rows", f"{MATMUL}.Rows({self.module.pointers[buffer]}, lambda at: {first})")

    def _result_scope(self, width: int, along: Along = "cols") -> Scope:
        return Scope(self.module, [self._result_place(width, along)], width, "at.live")

    def _result_place(self, width: int, along: Along = "cols") -> dict[str, Index]:
        p, (down, across) = self.problem.extents, (width, 1) if along == "rows" else (1, width)
        return {
            ROW: variable("at.batch", p.batch) * p.m + _vectors("at.row", p.m, down),
            COL: _vectors("at.col", p.n, across),
            SPLIT: variable("at.split", self.fields["splits"]),
        }

    def _sources(
        self, loads: Sequence[Load], scope: Callable[[], Scope], row: str, col: str
    ) -> tuple[str, Scope, list[str]]:
        """The text of a list of sources, and a scope in which the parameters, also returned, hold their values."""
        module, inner = self.module, scope()
        sources, parameters = [], []
        for load in loads:
            text, is_vector = scope().spell(load)
            name = module.fresh(f"load_{module.pointers[load.buffer]}")
            with module.block(f"def {name}(at):"):
                module.line(f"return {text}")
            varies = (row in load.free, col in load.free)
            sources.append(f"{MATMUL}.Source({name}{'' if all(varies) else f', varies={varies}'})")
            parameters.append(module.fresh(f"from_{module.pointers[load.buffer]}"))
            inner.define(load, parameters[-1], is_vector)
        return f"[{', '.join(sources)}]", inner, parameters

    def _partial(self, reductions: Sequence[Reduction], width: int) -> str:
        name, scope = self.module.fresh("leave"), self._result_scope(width)
        with self.module.block(f"def {name}(at, {PART}, state):"):
            for k, share in enumerate(share for reduction in reductions for share in self.kernel.partials[reduction]):
                scope.store(share.buffer, share.offset, f"state[{k}]")
        return f"{MATMUL}.Partial({self.module.reducer(reductions)}, {name})"


def early_loads(roots: Iterable[Expr], known: Sequence[Expr] = ()) -> list[Load]:
    """The loads whose addresses need no other value, so that they can be issued ahead."""
    return [e for e in in_order(roots, known.__contains__) if isinstance(e, Load) and not e.inputs]
