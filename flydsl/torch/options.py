"""What `torch.compile(..., options={...})` can say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.builder import Schedule
from flydsl.targets import Target, get_target


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    target: Target | None = None
    schedule: Schedule | None = None


def parse_options(options: Mapping[str, Any] | None, mode: str | None) -> Options:
    if mode not in (None, "default"):
        raise ArgumentError(f"mode: the flydsl backend has only the default mode, not {mode!r}")
    given = dict(options or {})
    known = [field.name for field in fields(Options)]
    for name in given:
        if name not in known:
            raise ArgumentError(f"options: {name!r} is not an option of flydsl; use {', '.join(known)}")
    if not isinstance(given.get("fallback", True), bool):
        raise ArgumentError(f"options['fallback']: expected True or False, got {given['fallback']!r}")
    if given.get("schedule") is not None and not callable(given["schedule"]):
        raise ArgumentError(f"options['schedule']: expected a function, got {given['schedule']!r}")
    if given.get("target") is not None:
        given["target"] = get_target(given["target"], "options['target']")
    return Options(**given)
