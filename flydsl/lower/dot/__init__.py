"""Prints the kernels of dots. Each engine has a module here, named like it, with a function `expand`."""

from __future__ import annotations

import importlib

from flydsl.lower.dot import grouped
from flydsl.lower.module import Module
from flydsl.schedule.plans.dot.engine import DotKernel


def expand(module: Module) -> str:
    if not isinstance(module.kernel, DotKernel):
        raise TypeError(f"a region with products needs a DotKernel, not a {type(module.kernel).__name__}")
    if module.kernel.region.family == "grouped":
        return grouped.expand(module, module.kernel)
    return importlib.import_module(f"{__name__}.{module.kernel.engine}").expand(module)
