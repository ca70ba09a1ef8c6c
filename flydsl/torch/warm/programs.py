"""The second level of the warm start, which also serves graphs that have to be traced again."""

from __future__ import annotations

import torch

from flydsl.graph.ir.core import Function
from flydsl.graph.tracing.builder import Schedule
from flydsl.runtime.program import program, stored
from flydsl.targets import Target


def compile_function(function: Function, target: Target, schedule: Schedule | None, *, lazy: bool) -> program.Program:
    """A schedule is the user's code, and only running it tells what it does."""
    if schedule is not None or not lazy or torch.compiler.config.force_disable_caches:
        return program.compile_function(function, target, schedule, lazy=lazy)
    return stored.recall_or_compile(function, target, torch.compiler.config.cache_key_tag)
