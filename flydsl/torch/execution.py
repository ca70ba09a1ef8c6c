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
from flydsl.torch import report
from flydsl.torch.options import Options
from flydsl.torch.partition import Partition, tensors_of
from flydsl.torch.translate import translate


class Runner:
    def __init__(
        self, root: torch.nn.Module, graph: fx.Graph, options: Options, refused: Mapping[fx.Node, str] = {}
    ) -> None:
        partition = Partition(graph, refused)
        self._options = options
        self._fallbacks = partition.fallbacks
        self._announced = not self._fallbacks
        self._forward = fx.GraphModule(root, partition.build(self._compile_run)).forward

    def run(self, *arguments: Any) -> Any:
        if not self._announced:
            self._announce()
        if report.recording:
            report.note_fallbacks(self._fallbacks)
        return self._forward(*arguments)

    def _compile_run(self, run: fx.Graph) -> Callable[..., Any]:
        segment = Segment(run, self._options)

        def flydsl_program(*arguments: Any) -> Any:  # FX calls plain functions only
            return segment.run(arguments)

        return flydsl_program

    def _announce(self) -> None:
        """Waits for the first call: an error raised while compiling would reach the user wrapped in Dynamo's own."""
        if not self._options.fallback:
            raise report.FallbackError(self._fallbacks)
        self._announced = True
        file, line = self._fallbacks[0].location or user_location() or (__file__, 0)
        listing = report.format_fallbacks(self._fallbacks)
        warnings.warn_explicit(f"flydsl leaves these to PyTorch:\n{listing}", report.FallbackWarning, file, line)


class Segment:
    """A run of operators, compiled for each set of concrete sizes and strides that it meets."""

    def __init__(self, graph: fx.Graph, options: Options) -> None:
        self._graph = graph
        self._options = options
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._device = tensors_of(graph.output_node().args[0][0])[0].device
        self._tensors = [position for position, node in enumerate(inputs) if tensors_of(node)]
        self._numbers = [position for position, node in enumerate(inputs) if not tensors_of(node)]
        self._variants: dict[Hashable, Callable[..., Any]] = {}

    def run(self, arguments: Sequence[Any]) -> Any:
        layouts = [(arguments[k].shape, arguments[k].stride()) for k in self._tensors]
        key = (*layouts, *[repr(arguments[k]) for k in self._numbers])
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = self._specialise(arguments)
        return variant(*arguments)

    def _specialise(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        translation = translate(self._graph, arguments)
        if translation.refused:
            return Runner(torch.nn.Module(), self._graph, self._options, translation.refused).run
        device, positions = self._device, self._tensors
        moved = any(arguments[k].device != device for k in positions)
        program = compile_function(translation.function, self._target(), self._options.schedule, lazy=True)

        def launch(*given: Any) -> Any:
            if report.recording:
                report.note_program(program)
            return program.run([given[k].to(device) if moved else given[k] for k in positions], like=device)

        def describe_only(*given: Any) -> Any:
            report.note_program(program)
            return [_meta_output(output) for output in translation.function.outputs]

        return describe_only if device.type == "meta" else launch

    def _target(self) -> Target:
        probes = [] if self._device.type == "meta" else [torch.empty(1, device=self._device)]
        return self._options.target or target_for(probes)


def _meta_output(output: Output) -> torch.Tensor:
    dtype = getattr(torch, output.value.dtype.name)
    return torch.empty_strided(output.value.shape, output.strides, dtype=dtype, device="meta")
