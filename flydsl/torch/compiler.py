"""From Dynamo's graph, through AOTAutograd, to functional ATen operators."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from flydsl.torch.options import Options, parse_options
from flydsl.torch.passes import attention, floats
from flydsl.torch.passes.channels_last import keep_channels_last
from flydsl.torch.passes.decompositions import decompositions
from flydsl.torch.passes.heads import share_heads
from flydsl.torch.passes.masks import simplify_masks
from flydsl.torch.passes.padding import pad_products
from flydsl.torch.passes.plain_attention import recognise_attention
from flydsl.torch.passes.seeds import draw_seeds
from flydsl.torch.passes.value_checks import check_one_hot
from flydsl.torch.run import replay
from flydsl.torch.run.execution import Runner


def _split_passes(joint: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """Into the forward and the backward graph, which computes cheap values again rather than have them saved."""
    simplify_masks(joint.graph)
    share_heads(joint.graph)
    pad_products(joint.graph)
    keep_channels_last(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **kwargs)


def aot_arguments(options: Options) -> dict[str, Any]:
    """What AOTAutograd needs to compile one function. It rebuilds the outputs that alias inputs."""
    replayer = replay.Replayer()

    def compile_aten(phase: replay.Phase, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if phase == "inference":
            simplify_masks(module.graph)
            share_heads(module.graph)
            keep_channels_last(module.graph)
        if not options.fallback_random:
            draw_seeds(module.graph)
        runner = Runner(module, module.graph, options)
        return replayer.wrap(runner, module, phase) if options.cuda_graphs else runner

    return {
        "inference_compiler": functools.partial(compile_aten, "inference"),
        "fw_compiler": functools.partial(compile_aten, "forward"),
        "bw_compiler": functools.partial(compile_aten, "backward"),
        "partition_fn": _split_passes,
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
    compiler = aot_autograd(**aot_arguments(parse_options(options, mode)))
    with floats.steady_floats_fixed(module.graph), attention.as_one_operator():
        check_one_hot(module)
        attention.keep_layouts(module)
        recognise_attention(module)
        return compiler(module, example_inputs)


def _reset() -> None:
    floats.reset()
    replay.reset()


backend.reset = _reset  # type: ignore[attr-defined]  # for `torch.compiler.reset()`
