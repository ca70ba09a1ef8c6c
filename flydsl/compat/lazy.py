"""Names that a public module finds only when asked, because they need MLIR loaded."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def names_from(module: str, *sources: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which looks in each source in turn: in its `__all__`, if it has one."""

    def find(name: str) -> Any:
        for source in map(importlib.import_module, () if name.startswith("__") else sources):
            if name in vars(source).get("__all__", (name,)) and hasattr(source, name):
                return getattr(source, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find
