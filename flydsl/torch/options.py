"""What `torch.compile(..., options={...})` can say."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.tracing.builder import Schedule
from flydsl.targets import Target, get_target

_MODES = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    fallback_random: bool = False
    cuda_graphs: bool = False
    tune: bool | float = False
    target: Target | None = None
    schedule: Schedule | None = None
    early_gradients: bool = False


def parse_options(options: Mapping[str, Any] | None, mode: str | None) -> Options:
    if (mode or "default") not in _MODES:
        raise ArgumentError(f"mode: expected one of {', '.join(map(repr, _MODES))}, got {mode!r}")
    given: dict[str, Any] = {**_MODES[mode or "default"], **(options or {})}
    known = [field.name for field in fields(Options)]
    for name in given:
        if name not in known:
            raise ArgumentError(f"options: {name!r} is not an option of flydsl; use {', '.join(known)}")
    for name in ("fallback", "fallback_random", "cuda_graphs", "early_gradients"):
        if not isinstance(given.get(name, True), bool):
            raise ArgumentError(f"options[{name!r}]: expected True or False, got {given[name]!r}")
    tune = given.get("tune", False)
    if not isinstance(tune, bool) and not (isinstance(tune, int | float) and 0 < tune < math.inf):
        raise ArgumentError(f"options['tune']: expected True, False or a positive number of seconds, got {tune!r}")
    if given.get("schedule") is not None and not callable(given["schedule"]):
        raise ArgumentError(f"options['schedule']: expected a function, got {given['schedule']!r}")
    if given.get("target") is not None:
        given["target"] = get_target(given["target"], "options['target']")
    return Options(**given)
