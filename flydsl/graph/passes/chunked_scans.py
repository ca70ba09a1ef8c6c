"""Turns a scan over the results of batched dots, which further dots read, into a loop that carries the scan's state.

That is linear attention over chunks: each chunk adds a product to a running matrix, which the next one multiplies.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from flydsl.graph.ir.core import Function, Node, Output, Shape, Value
from flydsl.graph.ir.loop_nodes import result_types
from flydsl.graph.ir.nodes import make_node
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.passes.loops import add_input, nodes_behind
from flydsl.graph.passes.partition import Cut, Growth, copy_part, part_shape, split_shape
from flydsl.graph.passes.replacing import with_stand_ins


def scans_as_loops(function: Function, pays: Callable[[Node, Sequence[Node]], bool]) -> Function:
    """`pays` gets each loop, with the nodes that it would replace."""
    tried = 0
    while scans := [node for node in function.nodes if node.op == "scan"][tried:]:
        chain = _Chain(function, scans[0])
        if chain.is_between_dots() and pays(loop := chain.as_loop(), chain.replaced):
            function = chain.with_loop(loop)
        else:
            tried += 1
    return function


class _Chain(Growth):
    """The nodes around a scan that work on each position of its axis separately."""

    def __init__(self, function: Function, scan: Node) -> None:
        self.scan, self.length = scan, scan.results[0].shape[scan.attrs["axis"]]
        cut = Cut(scan.attrs["axis"], 1, self.length)
        super().__init__(function, dict.fromkeys((*scan.operands, *scan.results), cut))
        self.nodes, self.replaced = self._without_cycles(self._flood())
        self._stacks: dict[Value, Value] = {}

    def admit(self, node: Node, value: Value) -> bool:
        """A dot has to have the steps in its batch."""
        cut = self.cuts[value]
        is_other_dot = node.op == "dot" and (not cut or cut.axis or len(node.attrs) > 1)
        return node.op != "gather" and not is_other_dot and super().admit(node, value)

    def _flood(self) -> set[Node]:
        """Backwards from all that is inside, and forwards from what follows a dot or the scan."""
        inside, size = {self.scan}, 0
        while size < len(inside):
            size, costly = len(inside), set[Value]()
            for node in reversed(self.function.nodes):
                wanted = (x for x in node.results if any(user in inside for user in self.users[x]))
                if node not in inside and any(self.admit(node, x) for x in wanted if x in self.cuts):
                    inside.add(node)
            for node in self.function.nodes:
                follows = [x for x in node.operands if x in costly]
                if node not in inside and follows and self.admit(node, follows[0]):
                    inside.add(node)
                if node in inside and (follows or node.op == "dot" or node is self.scan):
                    costly.update(node.results)
        return inside

    def _without_cycles(self, inside: Collection[Node]) -> tuple[list[Node], list[Node]]:
        """Leaves out what waits for a kernel that waits for the loop. The second list is what only the loop does."""
        nodes, replaced, made, later = [], [], set[Value](), set[Value]()
        for node in self.function.nodes:
            if node in inside and later.isdisjoint(node.operands):
                nodes.append(node)
                if node.op == "dot" or node is self.scan or not made.isdisjoint(node.operands):
                    replaced.append(node)
                    made.update(node.results)
            elif not (made.isdisjoint(node.operands) and later.isdisjoint(node.operands)):
                later.update(node.results)
        return nodes, replaced

    def is_between_dots(self) -> bool:
        def behind(node: Node) -> list[Node]:
            return nodes_behind(node.operands, lambda x: x.node not in self.replaced)

        dots = [node for node in self.replaced if node.op == "dot"]
        return any(node in dots for node in behind(self.scan)) and any(self.scan in behind(node) for node in dots)

    def _split(self, value: Value) -> tuple[Shape, Shape, int]:
        """Its shape with an axis for the steps, the shape of one step, and that axis."""
        outer, count, inner = split_shape(value.shape, self.cuts[value])  # type: ignore[arg-type]
        return (*outer, count, *inner), (*outer, *inner), len(outer)

    def as_loop(self) -> Node:
        """Its operands are new nodes too, or values of the function."""
        body, parts, cuts = Function("step"), {}, {value: cut for value, cut in self.cuts.items() if cut}
        own = {value for node in self.nodes for value in node.results}
        read = dict.fromkeys(
            x for node in self.nodes for x in node.operands if x not in own and x.node.op != "constant"
        )
        sequences, whole = [x for x in read if x in cuts], [x for x in read if x not in cuts]
        state = [add_input(body, part_shape(x.shape, [cuts[x]]), x.dtype) for x in self.scan.results]
        for x in sequences:
            parts[x] = _reshape(add_input(body, self._split(x)[1], x.dtype), part_shape(x.shape, [cuts[x]]), body)
        parts |= {x: add_input(body, x.shape, x.dtype) for x in whole}
        for node in self.nodes:
            if node is self.scan:
                following = self._step_of_scan(body, state, parts)
            else:
                copy_part(body, node, [cuts], parts)
        made = (x for node in self.replaced for x in node.results)
        ys = [x for x in made if self.is_needed_outside(x, self.replaced)]
        body.outputs = [Output(x) for x in (*following, *(_reshape(parts[y], self._split(y)[1], body) for y in ys))]

        identity = zip(self.scan.attrs["combiner"].identity, state, strict=True)
        first = [make_node("constant", (), {"value": n}, [(x.shape, x.dtype)], None).results[0] for n, x in identity]
        attrs = {"body": simplify_nested(body), "carried": len(state), "length": self.length, "reverse": False}
        attrs |= {"axes": tuple(self._split(x)[2] for x in sequences), "stacked": tuple(self._split(y)[2] for y in ys)}
        operands = [*first, *(_reshape(x, self._split(x)[0]) for x in sequences), *whole]
        loop = make_node("loop", operands, attrs, result_types(attrs), self.scan.location)
        self._stacks = dict(zip(ys, loop.results[len(state) :], strict=True))
        return loop

    def _step_of_scan(self, body: Function, state: list[Value], parts: dict[Value, Value]) -> list[Value]:
        combine, shape = self.scan.attrs["combiner"].body, state[0].shape

        def add(node: Node, known: dict[Value, Value]) -> Value:
            types = [(shape, node.results[0].dtype)]
            body.nodes.append(
                made := make_node(node.op, [known[x] for x in node.operands], node.attrs, types, self.scan.location)
            )
            return made.results[0]

        elements = [add(x.node, {}) if x.node.op == "constant" else parts[x] for x in self.scan.operands]
        known = dict(zip(combine.inputs, (*state, *elements), strict=True))
        for node in (node for node in combine.nodes if node.op != "input"):
            known[node.results[0]] = add(node, known)
        following = [known[output.value] for output in combine.outputs]
        parts |= zip(self.scan.results, state if self.scan.attrs["exclusive"] else following, strict=True)
        return following

    def with_loop(self, loop: Node) -> Function:
        return with_stand_ins(self.function, {y: _reshape(stack, y.shape) for y, stack in self._stacks.items()})


def _reshape(value: Value, shape: Shape, function: Function | None = None) -> Value:
    node = make_node("reshape", (value,), {}, [(shape, value.dtype)], value.node.location)
    if function:
        function.nodes.append(node)
    return node.results[0]
