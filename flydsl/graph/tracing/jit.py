"""`fg.jit`: traces a Python function into a graph, once for each kind of arguments."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np

from flydsl.abi import TensorSpec
from flydsl.errors import ArgumentError, user_location
from flydsl.graph.ir.core import Function
from flydsl.graph.ir.reference import evaluate, to_numpy
from flydsl.graph.ops.promotion import as_tensor
from flydsl.graph.tracing.builder import Graph, Schedule, open_graphs, spec
from flydsl.graph.tracing.destinations import Donate, SameAs, destinations, leaves, parse_donations
from flydsl.graph.tracing.dynamic import Dim, Dynamic, Place, dynamic_places, parse_dynamic, trace_dynamic
from flydsl.graph.tracing.interception import probe
from flydsl.graph.tracing.methods import kept_with
from flydsl.graph.tracing.retracing import compile_either
from flydsl.graph.tracing.tensor import Tensor
from flydsl.graph.tracing.traced import Traced
from flydsl.graph.tracing.trees import Tree, flatten, unflatten
from flydsl.targets import Target, get_target

if TYPE_CHECKING:
    from flydsl.runtime.program.dispatch import Dispatcher
    from flydsl.runtime.program.program import Program

Structure = tuple[tuple[str, Tree], ...]  # of a call: each parameter with its argument's tree


# PyTorch's graphs can hold strings but no Python objects, so they know a jit function by its handle.
BY_HANDLE: weakref.WeakValueDictionary[str, JitFunction] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def _requires_grad(values: Sequence[Any]) -> bool:
    return any(getattr(value, "requires_grad", False) for value in values)


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or isinstance(value, TensorSpec | Tensor | np.generic)


def _flatten_arguments(arguments: dict[str, Any]) -> tuple[Structure, list[str], list[Any]]:
    found: list[tuple[str, Any]] = []
    structure = tuple([(name, flatten(value, name, is_array, found)) for name, value in arguments.items()])
    return structure, [name for name, _ in found], [array for _, array in found]


def _array_names(structure: Structure) -> list[str]:
    return _flatten_arguments({name: unflatten(tree, itertools.repeat(np.empty(0))) for name, tree in structure})[1]


def _without_inputs(out: Any, arguments: dict[str, Any]) -> Any:
    """The compiler must know when it writes into what it reads, so such an array is passed only once."""
    _, names, arrays = _flatten_arguments(arguments)
    inputs = {id(array): name for name, array in zip(names, arrays, strict=True) if not isinstance(array, TensorSpec)}
    found: list[tuple[str, Any]] = []
    tree = flatten(out, "out", is_array, found)
    return unflatten(tree, (SameAs(inputs[id(array)]) if id(array) in inputs else array for _, array in found))


def _describe(array: Any, name: str) -> TensorSpec:
    if isinstance(array, TensorSpec):
        return array
    from flydsl.runtime.arrays.description import describe

    return describe(array, name)


class JitFunction:
    """A traced function. Arrays are its inputs; every other argument is fixed in the graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        schedule: Schedule | None,
        target: str | Target | None,
        donate: Donate = (),
        dynamic: Dynamic | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"fg.jit takes a function, not {function!r}; give schedule= and target= by keyword")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", "graph").strip("<>")
        self.handle = f"{self.name}#{next(_serial_numbers)}"
        BY_HANDLE[self.handle] = self
        self.schedule = schedule
        self.target = None if target is None else get_target(target)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._donations = parse_donations(donate, list(self._signature.parameters))
        self._takes_out = "out" not in self._signature.parameters
        self._dynamic = parse_dynamic(
            {} if dynamic is None else dynamic, dict.fromkeys([*self._signature.parameters, "out"])
        )
        self._donate, self._is_method = donate, next(iter(self._signature.parameters), "") in ("self", "cls")
        self._owner: type | None = None  # the class whose method it is
        self._positional = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner if self._is_method else None

    def __get__(self, instance: Any, owner: type | None = None) -> JitFunction:
        """A method, if its first parameter is `self`. Each object has programs of its own."""
        if instance is None or not self._is_method:
            return self
        if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            from flydsl.torch.native.calls import method_in_graph

            return cast(JitFunction, method_in_graph(self, instance))
        return kept_with(instance, self, functools.partial(self._bound_to, instance))

    def _bound_to(self, instance: Any) -> JitFunction:
        method = types.MethodType(self.function, instance)
        return JitFunction(method, self.schedule, self.target, self._donate, self._dynamic)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the compiled function or, while another one is being traced, becomes part of that."""
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():  # first, because Dynamo traces these lines
            from flydsl.torch.native.calls import call_in_graph

            return call_in_graph(self, self.handle, args, kwargs)
        if open_graphs():
            if self.schedule is not None:
                message = f"{self.name} becomes part of another graph here, so its own schedule is not used; "
                message += f"schedule that graph, and call {self.name}.function to say that this is meant"
                warnings.warn_explicit(message, RuntimeWarning, *(user_location() or ("flydsl", 0)))
            return self.function(*args, **kwargs)
        if not kwargs and (result := self._dispatcher.recall(args)) is not None:
            return result
        if self._owner and args and isinstance(args[0], self._owner):  # as in `Base.forward(self, x)`
            return self.__get__(args[0])(*args[1:], **kwargs)
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            return self.function(*args, **kwargs)
        structure, names, arrays = self._arrays(args, kwargs)
        if torch is not None and (probe(torch)() or (torch.is_grad_enabled() and _requires_grad(arrays))):
            from flydsl.torch.native import calls

            if calls.is_intercepted(arrays):
                return calls.call(self, args, kwargs)
        return self._dispatcher(arrays, structure, names, None if kwargs else args)

    def trace(self, /, *args: Any, **kwargs: Any) -> Function:
        """The graph for these arrays or specs, before simplification."""
        structure, names, arrays = self._arrays(args, kwargs)
        return self._trace(list(map(_describe, arrays, names)), structure).function

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result as NumPy arrays, computed node by node without any kernel."""
        structure, _, arrays = self._arrays(args, kwargs)
        arrays = [to_numpy(array) for array in arrays]
        function, traced = self._graph([spec(array.shape, array.dtype) for array in arrays], structure, False)
        return traced(evaluate(function, *arrays))

    def compile(
        self, /, *args: Any, target: str | Target | None = None, schedule: Schedule | None = None, **kwargs: Any
    ) -> Program:
        """The program for these arrays or specs. It needs no GPU."""
        from flydsl.runtime.arrays.description import target_for
        from flydsl.runtime.program.program import compile_function

        structure, names, arrays = self._arrays(args, kwargs)
        trace = functools.partial(self._trace, list(map(_describe, arrays, names)), structure)
        traced = trace()
        if target is None:
            target = self.target or target_for([array for array in arrays if not isinstance(array, TensorSpec)])
        bind = functools.partial(self._arrays_for, structure)

        def compiled(each: Traced) -> Program:
            return compile_function(each.function, target, schedule or self.schedule, bind=bind, pack=each)

        return compile_either(traced, trace, compiled)[1]

    def tune(self, /, *args: Any, seconds: float | None = None, **kwargs: Any) -> Program:
        """Searches the plans on the GPU for about `seconds`. Later calls with such arguments run the winner."""
        structure, names, arrays = self._arrays(args, kwargs)
        program = self.compile(*args, **kwargs).tune(*args, seconds=seconds, **kwargs)
        self._dispatcher.adopt(program, cast(Traced, program.pack), arrays, structure, names)
        return program

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        from flydsl.runtime.program.dispatch import Dispatcher

        return Dispatcher(self._trace, schedule=self.schedule, target=self.target, watch=self.function)

    def _arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, list[str], list[Any]]:
        """A call's fixed parts, and the names and values of its arrays."""
        return _flatten_arguments(self._bind(args, kwargs))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, partial: bool = False) -> dict[str, Any]:
        if self._positional and not kwargs and len(args) == len(self._signature.parameters):
            return dict(zip(self._signature.parameters, args, strict=True))
        kwargs = dict(kwargs)
        out = kwargs.pop("out", None) if self._takes_out else None
        try:
            bound = (self._signature.bind_partial if partial else self._signature.bind)(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}{self._signature}: {error}") from None
        if not partial:
            bound.apply_defaults()
        arguments = dict(bound.arguments)
        return arguments if out is None else {**arguments, "out": _without_inputs(out, arguments)}

    def _arrays_for(self, compiled: Structure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A program's arrays. The arguments that are fixed in it may be left out, but not changed."""
        given = self._bind(args, kwargs, partial=True)
        found: list[tuple[str, Any]] = []
        if self._takes_out and ("out" in given) != ("out" in dict(compiled)):
            raise ArgumentError("out: a program takes it exactly when it was compiled with it")
        for name, tree in compiled:
            if name not in given:
                if tree.has_arrays:
                    raise ArgumentError(f"{self.name} is missing the argument {name}")
            elif (actual := flatten(given[name], name, is_array, found)) != tree:
                expected, got = (unflatten(each, itertools.repeat("array")) for each in (tree, actual))
                raise ArgumentError(f"{name}: the program was compiled for {expected!r}, but got {got!r}")
        return [array for _, array in found]

    def _places(self, names: Sequence[str], specs: Sequence[Any]) -> dict[Place, Dim]:
        return dynamic_places(self._dynamic, names, specs)

    def _trace(self, specs: Sequence[Any], structure: Any, record: bool = False) -> Traced:
        places = self._places(_array_names(structure), specs) if self._dynamic else {}
        return trace_dynamic(lambda given: self._graph(given, structure, record), specs, places)[1]

    def _graph(self, specs: Sequence[Any], structure: Any, record: bool) -> tuple[Function, Traced]:
        from flydsl.graph.autodiff.recording import Recording

        names = _array_names(structure)
        with Graph(self.name) as graph:
            inputs = [
                graph.input(name, each.shape, each.dtype, strides=each.strides, alignment=each.alignment)
                for name, each in zip(names, specs, strict=True)
            ]
            remaining = iter(inputs)
            arguments = {name: unflatten(tree, remaining) for name, tree in structure}
            out = leaves(arguments.pop("out")) if self._takes_out and "out" in arguments else []
            out = [inputs[names.index(each.name)] if isinstance(each, SameAs) else each for each in out]
            # The function may change the containers that it gets.
            donated = {name: leaves(arguments[name]) for name in self._donations}
            call = self._signature.bind_partial()
            call.arguments.update(arguments)
            results: list[tuple[str, Any]] = []
            result_tree = flatten(self.function(*call.args, **call.kwargs), "result", is_array, results)
            if not results:
                raise ArgumentError(f"{self.name} returns no tensor")
            tensors = [as_tensor(np.asarray(x) if isinstance(x, np.generic) else x, graph, name) for name, x in results]
            for tensor, into in zip(tensors, destinations(tensors, self._donations, donated, out), strict=True):
                graph.output(tensor, into=into)
            recording = Recording(graph, inputs, tensors) if record else None
        traced = Traced(graph.function, result_tree, recording)
        return traced.function, traced


@overload
def jit(
    function: Callable[..., Any],
    /,
    *,
    schedule: Schedule | None = None,
    target: str | Target | None = None,
    donate: Donate = (),
    dynamic: Dynamic | None = None,
) -> JitFunction: ...
@overload
def jit(
    *,
    schedule: Schedule | None = None,
    target: str | Target | None = None,
    donate: Donate = (),
    dynamic: Dynamic | None = None,
) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    schedule: Schedule | None = None,
    target: str | Target | None = None,
    donate: Donate = (),
    dynamic: Dynamic | None = None,
) -> Any:
    """Compiles a function of tensors. Use it as `@fg.jit` or `@fg.jit(schedule=..., target=...)`.

    `donate` names parameters whose arrays take results in place: each takes the first result left that has its shape
    and dtype, or with `{name: position}` the result at that position. `dynamic` names axes whose sizes may change
    without a new compilation, as in `{"x": [0]}`.
    """
    if function is None:
        return functools.partial(jit, schedule=schedule, target=target, donate=donate, dynamic=dynamic)
    return JitFunction(function, schedule, target, donate, dynamic)
