"""Shares a loop among blocks: which tiles of its state are independent, and the body that one block runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from flydsl.graph.ir.core import Function, Node, Output, Shape, Value
from flydsl.graph.passes.partition import Cut, Cuts, are_disjoint, copy_part, part_shape, propagate
from flydsl.schedule.ir.guards import Guards
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.sizes import Extent, gcd, is_dynamic, same, upper_bound

LARGEST_SIDE = 1 << 14  # of a tile


class Unfit(Exception):
    """A block cannot run the loop with these fields. The message says why, and `fields` names those to blame."""

    def __init__(self, message: str, *fields: str) -> None:
        super().__init__(message)
        self.fields = fields


class Tilings:
    """The ways to cut a loop along the axes of `lead`, its largest part of the state or else its largest `y`."""

    def __init__(self, node: Node) -> None:
        self.body, count = node.attrs["body"], node.attrs["carried"]
        outputs = [output.value for output in self.body.outputs]
        self.lead: Value = max(self.body.inputs[:count] or outputs, key=lambda x: upper_bound(math.prod(x.shape)))
        self._links = list(zip(self.body.inputs[:count], outputs, strict=False))
        self._cuts: dict[tuple[int, int], Cuts | None] = {}

    def cuts(self, axis: int, side: int) -> Cuts | None:
        """None if tiles of that side depend on each other, or do not divide the axis."""
        extent = self.lead.shape[axis]
        if same(extent, side):
            return {}
        if (axis, side) not in self._cuts and gcd(extent) % side == 0:
            self._cuts[axis, side] = propagate(self.body.nodes, self._links, self.lead, Cut(axis, side, extent // side))
        return self._cuts.get((axis, side))

    def sides(self, axis: int) -> list[int]:
        multiple = gcd(self.lead.shape[axis])
        divisors = (n for n in range(1, min(multiple, LARGEST_SIDE) + 1) if multiple % n == 0)
        return [side for side in divisors if self.cuts(axis, side) is not None]

    def grid(self, tile: Sequence[int]) -> Grid:
        shape = list(self.lead.shape)
        if len(tile) != len(shape):
            raise Unfit(f"tile={tuple(tile)} needs an extent for each axis of {shape}", "tile")
        found = [self.cuts(axis, side) for axis, side in enumerate(tile)]
        for axis in (axis for axis, cuts in enumerate(found) if cuts is None):
            sides = ", ".join(map(str, self.sides(axis))) or "none"
            problem = f"tiles of {tile[axis]} along axis {axis} of {shape} are not independent, or do not divide it"
            raise Unfit(f"{problem}; those that are: {sides}", "tile")
        every = [cuts for cuts in found if cuts]
        values = {value for cuts in every for value in cuts}
        if not all(are_disjoint(cuts[value] for cuts in every if value in cuts) for value in values):
            raise Unfit(f"tiles of {tuple(tile)} are not independent", "tile")
        return Grid(self.body, every, [Variable(f"tile{k}", cuts[self.lead].count_) for k, cuts in enumerate(every)])


@dataclass(eq=False)
class Grid:
    """Each of `variables` numbers the parts of one of `cuts`."""

    whole: Function
    cuts: list[Cuts]
    variables: list[Variable]

    @property
    def blocks(self) -> Extent:
        return math.prod(v.extent for v in self.variables)

    def shape(self, value: Value) -> Shape:
        """Of a block's part of a value of the whole body."""
        return part_shape(value.shape, (cuts.get(value) for cuts in self.cuts))

    def size(self, value: Value) -> int:
        return upper_bound(math.prod(self.shape(value)))

    @cached_property
    def parts(self) -> tuple[Function, dict[Value, Value]]:
        """The body of one block, and the value of the whole body that each of its values is a part of."""
        body, parts = Function(self.whole.name), {}  # type: ignore[var-annotated]
        for node in self.whole.nodes:
            copy_part(body, node, self.cuts, parts)
        body.inputs = [parts[value] for value in self.whole.inputs]
        body.outputs = [Output(parts[output.value]) for output in self.whole.outputs]
        return body, {part: value for value, part in parts.items()}

    def placed(self, value: Value, at: Sequence[Index]) -> tuple[Index, ...]:
        """The coordinates in a value of the whole body, for those in the block's part of it."""
        moved = list(at)
        mine = [(cuts[value], v) for cuts, v in zip(self.cuts, self.variables, strict=True) if value in cuts]
        for cut, v in sorted(mine, key=lambda pair: upper_bound(pair[0].inner)):
            c, start = moved[cut.axis], variable(v.name, v.extent) * cut.inner
            is_outermost = same(cut.inner * cut.count_, value.shape[cut.axis]) or not (c.terms or c.constant)
            moved[cut.axis] = (
                c + start if is_outermost else c // cut.inner * (cut.inner * cut.count_) + start + c % cut.inner
            )
        return tuple(moved)

    def writers(self, value: Value) -> Guards:
        """Of the blocks that compute the same part of a value, this picks one."""
        pairs = zip(self.cuts, self.variables, strict=True)
        return tuple(variable(v.name, v.extent) * -1 for cuts, v in pairs if value not in cuts)


def static(shape: Shape) -> tuple[int, ...]:
    if is_dynamic(*shape):
        raise Unfit(f"a block would hold a tile of {list(shape)}, whose size is dynamic", "tile")
    return shape
