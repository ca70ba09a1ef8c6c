"""The first level of the warm start: the ATen graphs of Dynamo's graph, and what AOTAutograd puts around them."""

from __future__ import annotations

import base64
import logging
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from flydsl.runtime import cache
from flydsl.torch import private
from flydsl.torch.options import Options
from flydsl.torch.run.replay import Phase
from flydsl.torch.warm import graphs
from flydsl.torch.warm.keys import Lines, Unkeyed, key_of, tensors_held_by

Build = Callable[[Phase, fx.GraphModule], Any]  # from an ATen graph to what runs it

MOST_VARIANTS = 8  # of one key; they differ in what tracing assumed about dynamic sizes
_log = logging.getLogger("flydsl")


def recall_or_trace(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, build: Build, trace: Callable[[Build], Any]
) -> Any:
    """`trace` runs AOTAutograd, with the function that it gets for a compiler."""
    if not cache.is_enabled() or not private.may_cache_tracing():
        return trace(build)
    try:
        entry = _Entry(module, inputs, options)
    except Unkeyed as reason:
        _note_unkeyed(reason)
        return trace(build)
    return entry.recall(build) or entry.trace(build, trace)


def _note_unkeyed(reason: Unkeyed) -> None:
    _log.info("AOTAutograd will trace this graph in each process: %s", reason)


class _Entry:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self._module, self._inputs, self._lines = module, inputs, Lines(module)
        self._key = key_of(module, inputs, options, self._lines)
        self._sizes = [x for x in inputs if isinstance(x, torch.SymInt)]
        self._others: list[Any] = []

    def recall(self, build: Build) -> Any:
        found = cache.load("graphs", self._key, self._read)
        if found is None:
            return None
        traced, modules = found
        _log.debug("found a traced graph in the disk cache")
        with private.metadata_of(traced):
            runners = [build(phase, module) for phase, module in modules]
        return private.wrap_as_traced(traced, runners, [x for _, x in tensors_held_by(self._module)], self._inputs)

    def _read(self, variants: list[Any]) -> tuple[Any, list[tuple[Phase, fx.GraphModule]]] | None:
        variant = next((each for each in variants if private.guards_hold(each["guards"], self._sizes)), None)
        self._others = [each for each in variants if each is not variant]
        if variant is None:
            return None
        try:
            traced, *modules = (
                graphs.from_bytes(base64.b64decode(part), self._lines, self._sizes) for part in variant["parts"]
            )
        except (pickle.UnpicklingError, EOFError, ImportError) as error:
            raise ValueError(error) from error
        return traced, modules

    def trace(self, build: Build, trace: Callable[[Build], Any]) -> Any:
        parts: list[bytes | None] = []

        def build_and_keep(phase: Phase, module: fx.GraphModule) -> Any:
            parts.append(self._bytes((phase, module)))  # first, since building changes the graph
            return private.as_cacheable(build(phase, module))

        with private.tracing_captured(self._module) as captured:
            compiled = trace(build_and_keep)
        for traced in captured:
            if all(whole := [self._bytes(traced), *parts]):
                encoded = [base64.b64encode(part).decode() for part in whole if part]
                variant = {"guards": private.guards_of(traced), "parts": encoded}
                cache.store("graphs", self._key, [variant, *self._others][:MOST_VARIANTS])
        return compiled

    def _bytes(self, item: Any) -> bytes | None:
        try:
            return graphs.to_bytes(item, self._lines, self._sizes)
        except Unkeyed as reason:
            _note_unkeyed(reason)
            return None
