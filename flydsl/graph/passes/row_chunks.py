"""Computes a dot's result, and all that is as large after it, for some of its rows at a time.

That bounds the memory of a linear layer with cross-entropy and its gradients: a chunk's logits give its losses, its
rows of the input's gradient and a term of the weight's, and are then dropped. A chunk's dots, reductions and running
sums have the attribute `chunk`, which keeps them apart from the other chunks'.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import make_node, operation
from flydsl.graph.ir.rounding import holds
from flydsl.graph.passes.cleanup import finished, without_dead_code
from flydsl.graph.passes.partition import Cut, Growth, copy_part, part_shape, split_shape
from flydsl.graph.passes.replacing import with_stand_ins
from flydsl.graph.passes.rewriter import Rewriter, producer
from flydsl.graph.passes.rules import RULES
from flydsl.sizes import is_dynamic, upper_bound

CHUNKS = 4
LEAST_BYTES, LEAST_WIDENING = 256 << 20, 8  # of logits that are cut by default, and their width over the dot's depth
MOST_COST = 0.05  # of the time of their dots
TERMS_PER_BYTE = 90  # multiply-adds in the time that memory takes for a byte
EXPOSED = 0.5  # the share of an accumulator's traffic that a dot does not hide


class Chunk(NamedTuple):
    stage: str
    number: int
    of: int


class Indivisible(Exception):
    """The rows of `stage` cannot be taken in chunks. The message says why."""

    def __init__(self, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.stage = stage


def chunks_of(function: Function) -> dict[str, int]:
    return {chunk.stage: chunk.of for node in function.nodes if (chunk := node.attrs.get("chunk"))}


def _size(value: Value) -> int:
    return upper_bound(math.prod(value.shape))


def in_row_chunks(function: Function, asked: Mapping[str, int]) -> Function:
    """`asked` has the counts for the stages that a schedule names. Returns `function` itself if nothing is cut."""
    names = {value.name: value for node in function.nodes for value in node.results}
    stages = {name: _dot_behind(name, names) for name in asked}
    for node in function.nodes:
        if node.op == "dot" and node not in stages.values() and _may_be_logits(node):
            stages[node.results[0].name] = node
    tracked = {node.results[0]: name for name, node in stages.items()}
    for dot, name in tracked.items():
        if dot.node not in function.nodes:  # an earlier one has been cut, and this may have been cut with it
            if name in asked:
                raise Indivisible("only one stage of a graph can be taken in chunks", name)
            continue
        try:
            rows = _find_rows(function, dot, asked.get(name, CHUNKS))
        except Indivisible as error:
            if name in asked:
                raise Indivisible(str(error), name) from None
            continue
        if name in asked or rows.sums:
            function = rows.in_chunks(name, asked.get(name) or (CHUNKS if rows.pays() else 1))
    return function


def _dot_behind(name: str, names: Mapping[str, Value]) -> Node:
    if (value := names.get(name)) is None:
        raise Indivisible("no stage has that name", name)
    stack = [value]
    for x in stack:
        if x.node.op == "dot":
            return x.node
        if x.node.op in ("elementwise", "reshape", "transpose"):
            stack += [operand for operand in x.node.operands if operand not in stack]
    raise Indivisible("it is not a dot's result, or an elementwise function of one", name)


def _may_be_logits(dot: Node) -> bool:
    (a, _), (result,) = dot.operands, dot.results
    is_wide = upper_bound(result.shape[2]) >= LEAST_WIDENING * upper_bound(a.shape[2])
    return len(dot.attrs) == 1 and is_wide and _size(result) * a.dtype.itemsize >= LEAST_BYTES


def _find_rows(function: Function, dot: Value, count: int) -> _Rows:
    """Single rows if they stay on one axis. Else parts that are whole along one of the axes that the rows become."""
    if is_dynamic(rows := dot.shape[1]) or rows < count:
        raise Indivisible(f"its {rows} rows are dynamic, or fewer than the chunks")
    extents = {n for node in function.nodes if node.op == "reshape" for n in node.results[0].shape if not is_dynamic(n)}
    parts = sorted((n for n in {rows, *extents} if n >= count and rows % n == 0), reverse=True)
    problem = ""
    even = [n for n in parts if n % count == 0 or n == rows or n >= 8 * count]
    for cut in dict.fromkeys([*(Cut(1, rows // n, n) for n in even), *(Cut(1, 1, n) for n in parts)]):
        try:
            return _Rows(function, dot, cut)
        except Indivisible as error:
            problem = problem or str(error)
    raise Indivisible(problem)


class _Rows(Growth):
    """The `nodes` that work on each row by itself, and among them the `sums` over all rows that end them."""

    def __init__(self, function: Function, dot: Value, cut: Cut) -> None:
        super().__init__(function, {dot: cut})
        self.dot, self.parts = dot, cut.count_
        inside, own, self.sums = self._follow()
        self.nodes = self._needed(inside)
        self.sums = [node for node in self.sums if node in self.nodes]
        made = (x for node in self.nodes for x in node.results if x in own)
        self.leaving = [x for x in made if self.is_needed_outside(x, self.nodes)]
        for x in filter(self._is_large, self.leaving):
            raise Indivisible(f"all of {x.name} is needed at once")

    def _is_large(self, value: Value) -> bool:
        return 2 * _size(value) >= _size(self.dot) and bool(self.cuts.get(value))

    def _admit_sum(self, node: Node, value: Value) -> bool:
        cut = self.cuts[value]
        adds = node.op == "reduce" and node.attrs["combiner"].builtin == "add"
        is_sum = cut and cut.axis in (node.attrs["axes"] if adds else (2,) if node.op == "dot" else ())
        return bool(is_sum) and self.agree(node.operands, [cut] * len(node.operands))

    def _follow(self) -> tuple[set[Node], set[Value], list[Node]]:
        """Forwards from the dot, as far as nothing waits for all the rows; then back over what is large.

        It returns all those nodes, the values that follow from the dot, and the sums.
        """
        inside, sums, own, later = {self.dot.node}, [], {self.dot}, set[Value]()
        self.admit(self.dot.node, self.dot)
        for node in self.function.nodes:
            follows, waits = [x for x in node.operands if x in own], not later.isdisjoint(node.operands)
            if follows and not waits and self.admit(node, follows[0]):
                inside.add(node)
                own.update(node.results)
            elif follows or waits:
                sums += [node] * (not waits and self._admit_sum(node, follows[0]))
                later.update(node.results)
        inside.update(sums)
        for node in reversed(self.function.nodes):
            if node not in inside and self._is_large(x := node.results[0]) and not inside.isdisjoint(self.users[x]):
                inside.update([node] * self.admit(node, x))
        return inside, own, sums

    def _needed(self, inside: set[Node]) -> list[Node]:
        """Those that touch what is large, what they need, and the casts that narrow their results."""
        needed = {node for node in inside if any(map(self._is_large, (*node.operands, *node.results)))}
        for node in reversed(self.function.nodes):
            needed.update(x.node for x in node.operands if node in needed and x.node in inside)
        for node in self.function.nodes:
            if node in inside and operation(node) in ("cast", "reshape") and node.operands[0].node in needed:
                needed.add(node)
        return [node for node in self.function.nodes if node in needed]

    def pays(self) -> bool:
        """Whether the sums that the chunks add to are smaller than what is saved, and cost little."""
        dots = [node for node in self.nodes if node.op == "dot"]
        terms = sum(_size(node.results[0]) * upper_bound(node.operands[0].shape[2]) for node in dots)
        totals = sum(_size(node.results[0]) * node.results[0].dtype.itemsize for node in self.sums)
        saved = _size(self.dot) * self.dot.node.operands[0].dtype.itemsize * (1 - 1 / CHUNKS)
        return totals < saved and 2 * (CHUNKS - 1) * totals * EXPOSED < MOST_COST * terms / TERMS_PER_BYTE

    def _multiplied(self) -> Iterator[Value]:
        """The large values that dots read. Other readers should take those too, and not keep their sources alive."""
        for x in (x for node in self.nodes if node.op == "dot" for x in node.operands):
            while x.node.op in ("reshape", "transpose"):
                (x,) = x.node.operands
            x = _before_round_trip(x.node) or x
            if x.node.op == "elementwise" and x.node in self.nodes and self._is_large(x):
                yield x

    def _ranges(self, count: int) -> Iterator[range]:
        """Whole tiles of rows, where there are enough."""
        unit = 128 if self.parts >= 512 * count else 1
        edges = [self.parts * k // count // unit * unit for k in range(count)]
        return itertools.starmap(range, itertools.pairwise([*edges, self.parts]))

    def in_chunks(self, stage: str, count: int) -> Function:
        cuts = {value: cut for value, cut in self.cuts.items() if cut}
        own = {value for node in self.nodes for value in node.results}
        read = dict.fromkeys(x for node in self.nodes for x in node.operands if x not in own)
        pieces: dict[Value, list[Value]] = defaultdict(list)
        totals: dict[Value, Value] = {}
        new = Function(self.function.name)
        for number, taken in enumerate(self._ranges(count)):
            parts = {x: _chunk_of(x, cuts[x], taken, new) if x in cuts else x for x in read}
            first = len(new.nodes)
            for node in self.nodes:
                if node in self.sums:
                    (total,) = node.results
                    term = _add(new, node.op, [parts[x] for x in node.operands], total.shape, total, **node.attrs)
                    both = [totals[total], term] if number else None
                    totals[total] = _add(new, "elementwise", both, total.shape, total, function="add") if both else term
                else:
                    copy_part(new, node, [cuts], parts, len(taken))
                    for x in node.results:
                        parts[x].named = x.named and not number
            kept = [*(totals[node.results[0]].node for node in self.sums), *(parts[x].node for x in self._multiplied())]
            for node in (node for node in new.nodes[first:] if node.op in ("dot", "reduce") or node in kept):
                node.attrs["chunk"] = Chunk(stage, number, count)
            for x in self.leaving:
                outer, _, inner = split_shape(x.shape, cuts[x])
                pieces[x].append(_add(new, "reshape", [parts[x]], (*outer, len(taken), *inner), x))
        for x, each in pieces.items():
            outer, parts_, inner = split_shape(x.shape, cuts[x])
            joined = _add(new, "concat", each, (*outer, parts_, *inner), x, axis=len(outer)) if count > 1 else each[0]
            totals[x] = _add(new, "reshape", [joined], x.shape, x)
        first_of_each = [node.results[0] for node in new.nodes if "chunk" in node.attrs]
        rewriter = Rewriter(
            with_stand_ins(self.function, totals, first_of_each), {**RULES, "cast": (_round_trip, *RULES["cast"])}
        )
        return finished(without_dead_code(rewriter.run()))


def _before_round_trip(node: Node) -> Value | None:
    """What the node gives back, if it narrows a reshape of a value that was only widened."""
    wide = (
        node.operands[0].node.operands[0]
        if operation(node) == "cast" and producer(node.operands[0], "reshape")
        else None
    )
    x = wide.node.operands[0] if wide and producer(wide, "cast") else None
    return x if wide and x and x.dtype == node.results[0].dtype and holds(wide.dtype, x.dtype) else None


def _round_trip(rewriter: Rewriter, node: Node) -> Value | None:
    x = _before_round_trip(node)
    return x and rewriter.emit("reshape", (x,), node.results[0].shape, x.dtype)


def _add(function: Function, op: str, operands: list[Value], shape: Shape, like: Value, /, **attrs: object) -> Value:
    function.nodes.append(node := make_node(op, operands, attrs, [(shape, like.dtype)], like.node.location, like.node))
    return node.results[0]


def _chunk_of(value: Value, cut: Cut, taken: range, function: Function) -> Value:
    outer, count, inner = split_shape(value.shape, cut)
    whole, rank = _add(function, "reshape", [value], (*outer, count, *inner), value), len(outer) + 1 + len(inner)
    starts = tuple(taken.start * (axis == len(outer)) for axis in range(rank))
    part = _add(function, "slice", [whole], (*outer, len(taken), *inner), value, starts=starts, steps=(1,) * rank)
    return _add(function, "reshape", [part], part_shape(value.shape, [cut], len(taken)), value)
