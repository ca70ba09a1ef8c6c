"""Prints what every engine takes: the tiling, the rule that makes weights of scores, and the results."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.lower.attention.approximations import score_scope
from flydsl.lower.module import Module
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.lower.spelling import number, tuple_of, type_name
from flydsl.schedule.fusion.splitting import SPLIT
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Constant, Expr, Load, in_order
from flydsl.schedule.plans.attention.exprs import FEATURE, HEAD, OTHER, OWN, REPEAT, Score, Space, Statistic
from flydsl.schedule.plans.attention.limits import FIRST, LAST, Limit
from flydsl.schedule.plans.attention.paging import Paging
from flydsl.schedule.plans.attention.problem import Problem, rows_in_memory
from flydsl.schedule.plans.dot.problem import Operand
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, gcd, upper_bound

ATTENTION = "blocks.attention"


def _vectors(name: str, extent: Extent, width: int) -> Index:
    return variable(name, ceil_div(extent, width)) * width + variable(ELEMENT, width)


class Parts:
    """Each method prints some lines of the kernel's body, and returns the name of what they define."""

    def __init__(self, module: Module, space: Space, tile: tuple[int, int], splits: int = 1) -> None:
        self.module, self.space, self.tile, self.splits = module, space, tile, splits
        module.reach(max(upper_bound(space.rows) + tile[0], upper_bound(space.others) + tile[1]))

    def scope(self, width: int = 1, features: int | None = None, kind: type[Scope] = Scope) -> Scope:
        """For vectors of a row's `features`, or else of other rows."""
        s = self.space
        extents = {BATCH: s.batches, HEAD: s.heads, REPEAT: s.repeats, OWN: s.rows, OTHER: s.others, SPLIT: self.splits}
        place = {name: variable(f"at.{name}", extent) for name, extent in extents.items()}
        if features is None:
            place[OTHER] = _vectors("at.other", s.others, width)
        else:
            place[FEATURE] = place[COL] = _vectors("at.feature", features, width)
        return kind(self.module, [{ROW: s.row}, place], width, "at.live")

    def tiling(self, **options: object) -> str:
        s, usual = self.space, (1, False, None)
        options = {"repeats": s.repeats, "splits": self.splits, **options}
        given = [f"{name}={value}" for name, value in options.items() if value not in usual]
        arguments = ", ".join([self.module.extent(*s.shape), str(self.tile), *given, "index=Index"])
        return self.module.assign("tiling", f"{ATTENTION}.Tiling({arguments})")

    def _at(self, index: Index) -> str:
        """The text of an index, in which a place called `at` gives the batch, the head and the repeat."""
        outer = (BATCH, HEAD, REPEAT)
        return self.module.index(
            index.substitute(lambda v: variable(f"at.{v.name}", v.extent) if v.name in outer else None)
        )

    def limits(self, limits: Sequence[Limit]) -> str:
        name, text = self.module.fresh("limits"), self._at
        with self.module.block(f"def {name}(at, {FIRST}, {LAST}):"):
            each = (f"{ATTENTION}.Limit({x.scale}, {text(x.least)}, {text(x.most)})" for x in limits)
            self.module.line(f"return [{', '.join(each)}]")
        return name

    def function(self, hint: str, scope: Scope, given: Sequence[Expr], roots: Sequence[Expr], many: bool = True) -> str:
        """A function of a place and the `given` values, which returns the roots."""
        name, parameters = self.module.fresh(hint), self._parameters(scope, given)
        with self.module.block(f"def {name}({parameters}):"):
            values = [scope.value(root) for root in roots]
            self.module.line(f"return {tuple_of(values) if many else values[0]}")
        return name

    def _parameters(self, scope: Scope, given: Sequence[Expr]) -> str:
        names = [self.module.fresh(e.label or scope.hint(e)) for e in given]
        for e, name in zip(given, names, strict=True):
            scope.define(e, name, is_vector=bool(e.free & {OTHER, COL}))
        return ", ".join(["at", *names])

    def matrix(self, hint: str, x: Operand, width: int, *, is_tiled: bool = False) -> str:
        scope, name = self.scope(width, x.cols), self.module.fresh(f"read_{hint}")
        with self.module.block(f"def {name}(at):"):
            value = scope.value(x.expr)
            is_zeroed = isinstance(x.expr, Load) and scope.known[x.expr].is_vector
            self.module.line(f"return {value if is_zeroed else f'at.live.select({value}, {number(0, x.dtype)})'}")
        arguments = f"{name}, {x.cols}, {width}"
        if is_tiled and self.module.target.vendor == "amd" and (memory := rows_in_memory(x, self.tile[1])):
            start = f"{self.module.pointers[memory.buffer]} + ({self._at(memory.start)})"
            arguments += f", {ATTENTION}.Memory(lambda at: {start}, {self.module.extent(memory.strides[0])})"
        return self.module.assign(hint, f"{ATTENTION}.Matrix({arguments})")

    def pages(self, paging: Paging) -> str:
        find = self.function("page_of", self.scope(), [], [paging.page], many=False)
        return self.module.assign("pages", f"{ATTENTION}.Pages({find}, {paging.size})")

    def rule(
        self,
        run: int,
        keep: Expr | None,
        problem: Problem | None = None,
        ahead: Sequence[Load] = (),
        *,
        is_scalar: bool = False,
        partly: Expr | None = None,
    ) -> str:
        """A thread has `run` neighbouring scores of a row. If the rule `is_scalar`, only loads `ahead` take vectors."""
        weights, gain, factor = (problem.weights, problem.gain, problem.factor) if problem else ([], None, None)
        loading, roots = gcd(run, self.space.others), [*weights, *filter(None, [keep, factor])]
        varying = [e for e in in_order(roots) if e.free & {OTHER, REPEAT}]
        needed = dict.fromkeys([*(x for e in varying for x in e.inputs), *roots])
        fixed = [e for e in needed if e not in varying and not isinstance(e, Constant)]
        width = 1 if is_scalar else loading
        arguments = [str(width), *([f"gain={gain!r}"] if gain else [])]
        if ahead:
            read = self.function("of_others", self.scope(loading), [], ahead)
            types = "" if is_scalar else f", {tuple_of([type_name(e.dtype) for e in ahead])}"
            arguments.append(f"ahead={ATTENTION}.Ahead({read}, {loading}{types})")
        if fixed:
            arguments.append(f"fixed={self.function('of_row', self.scope(), [], fixed)}")
        if problem and (len(weights) > 1 or not isinstance(weights[0], Score) or len(problem.own) > 1):
            used = {e.position: e for e in varying if isinstance(e, Score)}
            scope = self.scope(width, kind=score_scope(problem))
            scores = [used.get(k) or Score(dtype=weights[0].dtype, position=k) for k in range(len(problem.own))]
            arguments.append(f"weigh={self.function('weigh', scope, [*fixed, *scores, *ahead], weights)}")
        if keep:
            arguments.append(f"keep={self.function('keep', self.scope(width), [*fixed, *ahead], [keep], many=False)}")
        if partly not in (None, keep):
            given = [*fixed, *ahead]
            arguments.append(
                f"keep_partly={self.function('keep_partly', self.scope(width), given, [partly], many=False)}"
            )
        if factor:
            arguments.append(f"factor={self.function('factor', self.scope(width), fixed, [factor], many=False)}")
        if problem and problem.sums[0].node.attrs.get("exact_max"):
            arguments.append("is_exact=True")
        return self.module.assign("rule", f"{ATTENTION}.Rule({', '.join(arguments)})")

    def results(self, problem: Problem, width: int) -> str:
        module, region, statistics = self.module, problem.region, []
        if problem.gain:
            used = {e.position: e for e in region.exprs if isinstance(e, Statistic)}
            statistics = [used.get(k) or Statistic(dtype=problem.sums[0].dtype, position=k) for k in range(2)]
        arguments = [str(region.cols), str(width)]
        for keyword, placement, sums in (("store", "element", problem.sums), ("store_row", "row", ())):
            if stores := [store for store in module.kernel.stores if store.placement == placement]:
                scope, name = self.scope(width if sums else 1, region.cols), module.fresh(keyword)
                with module.block(f"def {name}({self._parameters(scope, [*sums, *statistics])}):"):
                    for store in stores:  # an output may lie in an input's memory, so every load comes first
                        scope.value(store.value)
                    for store in stores:
                        scope.write(store)
                arguments.append(f"{keyword}={name}")
        if problem.gain and problem.keep:
            widest = module.target.access_bytes // problem.dtype.itemsize
            matrices = zip("qkv", (*problem.own, *problem.others), (widest, widest, width), strict=True)
            arguments.append(f"operands={tuple_of([self.matrix(*each) for each in matrices])}")
        return self.module.assign("results", f"{ATTENTION}.Results({', '.join(arguments)})")
