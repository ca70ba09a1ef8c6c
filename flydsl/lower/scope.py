"""Prints a region's expressions for one vector of points, reading each access's contiguity off its index."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flydsl.graph.ir.core import Node
from flydsl.lower.module import Module
from flydsl.lower.spelling import application, number, scalar_function, tuple_of, type_name
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.guards import Guards, undivided
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import Apply, Call, Checked, Constant, Expr, Holds, IndexValue, Load, Part, in_order
from flydsl.schedule.ir.vectors import ELEMENT, Picks, alignment, is_fixed, picks, used_elements

ATOMICS = {"add": "atomic_add", "maximum": "atomic_max", "minimum": "atomic_min"}


class Printed(NamedTuple):
    text: str
    is_vector: bool


class Scope:
    """`places` are substitutions, made in turn, from the region's variables to the kernel's.

    `live` is the text of the `blocks.Live` of the vector, which has `width` elements.
    """

    def __init__(
        self, module: Module, places: Sequence[dict[str, Index]], width: int, live: str, parent: Scope | None = None
    ) -> None:
        self.module, self.places, self.width, self.live = module, places, width, live
        self.known: ChainMap[Expr, Printed] = parent.known.new_child() if parent else ChainMap()

    def define(self, expr: Expr, name: str, is_vector: bool) -> None:
        self.known[expr] = Printed(name, is_vector and self.width > 1)

    def value(self, root: Expr) -> str:
        """Prints whatever `root` still needs, and returns its name."""
        for expr in in_order([root], self.known.__contains__):
            text, is_vector = self.spell(expr)
            if not isinstance(expr, Constant):
                name = self.module.fresh(expr.label or self.hint(expr))
                self.module.line(f"{name} = {text}")
                text = name
            self.known[expr] = Printed(text, is_vector)
        return self.known[root].text

    def write(self, store: Store, when: str | None = None) -> None:
        value, *_ = map(self.value, store.roots)
        self.store(store.buffer, store.offset, value, self.value(store.valid) if store.valid else when, store.combine)

    def store(
        self, buffer: Buffer, offset: Index, value: str, when: str | None = None, atomic: str | None = None
    ) -> None:
        pointer, live = self.module.pointers[buffer], self.live + (f".where({when})" if when else "")
        if not atomic and not when and (found := self._picks(buffer, self._place(offset), (), writes=True)):
            self.module.line(f"blocks.store_picked({pointer}, {self._spelled(found[0])}, {value}, {live})")
            return
        address, options = self._address(buffer, self._place(offset))
        arguments = f"{pointer}, {address}, {value}, {live}"
        self.module.line(
            f"blocks.update(fx.{ATOMICS[atomic]}, {arguments})" if atomic else f"blocks.store({arguments}{options})"
        )

    def is_run(self, load: Load) -> bool:
        """Whether it takes an element for each of the vector's, rather than one for all."""
        return self.width == 1 or self._narrowed(load.guards)[1] or self._varies(self._place(load.offset))

    def spell(self, expr: Expr, access: str = "load") -> Printed:
        """The text of one expression whose inputs have names. `access` is what in `blocks` is called for a run."""
        operands = [self.known[operand] for operand in expr.operands]
        is_vector = any(operand.is_vector for operand in operands)
        if isinstance(expr, Constant):
            return Printed(number(expr.value, expr.dtype), False)
        if isinstance(expr, Apply):
            return Printed(application(expr.function, [operand.text for operand in operands], expr.dtype), is_vector)
        if isinstance(expr, IndexValue):
            index = self._place(expr.indices[0])
            return Printed(self.module.index_value(self._counted(index), expr.dtype), self._varies(index))
        if isinstance(expr, Holds):
            return self._condition(expr.indices) or Printed("fx.Boolean(True)", False)
        if isinstance(expr, Part):
            return Printed(f"{operands[0].text}[{expr.position}]", is_vector)
        if isinstance(expr, Call):
            types = tuple_of([type_name(result.dtype) for result in expr.node.results])
            arguments = (
                f"{tuple_of([operand.text for operand in operands])}, {types}, {self._narrowed(expr.indices)[0]}"
            )
            return Printed(f"blocks.each({callee(self.module, expr.node)}, {arguments})", is_vector)
        if isinstance(expr, Checked):
            given = f"{operands[0].text}, {self.module.extent(expr.extent)}"
            self.module.reach(expr.extent)
            if expr.message is None:
                return Printed(f"blocks.clamped_index({given}, Index)", is_vector)
            live, check = self._narrowed(expr.indices)[0], self.module.check(expr.message, expr.origin)
            return Printed(f"blocks.checked_index({given}, {live}, Index, {check})", is_vector)
        if isinstance(expr, Load):
            pointer, offset = self.module.pointers[expr.buffer], self._place(expr.offset)
            live, _ = self._narrowed(expr.guards)
            if not self.is_run(expr):
                return Printed(f"blocks.load_one({pointer}, {self._index(offset)}, {live})", False)
            if access != "prefetch" and (found := self._picks(expr.buffer, offset, expr.guards, writes=False)):
                live, _ = self._narrowed(found[1])
                return Printed(f"blocks.load_picked({pointer}, {self._spelled(found[0])}, {live})", True)
            address, options = self._address(expr.buffer, offset)
            return Printed(f"blocks.{access}({pointer}, {address}, {live}{options})", self.width > 1)
        raise TypeError(f"the plan has not given a name to a {type(expr).__name__}")

    def hint(self, expr: Expr) -> str:
        if isinstance(expr, Load):
            return f"from_{self.module.pointers[expr.buffer]}"
        return expr.function if isinstance(expr, Apply) else type(expr).__name__.lower()

    def _place(self, index: Index) -> Index:
        """The index in the kernel's own variables."""

        def gathered(v: Variable) -> Index | None:
            return variable(self.known[v.source].text, v.extent, v.source) if v.source else None

        for place in self.places:
            index = index.substitute(lambda v, place=place: None if v.source else place.get(v.name))  # type: ignore[misc]
        return index.substitute(gathered)

    def _varies(self, index: Index) -> bool:
        return any(self.known[v.source].is_vector if v.source else v.name == ELEMENT for v in index.variables)

    def _index(self, index: Index) -> str:
        return self.module.index(self._counted(index))

    def _counted(self, index: Index) -> Index:
        counter = variable(f"blocks.counting({self.width}, Index)", self.width)
        return index.substitute(lambda v: counter if v.name == ELEMENT else None)

    def _address(self, buffer: Buffer, offset: Index) -> tuple[str, str]:
        """The text of an access's offset, and of its options. A scalar offset stands for a run of elements."""
        start = offset - variable(ELEMENT, self.width)
        if self.width == 1:
            return self._index(offset), ""
        if self._varies(start):
            text = self._index(offset)
            return (text if self._varies(offset) else f"blocks.counting({self.width}, Index) * 0 + {text}"), ""
        aligned = alignment(buffer, start)
        widest = min(self.width, self.module.target.access_bytes // buffer.dtype.itemsize)
        return self._index(start), f", align={aligned}" if aligned < widest else ""

    def _picks(self, buffer: Buffer, offset: Index, guards: Guards, *, writes: bool) -> tuple[Picks, Guards] | None:
        """With the guards that are left. Those that depend on the place in the vector alone are settled here."""
        is_gathered = any(v.source and self.known[v.source].is_vector for v in offset.variables)
        if self.width == 1 or is_gathered:
            return None
        left = tuple(guard for guard in guards if not is_fixed(self._place(guard)))
        used = used_elements([self._place(guard) for guard in guards], self.width)
        if self._narrowed(left)[1]:
            return None
        found = picks(buffer, offset, used, self.module.target.access_bytes, writes=writes)
        return found and (found, left)

    def _spelled(self, found: Picks) -> str:
        low = min(found.start.least, 0)
        distances = tuple(None if distance is None else distance + low for distance in found.distances)
        return f"Index({self._index(found.start - low)}), {distances}, {found.piece}"

    def _condition(self, guards: Iterable[Index]) -> Printed | None:
        """The guards as one Boolean, or None if they always hold."""
        conditions = []
        for guard in (self._place(undivided(guard)) for guard in guards):
            # A guard that flips only between vectors is the same for a whole one.
            coarse = guard // self.width
            if guard.least < 0:
                conditions.append(guard if self._varies(coarse) else coarse)
        if not conditions:
            return None
        texts = [self.module.not_negative(self._counted(condition)) for condition in conditions]
        text = texts[0] if len(texts) == 1 else " & ".join(f"({text})" for text in texts)
        return Printed(text, any(map(self._varies, conditions)))

    def _narrowed(self, guards: Guards) -> tuple[str, bool]:
        condition = self._condition(guards)
        return (f"{self.live}.where({condition.text})", condition.is_vector) if condition else (self.live, False)


def callee(module: Module, node: Node) -> str:
    """The text of the function that an `iterate` or a `custom` node applies to each element."""
    if node.op == "custom":
        return module.capture(node.attrs["function"], getattr(node.attrs["function"], "__name__", "function"))
    inputs = [f"x{k}" for k in range(len(node.operands))]
    step, until = (
        node.attrs[name] and module.helper(name, ", ".join(inputs), scalar_function(node.attrs[name], inputs))
        for name in ("step", "until")
    )
    return f"blocks.iterate({step}, {until}, {len(node.results)}, {node.attrs['max_steps']})"
