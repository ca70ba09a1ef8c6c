"""Runs an ATen graph: compiled programs, with PyTorch's operators between them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.errors import user_location
from flydsl.graph.ir import Output
from flydsl.runtime.arrays import target_for
from flydsl.runtime.program import compile_function
from flydsl.targets import Target
from flydsl.torch import pieces, report
from flydsl.torch.loading import Loader
from flydsl.torch.nodes import is_static, tensors_of
from flydsl.torch.options import Options
from flydsl.torch.partition import Partition
from flydsl.torch.translate import translate

Launch = Callable[[Sequence[Any]], Any]


class Runner:
    """Takes its arguments as a list, which it empties."""

    def __init__(
        self, root: torch.nn.Module, graph: fx.Graph, options: Options, refused: Mapping[fx.Node, str] = {}
    ) -> None:
        partition = Partition(graph, refused, in_pieces=options.schedule is None)
        self._boxed_call = True  # for AOTAutograd, whose wrappers copy only an instance's attributes
        self._options = options
        self._fallbacks = partition.fallbacks
        self._prepared = False
        self._segments: list[Segment] = []
        self._shared: dict[Hashable, dict[Hashable, Launch]] = {}
        self._forward = fx.GraphModule(root, partition.build(self._compile_run)).forward

    def __call__(self, arguments: list[Any]) -> Any:
        if not self._prepared:
            self._prepare()
        if report.recording:
            report.note_fallbacks(self._fallbacks)
        return self._forward(arguments)

    def _compile_run(self, run: fx.Graph) -> Callable[..., Any]:
        segment = Segment(run, self._options, self._shared.setdefault(pieces.signature(run), {}))
        self._segments.append(segment)

        def flydsl_program(*arguments: Any) -> Any:  # FX calls plain functions only
            return segment.launch(arguments)

        return flydsl_program

    def _prepare(self) -> None:
        """Waits for the first call: an error raised while compiling would reach the user wrapped in Dynamo's own."""
        if self._fallbacks:
            self._announce()
        if len(self._segments) > 1 and not self._options.tune:
            with Loader() as loader:
                for segment in self._segments:
                    segment.anticipate(loader)
        self._prepared = True

    def _announce(self) -> None:
        if not self._options.fallback:
            raise report.FallbackError(self._fallbacks)
        file, line = self._fallbacks[0].location or user_location() or (__file__, 0)
        listing = report.format_fallbacks(self._fallbacks)
        warnings.warn_explicit(f"flydsl leaves these to PyTorch:\n{listing}", report.FallbackWarning, file, line)


def _describe(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.device
    return repr(argument)


class Segment:
    """A run of operators, compiled for each set of concrete sizes and strides that it meets.

    `variants` is shared by the runs that compute the same function.
    """

    def __init__(self, graph: fx.Graph, options: Options, variants: dict[Hashable, Launch]) -> None:
        self._graph = graph
        self._options = options
        self._variants = variants
        self._device = tensors_of(graph.output_node().args[0][0])[0].device
        self._static = all(map(is_static, graph.find_nodes(op="placeholder")))
        self.launch: Launch = self._look_up

    def anticipate(self, loader: Loader) -> None:
        """Compiles for the tensors that PyTorch traced, so that no program has to wait for the one before it."""
        fakes = [node.meta.get("val") for node in self._graph.find_nodes(op="placeholder")]
        known = self._static and all(isinstance(x, torch.Tensor) and isinstance(x.storage_offset(), int) for x in fakes)
        if known and (key := tuple(map(_describe, fakes))) not in self._variants:
            self._variants[key] = self._specialise(fakes, loader)

    def _look_up(self, arguments: Sequence[Any]) -> Any:
        key = tuple(map(_describe, arguments))
        variant = self._variants.get(key)
        if variant is None:
            with Loader() as loader:
                variant = self._variants[key] = self._specialise(arguments, loader)
        if self._static:  # Dynamo's guards fix the sizes, and the program checks them again
            self.launch = variant
        return variant(arguments)

    def _specialise(self, arguments: Sequence[Any], loader: Loader) -> Launch:
        translation = translate(self._graph, arguments)
        if translation.refused:
            runner = Runner(torch.nn.Module(), self._graph, self._options, translation.refused)
            return lambda given: runner(list(given))
        device = self._device
        positions = [position for position, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
        plain = device.type != "cpu" and all(getattr(argument, "device", None) == device for argument in arguments)
        outputs = enumerate(translation.function.outputs)
        updated = {k: positions[output.into.node.attrs["position"]] for k, output in outputs if output.into is not None}
        program = compile_function(translation.function, self._target(), self._options.schedule, lazy=True)

        def tensors(given: Sequence[Any]) -> Sequence[Any]:
            return [_aligned(given[k]).to(device) for k in positions]

        if self._options.tune and device.type != "meta":
            from flydsl.runtime.tuner import tune

            seconds = None if self._options.tune is True else self._options.tune
            program = tune(program, tensors(arguments), seconds, like=device)
        loader.start(program, device)

        def launch(given: Sequence[Any]) -> Any:
            if report.recording:
                report.note_program(program)
            if plain:
                return program.run(given, like=device)
            results = program.run(tensors(given), like=device)
            for result, position in updated.items():
                if results[result] is not given[position]:
                    results[result] = given[position].detach().copy_(results[result])
            return results

        def describe_only(given: Sequence[Any]) -> Any:
            report.note_program(program)
            return [_meta_output(output) for output in translation.function.outputs]

        return describe_only if device.type == "meta" else launch

    def _target(self) -> Target:
        probes = [] if self._device.type == "meta" else [torch.empty(1, device=self._device)]
        return self._options.target or target_for(probes)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Weights that are mapped from a file, as safetensors are, can start at any byte."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def _meta_output(output: Output) -> torch.Tensor:
    dtype = getattr(torch, output.value.dtype.name)
    strides = output.strides if output.into is None else output.into.node.attrs["strides"]
    return torch.empty_strided(output.value.shape, strides, dtype=dtype, device="meta")
