"""The second level of the warm start, which also serves graphs that have to be traced again."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flydsl.graph.ir.core import Function
from flydsl.graph.tracing.builder import Schedule
from flydsl.runtime.program import program, stored
from flydsl.targets import Target
from flydsl.torch.options import Options


def compile_function(function: Function, target: Target, schedule: Schedule | None, *, lazy: bool) -> program.Program:
    """A schedule is the user's code, and only running it tells what it does."""
    if schedule is not None or not lazy or torch.compiler.config.force_disable_caches:
        return program.compile_function(function, target, schedule, lazy=lazy)
    return stored.recall_or_compile(function, target, torch.compiler.config.cache_key_tag)


def compile_tuned(
    function: Function, target: Target, options: Options, tensors: Sequence[torch.Tensor], device: torch.device
) -> program.Program:
    def tuned(default: program.Program) -> program.Program:
        from flydsl.runtime.tuning.tuner import tune

        return tune(default, tensors, None if options.tune is True else options.tune, like=device)

    if options.schedule is not None or torch.compiler.config.force_disable_caches:
        return tuned(program.compile_function(function, target, options.schedule, lazy=True))
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return stored.recall_or_compile(function, target, (torch.compiler.config.cache_key_tag, options.tune, card), tuned)
