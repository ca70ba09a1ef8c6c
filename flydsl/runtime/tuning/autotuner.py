"""What `flydsl.autotune` wraps a jit function in."""

from __future__ import annotations

import functools
import logging
import statistics
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from flydsl.autotune import Config, Options
from flydsl.backend.devices.device import Gpu
from flydsl.dsl.launcher import JitFunction
from flydsl.errors import ArgumentError, CompileError, DeviceError, TargetError, user_location
from flydsl.runtime import cache, environment, placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.arrays import memory
from flydsl.runtime.launch.adapters import PointerArgument, TensorArgument
from flydsl.runtime.launch.arguments import constant_key
from flydsl.runtime.launch.jit_call import caller_of, with_hints

_log = logging.getLogger("flydsl")


class Autotuner:
    """`best_config` is the last call's. `timings` holds the last search's milliseconds, and only measured ones."""

    def __init__(self, function: Any, options: Options) -> None:
        if not isinstance(function, JitFunction):
            raise ArgumentError(f"function: put @autotune above @flyc.jit; {function!r} is not a jit function")
        for argument in ("key", "reset_to_zero", "restore_value"):
            if unknown := set(getattr(options, argument)) - set(function.signature.parameters):
                raise ArgumentError(f"{argument}: {function.__name__} has no parameter {min(unknown)!r}")
        if options.rep < 1:
            raise ArgumentError(f"rep: at least one run must be timed, not {options.rep}")
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options
        self.best_config: Config | None = None
        self.timings: dict[Config, float] = {}
        self._winners: dict[Hashable, Config] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        named = self._named(args, kwargs)
        given = {name: _as_array(value, name) for name, value in named.items()}
        data = [array for array in given.values() if array is not None]
        layouts = tuple((array.name, array.dtype, array.shape) for array in data)
        keyed = [named.get(name) for name in self.options.key if given.get(name) is None]
        key = (environment.snapshot(), placement.home_of(data), layouts, constant_key(keyed))
        if key not in self._winners:
            gpu = None if environment.flag("COMPILE_ONLY") else placement.place(data, placement.choose_target(data)).gpu
            self._winners[key] = self._choose(args, kwargs, gpu, (layouts, keyed))
        config = self.best_config = self._winners[key]
        function, settings = self._configured(config, named)
        if config.pre_hook is not None:
            config.pre_hook(named | settings)
        function(*args, **kwargs, **settings)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(self.function.signature.bind_partial(*args, **kwargs).arguments)
        except TypeError as error:
            raise ArgumentError(f"{self.function.__name__}: {error}") from None

    def _configured(self, config: Config, named: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        settings = dict(config.kwargs)
        if config.num_warps is not None and "num_warps" in self.function.signature.parameters:
            settings["num_warps"] = config.num_warps
        if twice := settings.keys() & named.keys():
            raise ArgumentError(f"{min(twice)}: is chosen by autotune, so the call must not pass it")
        hints = {} if config.waves_per_eu is None else {"waves_per_eu": config.waves_per_eu}
        return with_hints(self.function, hints), settings

    def _candidates(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Config]:
        configs, prune = self.options.configs, self.options.prune_configs_by
        candidates = list(configs(*args, **kwargs) if callable(configs) else configs)
        if isinstance(prune, Mapping):
            prune = prune.get("early_config_prune")
        if prune is not None:
            candidates = list(prune(candidates, self._named(args, kwargs)))
        if not candidates or not all(isinstance(config, Config) for config in candidates):
            raise ArgumentError(f"configs: expected at least one flydsl.Config after pruning, got {candidates!r}")
        return candidates

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], gpu: Gpu | None, problem: object) -> Config:
        candidates, default = self._candidates(args, kwargs), self.options.default
        self.timings = {}
        if len(candidates) == 1:
            return candidates[0]
        if environment.flag("COMPILE_ONLY") or (gpu is None and self.options.do_bench is None):
            config = default(*args, **kwargs) if callable(default) else default or candidates[0]
            message = f"{self.function.__name__} was not tuned, since it does not run on a GPU; it uses {config}"
            warnings.warn_explicit(message, RuntimeWarning, *(user_location() or ("flydsl", 0)))
            return config
        if gpu is None or self.options.do_bench is not None:
            return self._search(candidates, args, kwargs)
        code = self.function.function.__code__
        key = cache.digest(gpu.name, code.co_filename, code.co_qualname, code.co_code, candidates, problem)
        index = cache.load("tuning", key, list(range(len(candidates))).index)
        if index is None:
            index = candidates.index(self._search(candidates, args, kwargs))
            cache.store("tuning", key, index)
        return candidates[index]

    def _search(self, candidates: list[Config], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        named, refusals = self._named(args, kwargs), []
        changed = dict.fromkeys((*self.options.restore_value, *self.options.reset_to_zero))
        restorers = [_saved(named[name], name) for name in changed if name in named]

        def restore() -> None:
            for restorer in restorers:
                restorer()

        try:
            for config in candidates:
                try:
                    self.timings[config] = self._time(config, args, kwargs, restore)
                except (TargetError, CompileError) as error:  # too much for this target, as some candidates are
                    refusals.append(f"{config}: {error}")
                    _log.info("autotune skips %s", refusals[-1])
        finally:
            restore()
        if not self.timings:
            raise TargetError(f"no configuration of {self.function.__name__} can run:\n" + "\n".join(refusals))
        return min(self.timings, key=self.timings.__getitem__)

    def _time(
        self, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any], restore: Callable[[], None]
    ) -> float:
        options, named = self.options, self._named(args, kwargs)
        function, settings = self._configured(config, named)
        caller = caller_of(function)
        arguments = caller.bind(caller.in_order(args, kwargs | settings))
        specialisation = caller.specialise(arguments)
        place = specialisation.place

        def trial(work: Callable[[], Any]) -> Any:
            restore()
            _zero(named, options.reset_to_zero)
            for hook in filter(None, (options.pre_hook, config.pre_hook)):
                hook(named | settings)
            result = work()
            if options.post_hook is not None:
                options.post_hook(named | settings)
            return result

        if options.do_bench is not None or place.gpu is None:
            bench: Any = options.do_bench
            return float(
                bench(lambda: trial(lambda: specialisation.run(arguments)), warmup=options.warmup, rep=options.rep)
            )
        stream = next(filter(None, arguments.streams), 0) or place.current_stream()
        with specialisation.ready(arguments, copy_back=False) as launch:
            measure = functools.partial(place.gpu.time, launch, stream)
            times = [trial(measure) for _ in range(options.warmup + options.rep)]
        return statistics.median(times[options.warmup :])


def time_calls(work: Callable[[], object], warmup: int, rep: int, quantiles: Sequence[float] | None) -> Any:
    if rep < 1:
        raise ArgumentError(f"rep: at least one run must be timed, not {rep}")
    place = placement.place([], placement.default_target())
    if place.gpu is None:
        raise DeviceError("do_bench needs a GPU; the simulator does not model time")
    times = [place.gpu.time(work, place.current_stream()) for _ in range(warmup + rep)][warmup:]
    return statistics.median(times) if quantiles is None else np.quantile(times, quantiles).tolist()


def _as_array(value: Any, name: str) -> arrays.Array | None:
    if isinstance(value, PointerArgument):
        return value.array(name)
    value = _unwrapped(value)
    return arrays.view(value, name) if arrays.is_array(value) and not isinstance(value, np.generic) else None


def _unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, TensorArgument) else value


def _write(array: arrays.Array, bits: Any) -> None:
    if not array.writable:
        raise ArgumentError(f"{array.name}: is read-only, so autotune cannot reset it")
    with memory.staged(placement.Place(array.gpu, None, int), [array], {0}) as (here,):
        here.bits()[...] = bits


def _zero(named: Mapping[str, Any], names: tuple[str, ...]) -> None:
    for name in filter(named.__contains__, names):
        array = arrays.view(_unwrapped(named[name]), name)
        if array.kind == "torch":
            array.owner.detach().zero_()
        else:
            _write(array, 0)


def _saved(value: Any, name: str) -> Callable[[], object]:
    """Returns what puts the array's present contents back."""
    array = arrays.view(_unwrapped(value), name)
    if array.kind == "torch":
        return functools.partial(array.owner.detach().copy_, array.owner.detach().clone())
    with memory.staged(placement.Place(array.gpu, None, int), [array], ()) as (here,):
        return functools.partial(_write, array, here.bits().copy())
