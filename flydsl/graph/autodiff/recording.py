"""A traced call that can be differentiated later, without running any of the user's Python again."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flydsl.abi import TensorSpec
from flydsl.errors import TraceError
from flydsl.graph.ir.core import Function, Node, Output, Value
from flydsl.graph.ir.nodes import make_node
from flydsl.graph.ir.outlines import handwritten_code, outline
from flydsl.graph.ir.rounding import round_number
from flydsl.graph.tracing.builder import CustomCall, Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, Size, at, domain_of
from flydsl.sizes.signature import Signature

MAX_RULE_DEPTH = 4  # of gradient rules that call functions with rules of their own


class _Rule(NamedTuple):
    """The nodes that a custom gradient adds. They may read any value of the call that it belongs to."""

    cotangents: list[Value]
    nodes: list[Node]
    parts: list[Any]


class Recording:
    """Calling it adds the traced nodes to another graph, at that graph's sizes and with their gradient rules.

    It takes the nodes since `mark`. Earlier values that they use become further inputs.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], results: Sequence[Tensor], mark: int = 0) -> None:
        self.inputs, self.results = ([x.value for x in side] for side in (inputs, results))
        self._nodes, self._calls = graph.nodes_since(mark), graph.custom_calls
        self._rules: dict[CustomCall, _Rule | Exception] = {}
        pending = deque((call, 1) for call in self._calls_in(self._nodes))
        while pending:
            call, depth = pending.popleft()
            if depth > MAX_RULE_DEPTH:
                self._rules[call] = TraceError(f"custom gradients nest at most {MAX_RULE_DEPTH} deep under autograd")
            elif isinstance(rule := self._rules.setdefault(call, _traced_rule(graph, call)), _Rule):
                pending += ((inner, depth + 1) for inner in self._calls_in(rule.nodes))
        self.inputs += self._captured() if mark else []
        self._domain = domain_of(extent for value in self.inputs for extent in value.shape)
        self.is_code_unchanged: Callable[[], bool] = lambda: True  # of the hand-written functions among its nodes
        self.derivatives: dict[Any, Any] = {}  # for whoever compiles them

    @property
    def nodes(self) -> list[Node]:
        rules = (rule for rule in self._rules.values() if isinstance(rule, _Rule))
        return [*self._nodes, *(node for rule in rules for node in rule.nodes)]

    def _captured(self) -> list[Value]:
        rules = [rule for rule in self._rules.values() if isinstance(rule, _Rule)]
        given = [*(x for call in self._rules for x in call.inputs), *(x for rule in rules for x in rule.parts)]
        used = [*(x for node in self.nodes for x in node.operands), *(x.value for x in given if isinstance(x, Tensor))]
        own = {*(x for node in self.nodes for x in node.results), *(x for rule in rules for x in rule.cotangents)}
        return [value for value in dict.fromkeys((*used, *self.results)) if value not in own]

    @functools.cached_property
    def outline(self) -> Any:
        numbers = {value: k for k, value in enumerate(self.inputs)}
        lines = outline(self._nodes, self.results, numbers)
        for call, rule in self._rules.items():
            if isinstance(rule, _Rule):
                lines += outline(rule.nodes, (part.value for part in rule.parts if isinstance(part, Tensor)), numbers)
                lines.append([isinstance(part, Tensor) for part in rule.parts])
            lines.append([numbers.get(x.value) for x in (*call.inputs, *call.results) if isinstance(x, Tensor)])
        return lines

    @functools.cached_property
    def _signature(self) -> Signature | None:
        specs = {str(k): TensorSpec(x.dtype, x.shape, (), 1) for k, x in enumerate(self.inputs)}
        return Signature(self._domain, specs) if self._domain else None

    def takes(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        if self._signature is None:
            return [x.shape for x in self.inputs] == list(shapes)
        specs = [TensorSpec(x.dtype, shape, (), 1) for x, shape in zip(self.inputs, shapes, strict=True)]
        return not isinstance(self._signature.solve(specs), str)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        sources = self._signature.sources.items() if self._signature else ()
        sizes = {name: (tensors[x.position].shape[x.axis] - x.offset) // x.multiple for name, x in sources}
        for value, tensor in zip(self.inputs, tensors, strict=True):
            if at(value.shape, sizes) != tensor.shape:  # asking ties the new sizes together as the old ones were
                raise TraceError(f"{value!r} was recorded, and cannot be {tensor!r}")
        return self.add_to(tensors[0].graph, tensors, sizes)

    def add_to(self, graph: Graph, tensors: Sequence[Tensor], sizes: Mapping[str, Extent]) -> list[Tensor]:
        """`sizes` has what each of its symbols stands for in `graph`."""
        known = self._replay(self._nodes, dict(zip(self.inputs, tensors, strict=True)), sizes, graph)
        return [known[value] for value in self.results]

    def check_code(self, results: Iterable[Tensor]) -> None:
        """Hand-written functions are traced when a graph is compiled, and so must still be what they were."""
        pending = [x.value.node for x in results]
        needed = set(pending)
        while pending:
            new = {value.node for value in pending.pop().operands} - needed
            needed |= new
            pending += new
        if handwritten_code(needed) and not self.is_code_unchanged():
            raise TraceError(
                "a value that a function of fg.apply or fg.kernel_call reads has changed since the forward call, and "
                "the gradient needs that function; pass the value as an argument, or call backward() before changing it"
            )

    def _calls_in(self, nodes: Sequence[Node]) -> list[CustomCall]:
        return list(dict.fromkeys(self._calls[node] for node in nodes if node in self._calls))

    def _replay(
        self, nodes: Sequence[Node], given: Mapping[Value, Tensor], sizes: Mapping[str, Extent], graph: Graph
    ) -> dict[Value, Tensor]:
        known, outer = dict(given), graph.location
        for node in (node for node in nodes if node.op != "input"):
            graph.location, (op, attrs, types) = node.location, _resized_node(node, sizes)
            copy = graph.emit_node(op, [known[value] for value in node.operands], types, attrs)
            known.update((old, Tensor(graph, new)) for old, new in zip(node.results, copy.results, strict=True))
        graph.location = outer
        for call in self._calls_in(nodes):
            record = CustomCall(
                tuple(known[x.value] if isinstance(x, Tensor) else x for x in call.inputs),
                tuple(known[x.value] for x in call.results),
                call.many,
                functools.partial(self._apply_rule, call, known, sizes),
                frozenset(known[value].value for value in call.captured),
            )
            graph.custom_calls.update((result.value.node, record) for result in record.results)
        return known

    def _apply_rule(
        self, call: CustomCall, known: Mapping[Value, Tensor], sizes: Mapping[str, Extent], *arguments: Any
    ) -> list[Any]:
        if isinstance(rule := self._rules[call], Exception):
            raise rule
        cotangents = arguments[2] if call.many else arguments[2:]
        given = {**known, **dict(zip(rule.cotangents, cotangents, strict=True))}
        values = self._replay(rule.nodes, given, sizes, cotangents[0].graph)
        return [values[part.value] if isinstance(part, Tensor) else part for part in rule.parts]


@dataclasses.dataclass(frozen=True, eq=False)
class Replay:
    """A recording as a node's attribute. Its `sizes` change with the node's other sizes."""

    recording: Recording
    sizes: tuple[tuple[str, Extent], ...]
    echoed: int = 0  # so many of the first inputs follow the results

    def __call__(self, graph: Graph, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*self.recording.add_to(graph, tensors, dict(self.sizes)), *tensors[: self.echoed]]

    @property
    def outline(self) -> Any:
        return self.recording.outline


def _traced_rule(graph: Graph, call: CustomCall) -> _Rule | Exception:
    """A rule that fails does so only if its gradient is asked for."""
    mark = graph.mark()
    try:
        cotangents = tuple(graph.emit("input", (), x.shape, x.dtype) for x in call.results)
        parts = call.backward(call.inputs, *((call.results, cotangents) if call.many else (*call.results, *cotangents)))
        listed = list(parts) if isinstance(parts, tuple | list) else [parts]
        return _Rule([x.value for x in cotangents], graph.nodes_since(mark), listed)
    except Exception as error:
        return error
    finally:
        graph.discard(mark, graph.nodes_since(mark))


def _resized_node(node: Node, sizes: Mapping[str, Extent]) -> tuple[str, dict[str, Any], list[Any]]:
    attrs = {name: _resized(value, sizes) for name, value in node.attrs.items()} if sizes else dict(node.attrs)
    types = [(at(value.shape, sizes), value.dtype) for value in node.results]
    if node.op == "size" and not isinstance(attrs["value"], Size):
        return "constant", {"value": round_number(attrs["value"], node.results[0].dtype)}, types
    return node.op, attrs, types


def _resized(value: Any, sizes: Mapping[str, Extent]) -> Any:
    if isinstance(value, Size):
        return value.at(sizes)
    if isinstance(value, tuple | list):
        items = [_resized(item, sizes) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    if not isinstance(value, Function):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        changed = {name: new for name, old in fields.items() if (new := _resized(old, sizes)) is not old}
        return dataclasses.replace(value, **changed) if changed else value
    copies: dict[Value, Value] = {}
    nodes = []
    for node in value.nodes:
        op, attrs, types = _resized_node(node, sizes)
        nodes.append(make_node(op, [copies[x] for x in node.operands], attrs, types, node.location))
        for old, new in zip(node.results, nodes[-1].results, strict=True):
            copies[old], new.name, new.named = new, old.name, old.named
    inputs, outputs = [copies[x] for x in value.inputs], [Output(copies[x.value]) for x in value.outputs]
    return dataclasses.replace(value, nodes=nodes, inputs=inputs, outputs=outputs)
