"""Chooses the fastest of several configurations of a `@flyc.jit` function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flydsl.runtime.tuning.autotuner import Autotuner

__all__ = ["Config", "autotune", "do_bench"]

Hook = Callable[[dict[str, Any]], None]  # called with the arguments by name, the configuration's included


class Config:
    """Keyword arguments for the function. `num_warps` is passed if it has that parameter; `waves_per_eu` is a hint."""

    def __init__(
        self,
        *,
        num_warps: int | None = None,
        waves_per_eu: int | None = None,
        pre_hook: Hook | None = None,
        **kwargs: Any,
    ) -> None:
        self.kwargs = kwargs
        self.num_warps = num_warps
        self.waves_per_eu = waves_per_eu
        self.pre_hook = pre_hook

    def __repr__(self) -> str:
        options = {"num_warps": self.num_warps, "waves_per_eu": self.waves_per_eu}
        fields = self.kwargs | {name: value for name, value in options.items() if value is not None}
        return f"Config({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


@dataclass(frozen=True)
class Options:
    configs: Sequence[Config] | Callable[..., Sequence[Config]]
    key: tuple[str, ...]
    warmup: int
    rep: int
    prune_configs_by: Any
    reset_to_zero: tuple[str, ...]
    restore_value: tuple[str, ...]
    pre_hook: Hook | None
    post_hook: Hook | None
    do_bench: Callable[..., float] | None
    default: Config | Callable[..., Config] | None


def autotune(
    configs: Sequence[Config] | Callable[..., Sequence[Config]],
    key: Sequence[str] | None = None,
    warmup: int = 5,
    rep: int = 25,
    prune_configs_by: Callable[..., Sequence[Config]] | Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Hook | None = None,
    post_hook: Hook | None = None,
    do_bench: Callable[..., float] | None = None,
    default: Config | Callable[..., Config] | None = None,
    artifact_name: str | None = None,
) -> Callable[[Any], Autotuner]:
    """Times each of `configs` on the GPU at the first call with a new key, and then calls with the fastest.

    The key is the values of the parameters named in `key`, and the shapes and dtypes of the arrays. Each trial runs
    the function `warmup + rep` times, so name in `restore_value` the arrays that it updates, and in `reset_to_zero`
    those that it adds into (each trial run finds them zeroed). The call itself gets both kinds as they were passed.

    With no GPU and no `do_bench(launch, warmup=, rep=)`, nothing is timed: the call uses
    `default`, or else the first configuration, and warns that it did.

    The winner is kept in the disk cache, under the function's own name, so `artifact_name` changes nothing.
    """
    from flydsl.runtime.tuning.autotuner import Autotuner

    names = [
        (given,) if isinstance(given, str) else tuple(given or ()) for given in (key, reset_to_zero, restore_value)
    ]
    hooks = (pre_hook, post_hook)
    options = Options(configs, names[0], warmup, rep, prune_configs_by, names[1], names[2], *hooks, do_bench, default)
    return lambda function: Autotuner(function, options)


def do_bench(fn: Callable[[], object], warmup: int = 5, rep: int = 25, quantiles: Sequence[float] | None = None) -> Any:
    """The median milliseconds of `fn` on the default GPU, or else a list of those `quantiles`."""
    from flydsl.runtime.tuning.autotuner import time_calls

    return time_calls(fn, warmup, rep, quantiles)
