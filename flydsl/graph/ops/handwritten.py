"""Hand-written Fly DSL code as nodes of a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl.abi import TensorSpec
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.autodiff.custom_gradients import custom_vjp
from flydsl.graph.ir.core import Operand, Shape
from flydsl.graph.ir.nodes import row_major_strides
from flydsl.graph.ops.alternatives import Choice
from flydsl.graph.ops.checks import as_shape
from flydsl.graph.ops.manipulation import broadcast_arrays
from flydsl.graph.ops.promotion import as_tensor
from flydsl.graph.tracing.builder import Backward, graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Real, Size
from flydsl.targets import get_target


def kernel_call(
    jit_function: Any,
    *inputs: Any,
    out: TensorSpec | tuple[TensorSpec, ...],
    vjp: Backward | None = None,
    static: bool = False,
) -> Any:
    """Runs a `@flyc.jit` launcher, and gives a tensor for each spec of `out`.

    The launcher gets the inputs, then the outputs, then `stream=` if it has that parameter. It must write every
    element of the outputs, and nothing else. `vjp` is its gradient, as for `fg.custom_vjp`. Dynamic sizes reach it
    as run-time integers; `static` is for a launcher that needs Python's, and compiles the graph for each size.
    """
    if vjp is not None:
        return custom_vjp(lambda *given: kernel_call(jit_function, *given, out=out, static=static), vjp)(*inputs)
    if not hasattr(jit_function, "hints"):
        raise ArgumentError(f"jit_function: expected a @flyc.jit function, got {jit_function!r}")
    specs = tuple(out) if isinstance(out, tuple | list) else (out,)
    if not specs or not all(isinstance(spec, TensorSpec) for spec in specs):
        raise ArgumentError(f"out: expected fg.spec(shape, dtype) or a tuple of them, got {out!r}")
    shapes = [as_shape(spec.shape, "out") for spec in specs]
    for spec, shape in zip(specs, shapes, strict=True):
        if spec.strides != row_major_strides(shape):
            raise ArgumentError(f"out: results are row-major, so they cannot have the strides {spec.strides}")
    if hasattr(jit_function, "in_graph"):  # a `flyc.checked` launcher says what it needs
        with graph_of(*inputs):
            results = jit_function.in_graph(inputs, specs)
    else:
        types = [(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True)]
        results = emit_call(jit_function, inputs, types, static)
    return tuple(results) if isinstance(out, tuple | list) else results[0]


def emit_call(
    jit_function: Any, inputs: Sequence[Any], types: Sequence[tuple[Shape, DType]], static: bool = False
) -> list[Tensor]:
    signature = inspect.signature(jit_function)
    try:
        signature.bind(*inputs, *types, **({"stream": None} if "stream" in signature.parameters else {}))
    except TypeError as error:
        given = f"{len(inputs)} inputs and {len(types)} outputs"
        raise ArgumentError(f"{jit_function.__name__} cannot take {given}: {error}") from None

    graph = graph_of(*inputs)
    operands: list[Tensor] = []
    arguments: list[Any] = []
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor) or hasattr(value, "__dlpack__"):
            arguments.append(Operand(len(operands)))
            operands.append(as_tensor(value, graph, f"inputs[{position}]"))
        else:
            value = value if isinstance(value, Size) and not static else _fixed(value)
            arguments.append(value.item() if isinstance(value, np.generic) else value)
    if static:
        _fixed([*(shape for shape, _ in types), *(x.shape for x in operands)])
    node = graph.emit_node("kernel_call", operands, types, {"function": jit_function, "arguments": tuple(arguments)})
    return [Tensor(graph, value) for value in node.results]


def _fixed(value: Any) -> Any:
    """With numbers for the dynamic sizes in it, to which the program is then limited."""
    if type(value) in (tuple, list):
        return type(value)(map(_fixed, value))
    return value.fixed() if isinstance(value, Size | Real) else value


def apply(function: Callable[..., Any], *tensors: Any, dtype: Any = None, vjp: Backward | None = None) -> Tensor:
    """Applies a function of `fx` scalars to each element. It fuses like any other elementwise operation.

    The tensors broadcast together and keep their own dtypes. The result has `dtype`, or the first tensor's.
    `vjp` is its gradient, as for `fg.custom_vjp`, on the broadcast tensors.
    """
    if not callable(function):
        raise ArgumentError(f"function: expected a function of fx scalars, got {function!r}")
    if not tensors:
        raise ArgumentError("fg.apply needs at least one tensor")
    try:
        inspect.signature(function).bind(*tensors)
    except TypeError as error:
        raise ArgumentError(f"function: cannot take the elements of {len(tensors)} tensors: {error}") from None
    except ValueError:  # a built-in may have no signature
        pass
    operands = broadcast_arrays(*tensors)
    if vjp is not None:
        applied: Tensor = custom_vjp(lambda *given: apply(function, *given, dtype=dtype), vjp)(*operands)
        return applied
    first = operands[0]
    result = first.dtype if dtype is None else as_dtype(dtype)
    return first.graph.emit("custom", operands, first.shape, result, function=function)


def per_target(default: Any, **others: Any) -> Tensor:
    """`default`, or the value whose keyword names the target, such as `sm_90=`. Only the chosen one is compiled.

    All must mean the same. `default` is the one that has the gradient, and that `f.reference` evaluates.
    """
    graph = graph_of(default, *others.values())
    first = as_tensor(default, graph, "default")
    operands = [first]
    for name, value in others.items():
        get_target(name, "fg.per_target")
        operands.append(other := as_tensor(value, graph, name))
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            expected, given = (f"{x.dtype}{list(x.shape)}" for x in (first, other))
            raise ArgumentError(f"{name}: expected {expected}, as the default is, but got {given}")

    def choose(*given: Tensor) -> Tensor:
        return graph.emit("custom", given, first.shape, first.dtype, function=Choice(tuple(others)))

    chosen: Tensor = custom_vjp(choose, lambda _, __, cotangent: (cotangent, *[None] * len(others)))(*operands)
    return chosen
