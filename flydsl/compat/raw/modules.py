"""Imports `flydsl._mlir.x` as a view of `mlir.x`, with its builders adapted and a few of its names replaced."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from flydsl.compat.raw import builders, dialects, fly, rocdl

PACKAGE = "flydsl._mlir"

_REPLACED: dict[str, Mapping[str, Any]] = dialects.REPLACED | {"dialects.rocdl": rocdl.REPLACED}
_ADDED = {"dialects.fly": fly.OPERATIONS, "dialects.fly_rocdl": fly.ROCDL_TYPES}  # MLIR itself lacks these
_ADAPTERS = {"dialects.rocdl": rocdl.through_the_table, "extras.types": dialects.in_context}


class _View(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = self.__name__.removeprefix(f"{PACKAGE}.")
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        own = _ADDED.get(path) or _REPLACED.get(path, {})
        real = None if path in _ADDED else importlib.import_module(f"mlir.{path}")
        if name == "__all__":
            return [each for each in {*own, *(vars(real) if real else ())} if not each.startswith("_")]
        if name in own:
            value = own[name]
        elif hasattr(real, name) and not isinstance(value := getattr(real, name), ModuleType):
            value = _ADAPTERS.get(path, builders.adapted if path.startswith("dialects") else lambda same: same)(value)
        elif _exists(f"{path}.{name}"):
            value = importlib.import_module(f"{self.__name__}.{name}")
        else:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        setattr(self, name, value)
        return value


def _exists(path: str) -> bool:
    try:
        return path in _ADDED or importlib.util.find_spec(f"mlir.{path}") is not None
    except ModuleNotFoundError:  # its parent is no package
        return False


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.startswith(f"{PACKAGE}.") and _exists(name.removeprefix(f"{PACKAGE}.")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _View(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A view finds each name when it is first asked for."""


def install() -> list[str]:
    """Gives the `__path__` of `flydsl._mlir`, which is empty because no file holds its submodules."""
    sys.meta_path.append(_Importer())
    return []
