"""A `@fg.jit` call as a function of flat tensors, and the derivatives of such a call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import flydsl.graph as fg
from flydsl.abi import TensorSpec
from flydsl.graph.autodiff.recording import Recording
from flydsl.graph.ir.core import Function
from flydsl.graph.tracing.dynamic import Dim, Place, trace_dynamic
from flydsl.graph.tracing.jit import JitFunction, is_array
from flydsl.graph.tracing.trees import ARRAY, Tree, flatten, unflatten
from flydsl.sizes import gcd, is_dynamic
from flydsl.torch.native.sizes import example_specs, in_symbols, of_any_length, places_of


def flat(value: Any) -> tuple[list[Any], Tree]:
    found: list[tuple[str, Any]] = []
    tree = flatten(value, "arguments", is_array, found)
    return [array for _, array in found], tree


class Origin(NamedTuple):
    """The graph that one call ran. Its inputs come in the order of the parameters, at these positions of the call."""

    function: JitFunction
    recording: Recording
    positions: tuple[Any, ...]  # or the array itself, where it is a default


def arrays_at(positions: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [arrays[each] if type(each) is int else each for each in positions]


class Outcome(NamedTuple):
    results: list[Any]
    tree: Tree
    origin: Origin | None


@dataclass(frozen=True)
class Call:
    """`tree` is the nesting of `(args, kwargs)`."""

    function: JitFunction
    tree: Tree

    def run(self, arrays: Sequence[Any], _: Origin | None, record: bool) -> Outcome:
        structure, names, sources = _arrangement(self)
        results, call = self.function._dispatcher.run(arrays_at(sources, arrays), structure, names, record)
        origin = Origin(self.function, call.recording, sources) if call.recording else None
        return Outcome(results, call.traced.results, origin)

    def describe(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Tree]:
        """Empty results. It fixes the sizes of those axes that the function does not take as dynamic."""
        traced, (given, tree, _) = self._trace(tensors, record=False)
        shape_of, values = in_symbols(given, tensors), [output.value for output in traced.outputs]
        return [tensors[0].new_empty(shape_of(x.shape), dtype=getattr(torch, x.dtype.name)) for x in values], tree

    def record(self, tensors: Sequence[torch.Tensor]) -> Recording:
        """For the sizes that `describe` admits."""
        recording: Recording = self._trace(tensors, record=True)[1][2]
        return recording

    @property
    def takes_defaults(self) -> bool:
        """Whether an array among the function's defaults is one of its inputs."""
        return any(type(source) is not int for source in _arrangement(self)[2])

    def _trace(self, tensors: Sequence[torch.Tensor], record: bool) -> tuple[Function, Any]:
        function, tree = self.function, self.tree

        def trace(given: Sequence[TensorSpec]) -> tuple[Function, Any]:
            with fg.Graph(function.name) as graph:
                inputs = [graph.input("x", x.shape, x.dtype) for x in given]
                args, kwargs = unflatten(tree, iter(inputs))
                returned, result_tree = flat(function.function(*args, **kwargs))
                for result in (results := list(map(fg.asarray, returned))):
                    graph.output(result)
                recording = Recording(graph, inputs, results) if record else None
            return graph.function, (given, result_tree, recording)

        specs = example_specs(tensors)
        return trace_dynamic(trace, specs, of_any_length(places_of(function, tree, specs), specs))


class _Position(int):
    """Stands for the array at this position of a call."""

    __dlpack__ = None


def _arrangement(call: Call) -> tuple[Any, list[str], tuple[Any, ...]]:
    """What the dispatcher takes, with each array's position in the call in its place. A default stands for itself."""
    structure, names, found = call.function._arrays(*unflatten(call.tree, map(_Position, range(1 << 30))))
    return structure, names, tuple(int(each) if isinstance(each, _Position) else each for each in found)


@dataclass(frozen=True)
class Derivative:
    """It takes the arrays of `parent`'s call, and then a cotangent for each of its results that is `present`.

    It gives the gradients of the arrays that are `wanted`. In `forward` mode it takes the tangents of those instead,
    and gives the tangents of the results that are `present`.
    """

    parent: Call | Derivative
    wanted: tuple[bool, ...]
    present: tuple[bool, ...]
    forward: bool = False

    def run(self, arrays: Sequence[Any], origin: Origin | None, record: bool) -> Outcome:
        assert origin is not None
        defaults = [source for source in origin.positions if type(source) is not int]
        values = [*arrays, *defaults]
        compiled, key = (
            origin.recording.derivatives,
            (self.wanted, self.present, self.forward, *map(_slot, origin.positions)),
        )
        if key not in compiled:
            compiled[key] = self._compile(origin, values, len(arrays))
        function, structure, names = compiled[key]
        results, call = function._dispatcher.run(values, structure, names, record)
        own = Origin(function, call.recording, (*range(len(arrays)), *defaults)) if call.recording else None
        return Outcome(results, call.traced.results, own)

    def describe(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Tree]:
        primals = tensors[: len(self.wanted)]
        likes = (
            _chosen(self.parent.describe(primals)[0], self.present) if self.forward else _chosen(primals, self.wanted)
        )
        return [x.new_empty(x.shape) for x in likes], Tree(list, None, (ARRAY,) * len(likes))

    def of(self, recording: Recording, positions: Sequence[int]) -> Callable[..., list[fg.Tensor]]:
        """As a function of traced tensors. `positions` has the place of each of the recording's inputs among those."""
        return functools.partial(_differentiate, recording, positions, self.wanted, self.present, self.forward)

    def _compile(self, origin: Origin, values: Sequence[Any], count: int) -> tuple[JitFunction, Any, list[str]]:
        extra = iter(range(count, len(values)))
        positions = tuple(source if type(source) is int else next(extra) for source in origin.positions)
        places = _dynamic_places(origin, positions, [values[k] for k in positions])
        if places:  # tracing ties these to the others
            places |= {(k, axis): Dim() for k in range(len(self.wanted), count) for axis in range(values[k].ndim)}
        dynamic: dict[str, dict[int, Dim]] = {}
        for (k, axis), dim in places.items():
            dynamic.setdefault(f"arrays[{k}]", {})[axis] = dim
        body = self.of(origin.recording, positions)
        body.__name__ = f"{origin.function.name}_{'jvp' if self.forward else 'vjp'}"
        function = fg.jit(body, target=origin.function.target, dynamic=dynamic)
        return function, *function._arrays(tuple(values), {})[:2]


def _slot(source: Any) -> int | None:
    return source if type(source) is int else None


def _chosen(values: Sequence[Any], choices: Sequence[bool]) -> list[Any]:
    return [value for value, is_chosen in zip(values, choices, strict=True) if is_chosen]


def _dynamic_places(origin: Origin, positions: Sequence[int], arrays: Sequence[Any]) -> dict[Place, Dim]:
    """The axes that are dynamic in the recording, with the ranges of the function's own declaration."""
    recorded, places = origin.recording.inputs, {}
    declared = origin.function._places([x.name for x in recorded], example_specs(arrays))
    for (k, axis), dim in declared.items():
        if is_dynamic(extent := recorded[k].shape[axis]):
            places[positions[k], axis] = replace(dim, multiple_of=math.lcm(dim.multiple_of, gcd(extent)))
    return places


def _differentiate(
    recording: Recording,
    positions: Sequence[int],
    wanted: Sequence[bool],
    present: Sequence[bool],
    forward: bool,
    *arrays: fg.Tensor,
) -> list[fg.Tensor]:
    """It computes again what it needs of the call, and so only the arguments are saved."""
    varied = _chosen(range(len(wanted)), wanted)
    given = list(arrays[len(wanted) :][: sum(wanted if forward else present)])

    def of_varied(*primals: fg.Tensor) -> list[fg.Tensor]:
        replaced = dict(zip(varied, primals, strict=True))
        return _chosen(recording(*(replaced.get(k, arrays[k]) for k in positions)), present)

    results, pull_back = fg.vjp(of_varied, *(arrays[k] for k in varied))
    if forward:  # pulling back is linear, and its transpose pushes forward
        pull_back = fg.vjp(lambda *cotangents, back=pull_back: back(cotangents), *map(fg.zeros_like, results))[1]
    derivatives = list(pull_back(given))
    recording.check_code(derivatives)
    return derivatives
