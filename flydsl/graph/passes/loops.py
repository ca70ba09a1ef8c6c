"""Tidies `loop` nodes: what nothing needs goes, what no step changes moves out, and views and positions move in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from flydsl.graph.ir.core import Function, Node, Output, Value
from flydsl.graph.ir.loop_nodes import result_types, split_operands
from flydsl.graph.ir.nodes import VIEWS, make_node, row_major_strides
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.passes.rewriter import Rewriter

_SOURCES = ("constant", "size", "iota")


def has_loops(function: Function) -> bool:
    return any(node.op == "loop" for node in function.nodes)


def nodes_behind(values: Iterable[Value], known: Callable[[Value], bool] = lambda _: False) -> list[Node]:
    """The nodes that the values need, each after its operands', as far back as values that are `known`."""
    order: dict[Node, None] = {}
    stack = [value.node for value in reversed(list(values)) if not known(value)]
    while stack:
        if waiting := [x.node for x in stack[-1].operands if x.node not in order and not known(x)]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def add_input(function: Function, shape: Any, dtype: Any, strides: Any = None, alignment: int = 16) -> Value:
    attrs = {"position": len(function.inputs), "strides": strides or row_major_strides(shape), "alignment": alignment}
    function.nodes.append(node := make_node("input", (), attrs, [(shape, dtype)], None))
    node.results[0].name = f"value{len(function.inputs)}"
    function.inputs.append(node.results[0])
    return node.results[0]


def copy_node(function: Function, node: Node, copies: dict[Value, Value]) -> None:
    """Appends it to `function`, with the `copies` of its operands, and adds its results to those."""
    types = [(value.shape, value.dtype) for value in node.results]
    copy = make_node(node.op, [copies[x] for x in node.operands], dict(node.attrs), types, node.location, node)
    function.nodes.append(copy)
    copies.update(zip(node.results, copy.results, strict=True))


def tidy_loops(function: Function, prepare: Callable[[Function], Function]) -> Function:
    """`prepare` rewrites each body first."""
    if not has_loops(function):
        return function
    needed = {*function.inputs, *(output.value for output in function.outputs)}
    kept: dict[Node, tuple[Function, list[int]]] = {}
    nodes = []
    for node in reversed(function.nodes):
        if wanted := [value.position for value in node.results if value in needed]:
            nodes.append(node)
            if node.op == "loop":
                body = simplify_nested(prepare(node.attrs["body"]))
                wanted = [k for k in wanted if 0 not in node.results[k].shape]
                kept[node] = body, _with_state_behind(body, node.attrs["carried"], wanted)
            needed.update(_operands_behind(node, *kept[node]) if node in kept else node.operands)
    rewriter = Rewriter(Function(function.name, nodes[::-1], function.inputs, function.outputs, function.rewrites), {})
    return rewriter.run(lambda node: _rebuilt(rewriter, node, *kept[node]) if node in kept else None)


def _inputs_behind(body: Function, outputs: Iterable[int]) -> set[int]:
    nodes = nodes_behind(body.outputs[k].value for k in outputs)
    return {node.attrs["position"] for node in nodes if node.op == "input"}


def _with_state_behind(body: Function, carried: int, outputs: Collection[int]) -> list[int]:
    while more := {k for k in _inputs_behind(body, outputs) if k < carried}.difference(outputs):
        outputs = more.union(outputs)
    return sorted(outputs)


def _operands_behind(node: Node, body: Function, outputs: Sequence[int]) -> list[Value]:
    positions = _inputs_behind(body, outputs).union(k for k in outputs if k < node.attrs["carried"])
    return [node.operands[k] for k in sorted(positions)]


def _rebuilt(rewriter: Rewriter, node: Node, old: Function, outputs: Sequence[int]) -> list[Value]:
    if not outputs:
        return [rewriter.constant(0, value) for value in node.results]
    attrs, outer, used = node.attrs, rewriter.function, _inputs_behind(old, outputs)
    state, slices, rest = split_operands(node, range(len(old.inputs)))
    state, slices = [k for k in state if k in outputs], [k for k in slices if k in used]
    body = Function(old.name, rewrites=list(old.rewrites))
    inside = {old.inputs[k]: add_input(body, old.inputs[k].shape, old.inputs[k].dtype) for k in (*state, *slices)}
    outside = {old.inputs[k]: rewriter.new[node.operands[k]] for k in rest if k in used}
    operands = [rewriter.new[node.operands[k]] for k in (*state, *slices)]

    def bring_in(value: Value) -> None:
        if value not in inside:
            inside[value] = _copy_views(body, outside[value], inside, operands)

    results = [old.outputs[k].value for k in outputs]
    varying = set(inside)
    for each in (each for each in nodes_behind(results) if each.op != "input"):
        if varying.isdisjoint(each.operands):
            copy_node(outer, each, outside)
            continue
        for operand in each.operands:
            bring_in(operand)
        copy_node(body, each, inside)
        varying.update(each.results)
    for value in results:
        bring_in(value)
        body.outputs.append(Output(inside[value]))
    count = attrs["carried"]
    new = {"body": simplify_nested(body), "carried": len(state), "length": attrs["length"], "reverse": attrs["reverse"]}
    new["axes"] = tuple(attrs["axes"][k - count] for k in slices)
    new["stacked"] = tuple(attrs["stacked"][k - count] for k in outputs if k >= count)
    outer.nodes.append(loop := make_node("loop", operands, new, result_types(new), node.location, node))
    by_position = dict(zip(outputs, loop.results, strict=True))
    return [by_position.get(value.position) or rewriter.constant(0, value) for value in node.results]


def _copy_views(body: Function, value: Value, copies: dict[Value, Value], operands: list[Value]) -> Value:
    """Copies into the body what costs no memory traffic. Whatever lies behind that becomes an operand."""
    positional = _made_of_positions(value)

    def stays(x: Value) -> bool:
        return x in copies or x.named or not (x.node.op in VIEWS or positional[x])

    def bring(x: Value) -> Value:
        if x not in copies:
            copies[x] = add_input(body, x.shape, x.dtype)
            operands.append(x)
        return copies[x]

    for node in nodes_behind([value], stays):
        for operand in node.operands:
            bring(operand)
        copy_node(body, node, copies)
    return bring(value)


def _made_of_positions(value: Value) -> Mapping[Value, bool]:
    """For the value and those just behind it, whether they are functions of their own coordinates, as masks are."""
    found: dict[Value, bool] = {}
    for node in nodes_behind([value], lambda x: x.node.op not in ("elementwise", *VIEWS)):
        found |= {x: x.node.op in _SOURCES for x in node.operands if x not in found}
        found[node.results[0]] = all(found[x] and not x.named for x in node.operands)
    return {value: value.node.op in _SOURCES} | found
