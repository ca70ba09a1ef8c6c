"""Cuts values into equal parts that can be computed apart, as a batch can, and follows such a cut through nodes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import VIEWS, make_node, operation
from flydsl.graph.ir.rounding import holds
from flydsl.sizes import Extent, same, upper_bound

POINTWISE = ("elementwise", "iterate", "custom")
CUTTABLE = (*POINTWISE, *VIEWS, "input", "constant", "size", "iota", "pad", "concat", "gather", "reduce", "scan", "dot")


class Cut(NamedTuple):
    """An element at `i` along `axis` belongs to the part `i // inner % count`."""

    axis: int
    inner: Extent
    count_: Extent

    def along(self, axis: int) -> Cut:
        return self._replace(axis=axis)


Cuts = dict[Value, Cut]


def _divides(divisor: Extent, extent: Extent) -> bool:
    return same(extent % divisor, 0)


def reshaped(cut: Cut, old: Shape, new: Shape) -> Cut | None:
    """None if the parts would lie along several axes."""
    inner = cut.inner * math.prod(old[cut.axis + 1 :])
    for axis in reversed(range(len(new))):
        stride = math.prod(new[axis + 1 :])
        if _divides(stride, inner) and _divides(inner // stride * cut.count_, new[axis]):
            return Cut(axis, inner // stride, cut.count_)
    return None


def passed_axis(index: Value) -> int | None:
    """The axis whose positions a gather's index is, if it is nothing else."""
    node, shape = index.node, index.shape
    if node.op == "iota":
        return int(node.attrs["axis"])
    if operation(node) == "cast" and index.dtype.is_integer and holds(index.dtype, node.operands[0].dtype):
        return passed_axis(node.operands[0])
    if node.op not in ("broadcast", "reshape") or (axis := passed_axis(x := node.operands[0])) is None:
        return None
    if node.op == "broadcast":
        return axis if same(x.shape[axis], shape[axis]) else None
    cut = reshaped(Cut(axis, 1, x.shape[axis]), x.shape, shape)
    return cut.axis if cut and same(cut.count_, shape[cut.axis]) else None


def _same_axes(node: Node) -> list[list[int | None]]:
    """For each loop that the node can run in parallel: its axis in each operand and result, or None if it has none."""
    shape, count = node.results[0].shape, len(node.operands) + len(node.results)
    axes = range(len(shape))
    if node.op == "dot":
        return [[0, 0, 0], [1, None, 1], [None, 1, 2]]
    if node.op == "transpose":
        return [[node.attrs["axes"][axis], axis] for axis in axes]
    if node.op == "broadcast":
        return [[axis if same(node.operands[0].shape[axis], shape[axis]) else None, axis] for axis in axes]
    if node.op == "reduce":
        kept = [axis for axis in range(len(node.operands[0].shape)) if axis not in node.attrs["axes"]]
        return [[*[kept[axis]] * len(node.operands), *[axis] * len(node.results)] for axis in axes]
    if node.op == "gather":
        x, *indices = node.operands
        passed = [
            axis if axis is not None and same(n, shape[axis]) else None
            for n, axis in zip(x.shape, map(passed_axis, indices), strict=True)
        ]
        once = (axis for axis in axes if passed.count(axis) < 2)
        return [[passed.index(axis) if axis in passed else None, *[axis] * (count - 1)] for axis in once]
    if node.op in ("scan", "concat"):
        return [[axis] * count for axis in axes if axis != node.attrs["axis"]]
    if node.op in ("slice", "pad"):
        whole = (axis for axis in axes if same(node.operands[0].shape[axis], shape[axis]))
        return [[axis, axis] for axis in whole if node.op == "pad" or node.attrs["steps"][axis] == 1]
    return [[axis] * count for axis in axes] if node.op in CUTTABLE else []


def cuts_around(node: Node, position: int, cut: Cut) -> list[Cut | None] | None:
    """Those of its operands and then its results, given one of them. None if the node mixes the parts.

    An operand whose cut is None is needed whole by every part.
    """
    if node.op == "reshape":
        shapes = node.operands[0].shape, node.results[0].shape
        other = reshaped(cut, shapes[position], shapes[1 - position])
        return other and ([other, cut] if position else [cut, other])
    axes = next((axes for axes in _same_axes(node) if axes[position] == cut.axis), None)
    return axes and [None if axis is None else cut.along(axis) for axis in axes]  # type: ignore[return-value]


def propagate(nodes: Iterable[Node], links: Sequence[tuple[Value, Value]], start: Value, cut: Cut) -> Cuts | None:
    """All the cuts that follow from one, or None if some node mixes the parts. Linked values are cut alike."""
    touching: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for position, value in enumerate((*node.operands, *node.results)):
            touching[value].append((node, position))
    found: dict[Value, Cut | None] = {start: cut}
    stack = [start]
    while stack:
        cut = found[value := stack.pop()]  # type: ignore[assignment]
        implied: list[tuple[Value, Cut | None]] = [(x, cut) for pair in links if value in pair for x in pair]
        for node, position in touching[value]:
            if (around := cuts_around(node, position, cut)) is None:
                return None
            implied += zip((*node.operands, *node.results), around, strict=True)
        for other, wanted in implied:
            if other.node.op == "constant" and other not in found:  # each use can have its own
                continue
            if other not in found and wanted:
                stack.append(other)
            if found.setdefault(other, wanted) != wanted:
                return None
    return {value: cut for value, cut in found.items() if cut}


class Growth:
    """The cuts of a set of nodes that grows one node at a time. None stands for a value that is needed whole."""

    def __init__(self, function: Function, cuts: Mapping[Value, Cut | None]) -> None:
        self.function, self.cuts = function, dict(cuts)
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in function.nodes:
            for operand in node.operands:
                self.users[operand].append(node)

    def agree(self, values: Sequence[Value], cuts: Sequence[Cut | None]) -> bool:
        """Takes on these cuts, unless one contradicts what is known."""
        wanted = [(x, cut) for x, cut in zip(values, cuts, strict=True) if x.node.op != "constant"]
        if len(dict(wanted)) < len(set(wanted)) or any(self.cuts.get(x, cut) != cut for x, cut in wanted):
            return False
        self.cuts |= wanted
        return True

    def admit(self, node: Node, value: Value) -> bool:
        """Follows the cut of one of its operands or results through a node that computes, if the node allows that."""
        values, cut = (*node.operands, *node.results), self.cuts[value]
        around = cuts_around(node, values.index(value), cut) if cut and node.operands else None
        return around is not None and self.agree(values, around)

    def is_needed_outside(self, value: Value, nodes: Container[Node]) -> bool:
        is_result = any(output.value is value for output in self.function.outputs)
        return is_result or any(user not in nodes for user in self.users[value])


def are_disjoint(cuts: Iterable[Cut]) -> bool:
    """Whether cuts of one value leave each combination of their parts the same number of elements."""
    ordered = sorted(cuts, key=lambda cut: (cut.axis, upper_bound(cut.inner)))
    return all(a.axis != b.axis or _divides(a.inner * a.count_, b.inner) for a, b in itertools.pairwise(ordered))


def part_shape(shape: Shape, cuts: Iterable[Cut | None], taken: int = 1) -> Shape:
    extents = list(shape)
    for cut in filter(None, cuts):
        extents[cut.axis] = extents[cut.axis] // cut.count_ * taken
    return tuple(extents)


def split_shape(shape: Shape, cut: Cut) -> tuple[Shape, Extent, Shape]:
    """The extents before, of and after an axis that numbers the parts."""
    outer = (*shape[: cut.axis], shape[cut.axis] // (cut.inner * cut.count_))
    return outer, cut.count_, (cut.inner, *shape[cut.axis + 1 :])


def copy_part(
    function: Function, node: Node, cuts: Sequence[Mapping[Value, Cut]], parts: dict[Value, Value], taken: int = 1
) -> None:
    """Appends what computes `taken` parts of the node's results from the `parts` of its operands, and adds to those.

    An iota counts from the start of its part.
    """
    values = (*node.operands, *node.results)
    around = []
    for each in cuts:
        position = next((k for k, value in enumerate(values) if value in each and value.node.op != "constant"), None)
        around += [] if position is None else [cuts_around(node, position, each[values[position]])]
    shapes = [part_shape(value.shape, (each[k] for each in around if each), taken) for k, value in enumerate(values)]

    def add(op: str, operands: Sequence[Value], attrs: Mapping[str, object], *types: tuple[Shape, object]) -> Node:
        function.nodes.append(made := make_node(op, operands, dict(attrs), types, node.location, node))  # type: ignore[arg-type]
        return made

    operands: list[Value] = []
    for k, (x, shape) in enumerate(zip(node.operands, shapes, strict=False)):
        is_position = node.op == "gather" and k and any(each and each[0] and each[0].axis == k - 1 for each in around)
        if is_position:
            operands += add("iota", (), {"axis": passed_axis(x)}, (shape, x.dtype)).results
        elif x.node.op == "constant":
            operands += add("constant", (), x.node.attrs, (shape, x.dtype)).results
        else:
            operands.append(parts[x])
    types = [(shape, x.dtype) for shape, x in zip(shapes[len(operands) :], node.results, strict=True)]
    for old, new in zip(node.results, add(node.op, operands, node.attrs, *types).results, strict=True):
        parts[old], new.name = new, old.name
