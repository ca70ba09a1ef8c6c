"""From a step's Python text to its launcher, through the memory and disk caches."""

from __future__ import annotations

import dataclasses
import functools
import linecache
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from flydsl import dtypes
from flydsl.abi import ArgumentSpec, ScalarSpec, StreamSpec, TensorSpec
from flydsl.backend.codegen import registry
from flydsl.errors import CompileError, FlyError
from flydsl.runtime import cache, dump, placement
from flydsl.runtime.arrays.description import span
from flydsl.runtime.launch.adapters import beyond_4gib
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.program import workers
from flydsl.sizes import upper_bound
from flydsl.targets import Target

if TYPE_CHECKING:
    from flydsl.lower.steps import Step
    from flydsl.schedule.ir.buffers import Buffer


def launcher_for(step: Step, target: Target) -> Launcher:
    specs: tuple[ArgumentSpec, ...] = (ScalarSpec(dtypes.int64),) * len(step.sizes)
    specs += tuple(map(_spec, (*step.reads, *step.writes)))
    if step.captured or dump.wanted():  # the text does not say what captured functions do; binaries are still cached
        try:
            return _trace(step.source, specs, target, step.captured)
        except FlyError as error:
            if error.location and error.location.file.startswith("<generated"):
                error.location = step.origins.get(step.name, error.location)
            raise
    largest = tuple(map(upper_bound, step.sizes))
    return _cached(step.source, specs, largest, target, type(registry.get_backend(arch=target.name)))


def _spec(buffer: Buffer) -> TensorSpec:
    largest = buffer.largest  # a kernel takes only the address of a dynamic buffer
    shape, strides = largest.shape, largest.strides
    return TensorSpec(
        buffer.dtype, shape, strides, buffer.alignment, beyond_4gib(span(buffer.dtype, shape, strides)[1])
    )


@functools.lru_cache(maxsize=512)
def _cached(
    source: str, specs: tuple[ArgumentSpec, ...], sizes: tuple[int, ...], target: Target, backend: type
) -> Launcher:
    make = functools.partial(_made, source, specs, sizes, target)
    if (batch := workers.current_batch()) is None or cache.has("launchers", _key(source, specs, target)):
        return make()
    binaries = backend in registry.BUILT_IN.values() and bool(batch.binaries or placement.matching_gpu(target))
    return batch.put_off(make, functools.partial(_with_binaries, make) if binaries else make)


def _key(source: str, specs: tuple[ArgumentSpec, ...], target: Target) -> str:
    return cache.digest(source, specs, dataclasses.astuple(target))


def _made(source: str, specs: tuple[ArgumentSpec, ...], sizes: tuple[int, ...], target: Target) -> Launcher:
    key = _key(source, specs, target)
    if (launcher := cache.load("launchers", key, lambda entry: _stored(entry, specs, sizes, target))) is not None:
        register_source(source)
        return launcher
    launcher = _trace(source, specs, target, {})
    if not any(kernel.ir.libraries for kernel in launcher.kernels):  # post-load processors are live functions
        cache.store("launchers", key, launcher.to_json())
    return launcher


def _with_binaries(make: Callable[[], Launcher]) -> None:
    make().compile()


def _stored(entry: dict[str, Any], specs: tuple[ArgumentSpec, ...], sizes: tuple[int, ...], target: Target) -> Launcher:
    launcher = Launcher.from_json(entry, target)
    launcher.check_ends(sizes)
    if len(launcher.host["arguments"]) <= len(specs):
        raise ValueError("it takes too few arguments")
    return launcher


def register_source(source: str) -> str:
    """Gives the text a file name under which tracebacks, `inspect` and fault reports find its lines."""
    file = f"<generated {cache.digest(source)[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return file


def _trace(source: str, specs: tuple[ArgumentSpec, ...], target: Target, captured: Mapping[str, object]) -> Launcher:
    from flydsl.dsl.launcher import trace

    scope: dict[str, Any] = {"__name__": "generated", **captured}
    exec(compile(source, register_source(source), "exec", dont_inherit=True), scope)
    if "launch" not in scope:
        raise CompileError("a step's source must define the jit function `launch`")
    return Launcher.from_ir(trace(scope["launch"], (*specs, StreamSpec()), target), source)
