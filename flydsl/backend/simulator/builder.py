"""The state of one translation: slots for values, and the blocks that steps are added to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flydsl.backend.simulator.program import Allocation, Block, Root, Step, TaintRule
from flydsl.backend.simulator.reader import Node, Reader
from flydsl.backend.simulator.registers import Variable
from flydsl.backend.simulator.values import SITE_BITS, Type, spread
from flydsl.errors import Location
from flydsl.isa.meaning import Array
from flydsl.targets import Target

Handler = Callable[["Builder", Node], None]
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Registers how operations of these names are translated."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


class Builder:
    """Value number n lives in slot n, unless `aliases` says otherwise. Further slots follow those."""

    def __init__(self, reader: Reader, target: Target, variables: dict[int, tuple[Variable, int]]) -> None:
        self.target, self.variables = target, variables
        self.type, self.type_texts = reader.type, reader.type_texts
        self.slots: list[Array] = [None] * len(reader.type_texts)
        self.aliases: dict[int, int] = {}
        self.structs: dict[int, list[int]] = {}  # the slots of a struct's members
        self.roots: dict[int, Root] = {}  # by slot
        self.globals: dict[str, Allocation | bytes] = {}
        self.sites: dict[tuple[Location | None, int], int] = {(None, 0): 0}
        self.blocks = [Block()]
        self.private_bytes = 0

    def new_slot(self, constant: Array = None) -> int:
        self.slots.append(constant)
        return len(self.slots) - 1

    def slot(self, value: int) -> int:
        return self.aliases.get(value, value)

    def site(self, node: Node, *, alone: bool = False) -> int:
        """One for each line, or for a node `alone`: a wait tells pending results apart by the sites that made them."""
        if len(self.sites) == 1 << SITE_BITS:
            return self.sites.get((node.location(), 0), 0)
        return self.sites.setdefault((node.location(), len(self.sites) * alone), len(self.sites))

    def new_block(self, *, fall_through: bool = False) -> int:
        if fall_through:
            self.blocks[-1].successors = (len(self.blocks),)
        self.blocks.append(Block())
        return len(self.blocks) - 1

    def pure(
        self, function: Callable[..., Array], inputs: Sequence[int], output: int, rule: TaintRule = spread
    ) -> None:
        """Adds a step, or folds it if its inputs are constants. `output` must be written nowhere else."""
        slots = tuple([self.aliases.get(value, value) for value in inputs])
        for slot in slots:
            if self.slots[slot] is None:
                self.blocks[-1].steps.append(Step(function, slots, (output,), rule))
                return
        self.slots[output] = function(*[self.slots[slot] for slot in slots])

    def step(
        self,
        node: Node,
        function: Callable[..., Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        types: Sequence[Type] = (),
        name: str = "",
    ) -> Step:
        slots = tuple(map(self.slot, inputs))
        site = self.site(node, alone=name == "wgmma")
        return Step(function, slots, tuple(outputs), None, site, name or node.name, tuple(types))

    def add(self, step: Step) -> None:
        self.blocks[-1].steps.append(step)

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copies all at once, so sources and destinations may overlap."""
        if destinations:
            self.add(Step(_move, tuple(map(self.slot, sources)), tuple(destinations)))

    def inherit_root(self, source: int, result: int) -> None:
        if self.slot(source) in self.roots:
            self.roots[result] = self.roots[self.slot(source)]


def _move(lanes: Any, *values: Array) -> Sequence[Array]:
    return values
