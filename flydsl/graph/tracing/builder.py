"""`Graph`, the explicit builder under `fg.jit`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.abi import TensorSpec
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError, Location, TraceError, user_location
from flydsl.graph.ir.core import Function, Node, Number, Output, Shape, Value
from flydsl.graph.ir.nodes import keeps_name, make_node, number_values, row_major_strides
from flydsl.graph.ir.reference import evaluate, to_numpy
from flydsl.graph.ir.rounding import Array, round_number, to_number
from flydsl.graph.ops.checks import as_extents, as_int, as_shape
from flydsl.graph.printer import format_function
from flydsl.graph.tracing.tensor import OPERATIONS, Tensor
from flydsl.sizes import Real, Size, domain_of, upper_bound
from flydsl.targets import Target

if TYPE_CHECKING:
    from flydsl.runtime.program.program import Program
    from flydsl.sizes.domain import Domain

Schedule = Callable[[Any], Any]
Backward = Callable[[Any, Any, Any], Any]

MAX_NODES = 100_000

_open_graphs: ContextVar[tuple[Graph, ...]] = ContextVar("open_graphs", default=())
open_graphs = _open_graphs.get


def spec(shape: Any, dtype: Any, *, strides: Sequence[int] | None = None, alignment: int = 16) -> TensorSpec:
    """Stands for an array when compiling. Strides count elements, and `alignment` the bytes of element 0."""
    extents, element = as_shape(shape), as_dtype(dtype)
    steps = row_major_strides(extents) if strides is None else as_extents(strides, "strides")
    if len(steps) != len(extents):
        raise ArgumentError(f"strides: {steps} does not have one stride for each axis of {extents}")
    if as_int(alignment, "alignment") < element.itemsize or alignment & (alignment - 1):
        raise ArgumentError(f"alignment: {alignment} is not a power of two of at least {element.itemsize} bytes")
    return TensorSpec(element, extents, steps, min(alignment, 16))


@dataclass(frozen=True, eq=False)
class CustomCall:
    """A call of `fg.custom_vjp`. `results` are views of what it returned, so that a gradient can stop at them."""

    inputs: tuple[Any, ...]
    results: tuple[Tensor, ...]
    many: bool
    backward: Backward
    captured: frozenset[Value]  # what the function used besides its arguments


class Graph:
    """Collects the operations on its tensors. `with graph:` lets functions such as `fg.arange` find it."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.location: Location | None = None  # set by front ends that know the user's line better than the stack
        self.custom_calls: dict[Node, CustomCall] = {}  # by the node of each of their results
        self.domain: Domain | None = None  # of its inputs' dynamic sizes
        self.in_loops: set[Node] = set()  # that were traced as the step of an `fg.loop`, and taken out again
        self._function = Function(name)
        self._names: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def __enter__(self) -> Graph:
        _open_graphs.set((*_open_graphs.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open_graphs.set(_open_graphs.get()[:-1])

    def __str__(self) -> str:
        return format_function(self.function)

    @property
    def function(self) -> Function:
        """The IR as it stands."""
        built = self._function
        function = Function(built.name, list(built.nodes), list(built.inputs), list(built.outputs))
        number_values(function)
        return function

    def input(
        self, name: str, shape: Any, dtype: Any, *, strides: Sequence[int] | None = None, alignment: int = 16
    ) -> Tensor:
        """Adds the next argument."""
        layout = spec(shape, dtype, strides=strides, alignment=alignment)
        self.domain = self.domain or domain_of(layout.shape)
        position = len(self._function.inputs)
        name = self._unique(name)
        attrs = {"position": position, "strides": layout.strides, "alignment": layout.alignment}
        tensor = self.emit("input", (), layout.shape, layout.dtype, **attrs)
        tensor.value.name = name
        self._function.inputs.append(tensor.value)
        return tensor

    def output(self, tensor: Tensor, *, strides: Sequence[int] | None = None, into: Tensor | None = None) -> None:
        """Adds the next result: a new array with `strides` (row-major by default), or written into an input."""
        self.check_owned(tensor)
        if strides is not None:
            strides = as_extents(strides, "strides")
            if len(strides) != tensor.ndim or not _is_one_to_one(tensor.shape, strides):
                raise ArgumentError(f"strides: {strides} does not give each element of {tensor.shape} its own place")
        if into is not None:
            self._check_destination(tensor, into, strides)
        self._function.outputs.append(Output(tensor.value, strides, None if into is None else into.value))

    def constant(self, value: Number | Size | Real, shape: Shape, dtype: DType) -> Tensor:
        if isinstance(value, Size | Real):
            return OPERATIONS["size_value"](self, value, shape, dtype)
        return self.emit("constant", (), shape, dtype, value=round_number(value, dtype))

    def literal(self, array: Array) -> Tensor:
        """A copy of `array`, taken now."""
        data = np.array(array, order="C")
        dtype = as_dtype(data.dtype, "a captured array")
        if data.size == 1:
            return self.constant(to_number(data, dtype), data.shape, dtype)
        return self.emit("literal", (), data.shape, dtype, array=data)

    def emit(self, op: str, operands: Sequence[Tensor], shape: Shape, dtype: DType, /, **attrs: Any) -> Tensor:
        """Appends a node of the IR with one result."""
        return Tensor(self, self.emit_node(op, operands, [(shape, dtype)], attrs).results[0])

    def emit_node(
        self, op: str, operands: Sequence[Tensor], types: Sequence[tuple[Shape, DType]], attrs: dict[str, Any]
    ) -> Node:
        for operand in operands:
            self.check_owned(operand)
        if len(self._function.nodes) >= MAX_NODES:
            raise TraceError(
                f"{self._function.name} has more than {MAX_NODES:,} nodes, which is the most that a graph holds; "
                "a Python loop is unrolled, so compile only its body, or use fg.scan or fg.iterate"
            )
        if self.domain is not None:
            for extent in (extent for shape, _ in types for extent in shape):
                self.domain.is_zero(extent)  # so that an axis is empty for all of a program's sizes, or for none
        values = [operand.value for operand in operands]
        node = make_node(op, values, attrs, types, self.location or user_location())
        self._function.nodes.append(node)
        return node

    def mark(self) -> int:
        return len(self._function.nodes)

    def nodes_since(self, mark: int) -> list[Node]:
        return self._function.nodes[mark:]

    def set_prefix(self, mark: int, prefix: str) -> None:
        """Puts it before the names of the values since a mark, so that they do not count among the others."""
        for node in self.nodes_since(mark):
            node.prefix = prefix

    def set_revised(self, mark: int, operation: str, *, inner_first: bool = False) -> None:
        """Marks the nodes since a mark as parts of a revised operation. With `inner_first`, earlier marks stay."""
        for node in self.nodes_since(mark):
            node.revised = (inner_first and node.revised) or operation

    def discard(self, mark: int, nodes: Sequence[Node]) -> None:
        """Takes out some of the nodes since a mark."""
        unwanted = set(nodes)
        self._function.nodes[mark:] = [node for node in self.nodes_since(mark) if node not in unwanted]

    def replace_nodes(self, mark: int, nodes: Sequence[Node]) -> None:
        """Puts them in the place of those since a mark."""
        self._function.nodes[mark:] = nodes

    def give_name(self, tensor: Tensor, name: str) -> Tensor:
        name = self._unique(name)
        if keeps_name(tensor.value):
            tensor = self.emit("reshape", (tensor,), tensor.shape, tensor.dtype)
        tensor.value.name, tensor.value.named = name, True
        return tensor

    def compile(self, *, target: str | Target | None = None, schedule: Schedule | None = None) -> Program:
        from flydsl.runtime.program.program import compile_function

        return compile_function(self.function, target, schedule)

    def reference(self, *arrays: Any) -> Any:
        """The output, or a tuple of them, computed with NumPy."""
        outputs = evaluate(self.function, *map(to_numpy, arrays))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _unique(self, name: str) -> str:
        """A helper that names its values may be called twice: the second `h` is `h_2`."""
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ArgumentError(f"name: expected a string of printable characters, got {name!r}")
        unique = name
        while unique in self._names:
            self._repeats[name] += 1
            unique = f"{name}_{self._repeats[name] + 1}"
        self._names.add(unique)
        return unique

    def check_owned(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"expected a traced tensor, got {type(tensor).__name__}")
        if tensor.graph is not self:
            raise TraceError(
                f"{tensor!r} belongs to the graph {tensor.graph.name!r} and cannot be used in {self.name!r}; "
                "pass it as an argument"
            )
        if tensor.value.node in self.in_loops:
            raise TraceError(f"{tensor!r} exists only inside its loop; return it from the step, in the state or as a y")

    def _check_destination(self, tensor: Tensor, into: Tensor, strides: Sequence[int] | None) -> None:
        self.check_owned(into)
        name = into.value.name
        if into.value.node.op != "input" or strides is not None:
            raise ArgumentError("into: expected an input of the graph, and no strides")
        if (into.shape, into.dtype) != (tensor.shape, tensor.dtype):
            raise ArgumentError(f"{name}: {into.dtype}{list(into.shape)} cannot hold the result {tensor!r}")
        if not _is_one_to_one(into.shape, [abs(stride) for stride in into.value.node.attrs["strides"]]):
            raise ArgumentError(f"{name}: cannot be written, since some of its elements share their memory")
        if any(output.into is into.value for output in self._function.outputs):
            raise ArgumentError(f"{name}: two results cannot be written into it")


def _is_one_to_one(shape: Shape, strides: Sequence[int]) -> bool:
    reach = 0
    for stride, extent in sorted(zip(strides, shape, strict=True), key=lambda axis: tuple(map(upper_bound, axis))):
        if upper_bound(extent) > 1 and stride <= reach:
            return 0 in shape
        reach += stride * max(extent - 1, 0)
    return True


def graph_of(*operands: Any) -> Graph:
    """The graph of the first traced operand, else the one being built."""
    for operand in operands:
        if isinstance(operand, Tensor):
            return operand.graph
    if not open_graphs():
        raise TraceError("fg functions work on traced tensors: call this inside an @fg.jit function or `with graph:`")
    return open_graphs()[-1]
