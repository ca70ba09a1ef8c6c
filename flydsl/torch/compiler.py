"""From Dynamo's graph, through AOTAutograd, to functional ATen operators."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from flydsl.torch import private
from flydsl.torch.native.inlining import inline_jit_functions
from flydsl.torch.options import Options, parse_options
from flydsl.torch.passes import attention, floats
from flydsl.torch.passes.bincount import count_into_known_bins
from flydsl.torch.passes.channels_last import keep_channels_last
from flydsl.torch.passes.checkpoints import translate_policies
from flydsl.torch.passes.circular_padding import concatenate_circular_padding
from flydsl.torch.passes.complex_numbers import split_complex_numbers
from flydsl.torch.passes.decompositions import decompositions, detach_as_alias
from flydsl.torch.passes.dot_chains import embed_chains
from flydsl.torch.passes.early_gradients import compute_gradients_early
from flydsl.torch.passes.flex_attention import embed_flex_attention
from flydsl.torch.passes.group_norm import normalise_by_channel
from flydsl.torch.passes.heads import share_heads
from flydsl.torch.passes.host_scalars import move_host_scalars, with_moved_inputs
from flydsl.torch.passes.loops import fuse_loops
from flydsl.torch.passes.masks import simplify_masks
from flydsl.torch.passes.mutations import mutate_in_place
from flydsl.torch.passes.padding import pad_products
from flydsl.torch.passes.permutations import gather_by_inverse_orders
from flydsl.torch.passes.regions import inline_regions
from flydsl.torch.passes.seeds import draw_seeds
from flydsl.torch.passes.strided_views import reshape_strided_views
from flydsl.torch.passes.upsampling import repeat_pixels
from flydsl.torch.passes.value_checks import check_one_hot
from flydsl.torch.run import replay
from flydsl.torch.run.execution import Runner
from flydsl.torch.run.subgraphs import compile_subgraphs
from flydsl.torch.warm.tracing import Build, recall_or_trace


def _prepare(module: torch.fx.GraphModule, options: Options) -> None:
    """For a graph that has both passes, or no backward one."""
    detach_as_alias(module.graph)
    inline_jit_functions(module.graph)
    if options.cuda_graphs:
        move_host_scalars(module)


def _split_passes(options: Options, joint: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Into the forward and the backward graph, which computes cheap values again rather than have them saved."""
    if not options.fallback_random:
        draw_seeds(joint.graph, only_checkpointed=True)
    _prepare(joint, options)
    simplify_masks(joint.graph)
    share_heads(joint.graph)
    gather_by_inverse_orders(joint.graph)
    pad_products(joint.graph)
    if options.early_gradients:
        compute_gradients_early(joint.graph)
    reshape_strided_views(joint.graph)
    keep_channels_last(joint.graph)
    return private.min_cut_partition(joint, inputs, **kwargs)


def _builder(options: Options) -> Build:
    """For the graphs of one function. What it does is done in each process; the passes before it are cached."""
    replayer = replay.Replayer()

    def compile_graph(module: torch.fx.GraphModule) -> Runner:
        split_complex_numbers(module.graph)
        count_into_known_bins(module.graph)
        if not options.fallback_random:
            draw_seeds(module.graph)
        fuse_loops(module)
        return Runner(compile_subgraphs(module, compile_subgraph), module.graph, options)

    def compile_subgraph(module: torch.fx.GraphModule) -> Runner:
        return compile_graph(torch.fx.GraphModule(module, copy.deepcopy(module.graph)))  # both passes may share it

    def build(phase: replay.Phase, module: torch.fx.GraphModule) -> Any:
        runner = compile_graph(module)
        return with_moved_inputs(replayer.wrap(runner, module, phase), module.graph) if options.cuda_graphs else runner

    return build


def aot_arguments(options: Options, build: Build | None = None) -> dict[str, Any]:
    """What AOTAutograd needs to compile one function. It rebuilds the outputs that alias inputs."""
    build = build or _builder(options)

    def compile_aten(phase: replay.Phase, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if phase == "inference":
            inline_regions(module)
            _prepare(module, options)
            simplify_masks(module.graph)
            share_heads(module.graph)
            gather_by_inverse_orders(module.graph)
            reshape_strided_views(module.graph)
            keep_channels_last(module.graph)
        elif phase == "backward":
            private.donate_nothing()
        mutate_in_place(module.graph)
        return build(phase, module)

    return {
        "inference_compiler": functools.partial(compile_aten, "inference"),
        "fw_compiler": functools.partial(compile_aten, "forward"),
        "bw_compiler": functools.partial(compile_aten, "backward"),
        "partition_fn": functools.partial(_split_passes, options),
        "decompositions": decompositions(own_random=not options.fallback_random),
        "keep_inference_input_mutations": True,
    }


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """What `torch.compile(fn, backend="flydsl")` calls."""
    chosen = parse_options(options, mode)
    with floats.steady_floats_fixed(module.graph):
        trace = functools.partial(_trace, module, example_inputs, chosen)
        return recall_or_trace(module, example_inputs, chosen, _builder(chosen), trace)


def _trace(module: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Options, build: Build) -> Any:
    compiler = private.aot_autograd(**aot_arguments(options, build))
    with attention.as_one_operator():
        translate_policies(module)
        check_one_hot(module)
        attention.keep_layouts(module)
        embed_flex_attention(module)
        embed_chains(module, own_random=not options.fallback_random)
        normalise_by_channel(module)
        repeat_pixels(module)
        concatenate_circular_padding(module)
        return compiler(module, example_inputs)


def _reset() -> None:
    floats.reset()
    replay.reset()


backend.reset = _reset  # type: ignore[attr-defined]  # for `torch.compiler.reset()`
