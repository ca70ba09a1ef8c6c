"""Families of plans that live in packages of their own, and are imported only for a graph that needs them.

`schedule.plans.NAME` has `plan_NAME(region, target, pins)`, `NAME_cost(region, target)` and
`pin_NAME(pins, region, stage, target)`, and `flydsl.lower.NAME` has `expand(module)`. The attention family also says
how its nodes enter a region, with `frames(value)` and `build(builder, value, at, guards)`.
"""

from __future__ import annotations

import importlib
from typing import Any

ATTENTION_OPS = ("attention", "attention_backward")


def hook(family: str, name: str, layer: str = "schedule.plans") -> Any:
    """One of a family's functions. `{}` in `name` stands for the family."""
    return getattr(importlib.import_module(f"flydsl.{layer}.{family}"), name.format(family))
