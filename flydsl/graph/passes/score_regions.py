"""The values that are elementwise functions of one dot's result, and the sums that end them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ops.reductions import extremum_combiner
from flydsl.graph.passes import score_layouts as layouts
from flydsl.graph.passes.score_layouts import BATCH, COLUMNS, ROWS, Layout, Mode
from flydsl.sizes import same

_MOST_NODES = 256

Users = Mapping[Value, Sequence[Node | None]]  # None stands for a result of the function


class NoMatchError(Exception):
    """The scores have to be in memory, or are better there."""


class ScoreRegion:
    """`layouts` has the scores. All their `sinks`, which are dots, sums and maxima, run along the dot's axis `keys`.

    Rows may be lengthened by columns from elsewhere, as attention's sink logits are, and then cut back. Such values
    are `extended`.
    """

    def __init__(self, first: Node, users: Users, positions: Mapping[Node, int]) -> None:
        self.first, self.layouts = first, {first.results[0]: layouts.layout_of(first.results[0].shape)}
        self.nodes: list[Node] = []
        self.sinks: list[Node] = []
        self.extended: set[Value] = set()
        self._axes, self._users = set[int](), users
        waiting, last = set[Node | None](), first.results[0]
        while True:
            if last in self.layouts:
                waiting.update(users.get(last, ()))
                if None in waiting or last.named or len(self.nodes) > _MOST_NODES:
                    raise NoMatchError
            if not waiting:
                break
            node = min(filter(None, waiting), key=positions.__getitem__)
            waiting.remove(node)
            self._add(node)
            last = node.results[0]
        if len(self._axes) != 1 or not any(sink.op == "dot" for sink in self.sinks):
            raise NoMatchError
        (self.keys,) = self._axes
        self.queries = ROWS + COLUMNS - self.keys

    def scores_of(self, node: Node) -> Value:
        return next(x for x in node.operands if x in self.layouts)

    def _add(self, node: Node) -> None:
        scores = [x for x in node.operands if x in self.layouts]
        x, layout = scores[0], self.layouts[scores[0]]
        if node.op in ("dot", "reduce"):
            if len(scores) > 1 or (node.op == "dot" and x in self.extended):
                raise NoMatchError
            self._axes.add(self._contracted(x) if node.op == "dot" else self._reduced(node, x))
            self.sinks.append(node)
            return
        result: Layout | None = None
        if node.op == "reshape" or (node.op == "broadcast" and same(x.shape, node.results[0].shape)):
            result = layout
        elif node.op == "transpose":
            result = layouts.transposed(layout, x.shape, node.attrs["axes"])
        elif node.op == "elementwise" and operation(node) != "bitcast":
            result = layout if all(self.layouts[each] == layout for each in scores) else None
        elif node.op in ("concat", "pad", "slice") and len(scores) == 1:
            result = self._resized(node, x)
        if result is None:
            raise NoMatchError
        self.layouts[node.results[0]] = result
        if node.op in ("concat", "pad") or (x in self.extended and node.op != "slice"):
            self.extended.add(node.results[0])
        self.nodes.append(node)

    def _contracted(self, x: Value) -> int:
        modes, whole = layouts.by_axis(self.layouts[x], x.shape), layouts.layout_of(self.first.results[0].shape)
        for order in ((BATCH, ROWS, COLUMNS), (BATCH, COLUMNS, ROWS)):
            if modes == [tuple(mode for mode in whole if mode.axis == axis) for axis in order]:
                return order[2]
        raise NoMatchError

    def _reduced(self, node: Node, x: Value) -> int:
        axes = tuple(axis for axis in node.attrs["axes"] if not same((x.shape[axis],), (1,)))
        if x.dtype.is_float and (node.attrs["combiner"].builtin in ("add", "maximum") or self._is_argmax(node, x)):
            for along in (COLUMNS, ROWS):
                if layouts.axes_along(self.layouts[x], x.shape, along) == axes:
                    return along
        raise NoMatchError

    def _is_argmax(self, node: Node, x: Value) -> bool:
        """Whether it is one whose index nothing reads, as in `scores.max(-1).values`."""
        if len(node.results) != 2 or node.operands[0] is not x or self._users.get(node.results[1]):
            return False
        is_inner = None not in self._users[node.results[0]] and not node.results[0].named
        return is_inner and node.attrs["combiner"] is extremum_combiner(x.dtype, node.results[1].dtype, True)

    def _resized(self, node: Node, x: Value) -> Layout | None:
        """Columns may join or leave only at either end of the last axis."""
        (result,), layout, keys = node.results, self.layouts[x], self.first.results[0].shape[2]
        if not same(x.shape[:-1], result.shape[:-1]) or layout[-1:] != (Mode(COLUMNS, x.shape[-1], 1),):
            return None
        if (x in self.extended) != (node.op == "slice"):
            return None
        if node.op == "slice" and not (same(result.shape[-1:], (keys,)) and set(node.attrs["steps"]) == {1}):
            return None
        self._axes.add(COLUMNS)
        return (*layout[:-1], Mode(COLUMNS, result.shape[-1], 1))
