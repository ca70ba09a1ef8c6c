"""Runs an ATen graph: compiled programs, with PyTorch's operators between them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from flydsl.errors import user_location
from flydsl.graph.ir.core import Function, Output
from flydsl.runtime.arrays.description import target_for
from flydsl.runtime.program.executable import MAX_PREPARED
from flydsl.runtime.program.program import Program
from flydsl.sizes import at
from flydsl.targets import Target
from flydsl.torch import report
from flydsl.torch.options import Options
from flydsl.torch.passes.host_scalars import on_device
from flydsl.torch.run.loading import Loader
from flydsl.torch.run.overlap import settled_inputs
from flydsl.torch.translate import pieces
from flydsl.torch.translate.dynamic import Symbols
from flydsl.torch.translate.graphs import translate
from flydsl.torch.translate.nodes import is_static, tensors_of
from flydsl.torch.translate.partition import Partition
from flydsl.torch.warm.programs import compile_function, compile_tuned

Settled = frozenset[int] | None  # see `overlap`; None unless the run directly follows another
Launch = Callable[[Sequence[Any], Settled], Any]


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
        self._segments: dict[Callable[..., Any], Segment] = {}
        self._shared: dict[Hashable, Compiled] = {}
        outer = partition.build(self._compile_run)
        for call, settled in settled_inputs(graph, outer, {call: each.graph for call, each in self._segments.items()}):
            self._segments[call].settled = settled
        self._forward = fx.GraphModule(root, outer).forward

    def __call__(self, arguments: list[Any]) -> Any:
        if not self._prepared:
            self._prepare()
        if report.recording:
            report.note_fallbacks(self._fallbacks)
        return self._forward(arguments)

    def _compile_run(self, run: fx.Graph) -> Callable[..., Any]:
        common, symbols = (run, self._options, self._shared.setdefault(pieces.signature(run), Compiled())), Symbols(run)
        segment = DynamicSegment(*common, symbols) if symbols.are_given else Segment(*common)

        def flydsl_program(*arguments: Any) -> Any:  # FX calls plain functions only
            return segment.launch(arguments, segment.settled)

        self._segments[flydsl_program] = segment
        return flydsl_program

    def _prepare(self) -> None:
        """Waits for the first call: an error raised while compiling would reach the user wrapped in Dynamo's own."""
        if self._fallbacks:
            self._announce()
        if len(self._segments) > 1 and not self._options.tune:
            with Loader() as loader:
                for segment in self._segments.values():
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


@dataclass
class Compiled:
    """What the runs that compute the same function share."""

    launches: dict[Hashable, Launch] = field(default_factory=dict)
    programs: dict[Hashable, list[Program]] = field(default_factory=dict)  # of a symbolic run, by its constants
    refused: Launch | None = None  # of a symbolic run, once it has had to leave operators to PyTorch


class Segment:
    """A run of operators, compiled for each set of concrete sizes and strides that it meets."""

    def __init__(self, graph: fx.Graph, options: Options, compiled: Compiled) -> None:
        self.graph = graph
        self._options = options
        self._compiled = compiled
        self._device = tensors_of(graph.output_node().args[0][0])[0].device
        self._static = all(map(is_static, graph.find_nodes(op="placeholder")))
        self.launch: Launch = self._look_up
        self.settled: Settled = None

    def anticipate(self, loader: Loader) -> None:
        """Compiles for the tensors that PyTorch traced, so that no program has to wait for the one before it."""
        fakes = [node.meta.get("val") for node in self.graph.find_nodes(op="placeholder")]
        known = self._static and all(isinstance(x, torch.Tensor) and isinstance(x.storage_offset(), int) for x in fakes)
        if known and (key := tuple(map(_describe, fakes))) not in self._compiled.launches:
            self._compiled.launches[key] = self._specialise(fakes, loader)

    def _look_up(self, arguments: Sequence[Any], settled: Settled) -> Any:
        key = tuple(map(_describe, arguments))
        launch = self._compiled.launches.get(key)
        if launch is None:
            with Loader() as loader:
                launch = self._compiled.launches[key] = self._specialise(arguments, loader)
        if self._static:  # Dynamo's guards fix the sizes, and the program checks them again
            self.launch = launch
        return launch(arguments, settled)

    def _specialise(self, arguments: Sequence[Any], loader: Loader) -> Launch:
        translation = translate(self.graph, arguments)
        if translation.refused:
            return self._around(translation.refused)
        return self._launcher(self._compile(translation.function, arguments, loader), arguments)

    def _around(self, refused: Mapping[fx.Node, str]) -> Launch:
        runner = Runner(torch.nn.Module(), self.graph, self._options, refused)
        return lambda given, _: runner(list(given))

    def _compile(self, function: Function, arguments: Sequence[Any], loader: Loader) -> Program:
        device = self._device
        if self._options.tune and device.type != "meta":
            tensors = [_aligned(x).to(device) for x in arguments if isinstance(x, torch.Tensor)]
            program = compile_tuned(function, self._target(), self._options, tensors, device)
        else:
            program = compile_function(function, self._target(), self._options.schedule, lazy=True)
        loader.start(program, device)
        return program

    def _launcher(self, program: Program, arguments: Sequence[Any], sizes: Mapping[str, int] = {}) -> Launch:
        device = self._device
        positions = [position for position, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
        plain = device.type != "cpu" and all(getattr(argument, "device", None) == device for argument in arguments)
        outputs = enumerate(program.function.outputs)
        updated = {k: positions[output.into.node.attrs["position"]] for k, output in outputs if output.into is not None}
        early = program.early_inputs

        def launch(given: Sequence[Any], settled: Settled) -> Any:
            if report.recording:
                report.note_program(program)
            if plain:
                return program.run(given, device, settled is not None and early <= settled)
            follows = device.type == "cpu" and settled is not None and early <= settled  # for the sanitizer to check
            results = program.run([on_device(_aligned(given[k]), device) for k in positions], device, follows)
            for result, position in updated.items():
                if results[result] is not given[position]:
                    results[result] = given[position].detach().copy_(results[result])
            return results

        def describe_only(given: Sequence[Any], settled: Settled) -> Any:
            report.note_program(program)
            return [_meta_output(output, sizes) for output in program.function.outputs]

        return describe_only if device.type == "meta" else launch

    def _target(self) -> Target:
        probes = [] if self._device.type == "meta" else [torch.empty(1, device=self._device)]
        return self._options.target or target_for(probes)


class DynamicSegment(Segment):
    """A run whose sizes follow from the numbers among its arguments. Each of its programs takes a range of them."""

    def __init__(self, graph: fx.Graph, options: Options, compiled: Compiled, symbols: Symbols) -> None:
        super().__init__(graph, options, compiled)
        self._symbols = symbols

    def _look_up(self, arguments: Sequence[Any], settled: Settled) -> Any:
        launches, key = self._compiled.launches, self._symbols.key(arguments)
        launch = launches.get(key)
        if launch is None:
            if len(launches) >= MAX_PREPARED:
                launches.clear()
            with Loader() as loader:
                launch = launches[key] = self._specialise(arguments, loader)
        return launch(arguments, settled)

    def _specialise(self, arguments: Sequence[Any], loader: Loader) -> Launch:
        symbols, compiled = self._symbols, self._compiled
        specs, carriers = symbols.specs(arguments), symbols.carriers(arguments, self._device)
        positions = [position for position, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]

        def inputs(given: Sequence[Any]) -> list[Any]:
            return [given[k] for k in positions] + carriers

        programs = compiled.programs.setdefault(symbols.constants(arguments), [])
        program = next((program for program in programs if program.is_meant_for(specs)), None)
        if program is None:
            if compiled.refused is None and (translation := symbols.translate(arguments)).refused:
                compiled.refused = self._around(translation.refused)
            if compiled.refused is not None:
                return compiled.refused
            program = self._compile(translation.function, inputs(arguments), loader)
            programs.append(program)
        sizes: Any = program.signature.solve(specs) if program.signature else {}
        launch = self._launcher(program, inputs(arguments), sizes)
        return lambda given, settled: launch(inputs(given), settled)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Weights that are mapped from a file, as safetensors are, can start at any byte."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def _meta_output(output: Output, sizes: Mapping[str, int]) -> torch.Tensor:
    dtype = getattr(torch, output.value.dtype.name)
    strides: Any = output.strides if output.into is None else output.into.node.attrs["strides"]
    return torch.empty_strided(at(output.value.shape, sizes), at(strides, sizes), dtype=dtype, device="meta")
