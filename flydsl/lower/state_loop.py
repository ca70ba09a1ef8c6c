"""`StateLoop`: prints a loop's tile program. Pairs of 16-bit elements stay packed in words wherever they can."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.graph.ir.core import Node
from flydsl.lower.module import Module
from flydsl.lower.nest import TilePrinter
from flydsl.lower.scope import callee
from flydsl.lower.spelling import tuple_of, type_name
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.recurrence import Butterfly, FetchMatrices, MultiplyAdd, Recurrence, RoundPair
from flydsl.schedule.ir.scalar import Apply, Call, Checked, Expr, Holds, Part
from flydsl.schedule.ir.tiles import Fetch, Loop, TileProgram, Write
from flydsl.schedule.plans.loop.layouts import bit_name, log2
from flydsl.schedule.plans.loop.planning import program_of
from flydsl.schedule.plans.loop.records import StateLoop


def expand(module: Module) -> str:
    region, plan = module.kernel.region, module.kernel.plan
    assert isinstance(region, Recurrence) and isinstance(plan, StateLoop)
    program = program_of(region, plan, module.target)
    with module.plain_function("steps"):
        _Printer(module, program).kernel()
    return module.text(program.blocks, program.threads)


class _Printer(TilePrinter):
    def __init__(self, module: Module, program: TileProgram) -> None:
        super().__init__(module, program)
        self.widths: dict[Expr, int] = {}  # of the loads that a loop carries

    def kernel(self) -> None:
        thread = self.module.assign("thread", "Index(fx.thread_idx.x)")
        for name, position in ((bit_name(k), k) for k in range(log2(self.program.threads))):
            self.names[name] = self.module.assign(name, f"{thread} >> {position} & 1")
        super().kernel()

    def _loop(self, loop: Loop) -> None:
        pairs = zip(loop.carried, loop.initial, strict=True)
        self.widths |= {carried: first.width for carried, first in pairs if isinstance(first, Fetch)}
        super()._loop(loop)

    def _width(self, source: Expr) -> int:
        if isinstance(source, RoundPair):
            return 2
        return source.width if isinstance(source, Fetch) else self.widths.get(source, 0)

    def _is_packed(self, source: Expr) -> bool:
        return source.dtype.bits == 16 and self._width(source) > 1

    def _part(self, part: Part) -> str:
        (source,), position = part.operands, part.position
        name = self.names[source]
        if self._is_packed(source):
            return f"{name}.bitcast({type_name(part.dtype)})[{position}]"
        return name if self._width(source) == 1 else f"{name}[{position}]"

    def _spell(self, expr: Expr) -> tuple[str, str]:
        module, operands = self.module, [self.names[operand] for operand in expr.operands]
        if isinstance(expr, MultiplyAdd):
            (family, shape, dtype), first, second = expr.instruction, expr.counts[0], sum(expr.counts)
            name = "MMA_" + "_".join(map(str, (*shape, dtype))).upper()
            module.constants[name] = f"fx.{family}({', '.join(map(str, shape))}, {type_name(dtype)})"
            sides = expr.operands[:first], expr.operands[first:second], expr.operands[second:]
            return "sums", f"blocks.multiply_add({name}, {', '.join(map(self._vector, sides))})"
        if isinstance(expr, FetchMatrices):
            return "matrices", f"blocks.load_matrices({self._address(expr)}, {expr.transposed}).bitcast(fx.Int32)"
        if isinstance(expr, RoundPair):
            return "pair", f"{self._vector(expr.operands)}.to({type_name(expr.dtype)}).bitcast(fx.Int32)"
        if isinstance(expr, Butterfly):
            return "opposite", f"fx.shuffle_xor({operands[0]}, {expr.mask}, {module.target.wave})"
        if isinstance(expr, Holds):
            return "inside", self._condition(expr.indices)
        if isinstance(expr, Checked):
            return "index", self._checked(expr, operands[0])
        if isinstance(expr, Call):
            return "results", self._call(expr.node, operands, expr.indices)
        hint, text = super()._spell(expr)
        return hint, f"{text}.bitcast(fx.Int32)" if self._is_packed(expr) else text

    def _condition(self, guards: Sequence[Index]) -> str:
        return " & ".join(f"({self.module.not_negative(self._named(guard))})" for guard in guards)

    def _live(self, guards: Sequence[Index]) -> str:
        return "blocks.Live(1)" + f".where({self._condition(guards)})" * bool(guards)

    def _checked(self, expr: Checked, index: str) -> str:
        self.module.reach(expr.extent)
        given = f"{index}, {self.module.extent(expr.extent)}"
        if expr.message is None:
            return f"blocks.clamped_index({given}, Index)"
        check = self.module.check(expr.message, expr.origin)
        return f"blocks.checked_index({given}, {self._live(expr.indices)}, Index, {check})"

    def _call(self, node: Node, operands: Sequence[str], guards: Sequence[Index]) -> str:
        types = tuple_of([type_name(value.dtype) for value in node.results])
        return f"blocks.each({callee(self.module, node)}, {tuple_of(operands)}, {types}, {self._live(guards)})"

    def _write(self, write: Write) -> None:
        conditions = "".join(f".where({self.names[e]})" for e in write.operands[write.width :])
        address, values = self._address(write), self._vector(write.operands[: write.width])
        self.module.line(f"blocks.store({address}, {values}, blocks.Live({write.width}){conditions})")

    def _vector(self, elements: Sequence[Expr]) -> str:
        source, dtype = _whole(elements), elements[0].dtype
        if isinstance(source, MultiplyAdd) and len(elements) == len(source.operands) - sum(source.counts):
            return str(self.names[source])
        if dtype.bits != 16 or len(elements) == 1:
            return super()._vector(elements)
        if tuple(elements) not in self.names:
            words = ", ".join(self._word(*pair) for pair in zip(elements[::2], elements[1::2], strict=True))
            text = f"fx.Vector.from_elements([{words}]).bitcast({type_name(dtype)})"
            self.names[tuple(elements)] = self.module.assign("packed", text)
        return str(self.names[tuple(elements)])

    def _word(self, low: Expr, high: Expr) -> str:
        if isinstance(low, Part) and isinstance(high, Part) and low.operands == high.operands:
            source = low.operands[0]
            if self._is_packed(source) and (low.position % 2, high.position) == (0, low.position + 1):
                return f"{self.names[source]}[{low.position // 2}]"
        wide = [e.operands[0] for e in (low, high) if isinstance(e, Apply) and e.function == "cast"]
        if len(wide) == 2 and wide[0].dtype == wide[1].dtype and wide[0].dtype.is_float:  # one instruction rounds both
            return f"{super()._vector(wide)}.to({type_name(low.dtype)}).bitcast(fx.Int32)[0]"
        return f"{super()._vector([low, high])}.bitcast(fx.Int32)[0]"

    def _named(self, index: Index) -> Index:
        return index.substitute(lambda v: variable(self.names[v.source or v.name], v.extent))


def _whole(elements: Sequence[Expr]) -> Expr | None:
    """What these are the first parts of, in order."""
    source = elements[0].operands[:1]
    in_order = all(isinstance(e, Part) and (e.operands, e.position) == (source, k) for k, e in enumerate(elements))
    return source[0] if in_order else None
