"""The values of a loop's body inside one block: each in registers, and in shared memory if another thread needs it."""

from __future__ import annotations

from collections.abc import Callable

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.core import Value
from flydsl.graph.ir.loop_nodes import split_operands, with_axis
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.schedule.fusion.builder import Builder, Building
from flydsl.schedule.ir.buffers import slowest_first
from flydsl.schedule.ir.funcs import own_coordinates
from flydsl.schedule.ir.guards import Guards
from flydsl.schedule.ir.index import Variable, dot, reshape, variable
from flydsl.schedule.ir.recurrence import Recurrence, RoundPair
from flydsl.schedule.ir.scalar import Apply, Expr, IndexValue, Load, Part, in_order
from flydsl.schedule.ir.tiles import Fetch, SharedTile
from flydsl.schedule.plans.loop.grid import Grid, Unfit, static
from flydsl.schedule.plans.loop.layouts import Coordinates, Layout, Point, in_memory_order
from flydsl.schedule.plans.loop.memory import Accesses, shared_tile
from flydsl.sizes import upper_bound
from flydsl.targets import Target

MOST_ELEMENTS = 512  # of one tile, for each thread

Locate = Callable[[Coordinates], Coordinates]


class Block(Builder):
    """Builds a thread's expressions in the coordinates of the block's own tiles.

    A value with a layout is computed there, once. Any other is computed wherever it is read.
    """

    def __init__(self, region: Recurrence, grid: Grid, threads: int, target: Target) -> None:
        super().__init__(region.space, region.views.get)
        self.node, self.grid, self.threads, self.target = region.node, grid, threads, target
        self.body, self.whole = grid.parts
        self.state, self.slices, _ = split_operands(self.node, self.body.inputs)
        length = self.node.attrs["length"]
        self.counter = Variable("step", length)
        step = variable(self.counter.name, length)
        self.position = step * -1 + (length - 1) if self.node.attrs["reverse"] else step
        self.accesses = Accesses()
        self.layouts: dict[Value, Layout] = {}
        self.registers: dict[Value, dict[Point, Expr]] = {}  # of the state, dots, reductions and scans
        self.tiles: dict[Value, SharedTile] = {}
        self.fills: dict[SharedTile, list[Expr]] = {}

    def evaluate(self, value: Value, at: Coordinates, guards: Guards) -> Expr:
        expr: Expr = self._run(self._all([value], at, guards))[0]
        return expr

    def apply(self, function: str, *operands: Expr, dtype: DType | None = None) -> Expr:
        return self.make(Apply, dtype=dtype or operands[-1].dtype, operands=operands, function=function)

    def number(self, value: bool | int | float, dtype: DType) -> Expr:
        return self._number(value, dtype)

    def select(self, guards: Guards, chosen: Expr, otherwise: Expr) -> Expr:
        return self._select(tuple(guard for guard in guards if guard.least < 0), chosen, otherwise)

    def first(self, value: Value, point: Point) -> Expr:
        """An element of the state before the first step."""
        operand = self.node.operands[self.state.index(value)]
        return self.evaluate(operand, self.grid.placed(self.whole[value], point.at), point.guards)

    def shape(self, value: Value) -> tuple[int, ...]:
        """Of a value that is to be held on the chip."""
        size = 1
        for extent in static(value.shape):
            size *= extent
        if size > MOST_ELEMENTS * self.threads:
            raise Unfit(
                f"a block of {self.threads} threads cannot hold a tile of {list(value.shape)}", "tile", "threads"
            )
        return value.shape

    def layout_for_loads(self, value: Value) -> Layout:
        """The one in which the largest load behind a value is coalesced."""
        shape, order = self.shape(value), range(len(value.shape))
        if value.node.op == "input":
            probe = self._run(self._input(value, own_coordinates("probe", shape), ()))
            offsets = [e.indices[0] for e in in_order([probe]) if isinstance(e, Fetch)]
            strides = ([upper_bound(offset.step(f"probe.{axis}")) for axis in order] for offset in offsets)
            order = slowest_first(max(strides, key=lambda each: sum(map(bool, each)), default=[0] * len(shape)))  # type: ignore[assignment]
        return in_memory_order(shape, order, self.threads)

    def tile_of(self, value: Value, fastest: int | None = None) -> SharedTile:
        """The value in shared memory. `fastest` is the axis that its first reader would like to be contiguous."""
        if value not in self.tiles:
            layout = self.layouts.get(value) or self.layout_for_loads(value)
            fastest = layout.fastest_axis() if fastest is None else fastest
            tile, writers = shared_tile(value.name, value.dtype, value.shape, fastest), layout.writers(self.threads)
            elements = [
                (dot(at, tile.strides), guards + writers, self.evaluate(value, at, guards))
                for at, guards in layout.points
            ]
            self.tiles[value], self.fills[tile] = tile, self.accesses.writes(tile, elements)
        return self.tiles[value]

    def behind_views(self, value: Value) -> tuple[Value, Locate]:
        """The value that is worth a tile of its own, and where an element of `value` lies in it."""
        chain = [value]
        while chain[-1].node.op in VIEWS:
            chain.append(chain[-1].node.operands[0])
        if chain[-1] not in self.layouts:  # only the slice is wanted of it
            chain = chain[: next((k + 1 for k, x in enumerate(chain) if x.node.op == "slice"), len(chain))]

        def locate(at: Coordinates) -> Coordinates:
            for view in chain[:-1]:
                _, at, _ = next(getattr(self, f"_{view.node.op}")(view, at, ()))
            return at

        return chain[-1], locate

    def _load(self, value: Value, at: Coordinates, guards: Guards) -> Expr | None:
        if value not in self.layouts or value.node.op in VIEWS:
            found = super()._load(value, at, guards)
            return self.accesses.load(found.buffer, found.offset, guards) if isinstance(found, Load) else found
        if (point := self.layouts[value].find(at, guards)) is None:
            if operation(value.node) == "cast" and value.node.operands[0].dtype.bits < value.dtype.bits:
                return None  # it crosses while it is narrow
            tile = self.tile_of(value)
            return self.accesses.load(tile, dot(at, tile.strides), guards)
        if value in self.registers:
            return self.registers[value][point]
        if operation(value.node) == "cast" and (pair := self._rounded_pair(value, point)):
            return pair
        return None if guards == point.guards else self.evaluate(value, at, point.guards)

    def _rounded_pair(self, value: Value, point: Point) -> Expr | None:
        (x,), layout = value.node.operands, self.layouts[value]
        first, position = divmod(layout.numbers[point], 2)
        points = layout.points[2 * first : 2 * first + 2]
        if (x.dtype, value.dtype.is_float, value.dtype.bits, len(points)) != (dtypes.float32, True, 16, 2):
            return None
        pair = self.make(RoundPair, dtype=value.dtype, operands=tuple(self.evaluate(x, *each) for each in points))
        return self.make(Part, dtype=value.dtype, operands=(pair,), position=position)

    def _input(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        position, at = value.node.attrs["position"], self.grid.placed(self.whole[value], at)
        if value in self.slices:
            at = with_axis(at, self.node.attrs["axes"][position - len(self.state)], self.position)
        return (yield self.node.operands[position], at, guards)

    def _iota(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        yield from ()
        at = self.grid.placed(self.whole[value], at) if value in self.whole else at
        return self.make(IndexValue, dtype=value.dtype, indices=(at[value.node.attrs["axis"]],))


def through_view(layout: Layout, view: Value) -> Layout | None:
    """The same registers, as a layout of a reshape or a transpose."""
    node = view.node
    if node.op == "transpose":
        return layout.moved(lambda at: tuple(at[axis] for axis in node.attrs["axes"]))
    return layout.moved(lambda at: reshape(at, node.operands[0].shape, view.shape)) if node.op == "reshape" else None
