"""Notices when something that a trace read as a constant is no longer the same."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_MISSING = object()
_LIBRARIES = frozenset({"flydsl", "numpy", "ml_dtypes", "torch", "sympy", "mlir", "_pytest", *sys.stdlib_module_names})
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range)
MAX_VALUES = 20_000  # past this many, objects are told apart by identity alone
MAX_ARRAY_BYTES = 1 << 20  # and so are larger arrays


def _in_library(module: object) -> bool:
    if not isinstance(module, str) or (top := module.partition(".")[0]) not in _LIBRARIES:
        return False
    if top not in sys.stdlib_module_names:
        return not module.startswith("flydsl.kernels")
    file = getattr(sys.modules.get(top), "__file__", None)  # a user's module may be called `test` or `code` too
    return top in sys.modules and (file is None or file.startswith(_STANDARD_LIBRARY))


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` and the functions inside it read, and the attributes."""
    attributes = set(code.co_names)
    read = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_read, inner_attributes = _names(constant)
            read |= inner_read
            attributes |= inner_attributes
        elif isinstance(constant, str) and constant.isidentifier():  # for getattr
            attributes.add(constant)
    return frozenset(read), frozenset(attributes)


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same_items(now: Any, then: tuple[Any, ...]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


class Guards:
    """A snapshot of all that `roots` reach through globals, closures, defaults, helpers, containers and attributes.

    Take it after tracing, so that what the trace itself changes (a counter, a memo) does not count as a change.
    With `beyond`, it holds only what these roots add to that snapshot.
    """

    def __init__(self, *roots: Any, beyond: Guards | None = None) -> None:
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._code: list[tuple[types.FunctionType, Any, Any]] = []
        self._checks: list[Callable[[], bool]] = []
        self._named: set[tuple[int, str]] = set(beyond._named) if beyond else set()
        self._namespaces: list[Mapping[str, Any]] = list(beyond._namespaces) if beyond else []
        self._attributes: set[str] = set(beyond._attributes) if beyond else {"__call__", "__init__"}
        self._seen: dict[int, Any] = dict(beyond._seen) if beyond else {}
        seen = self._seen
        pending = list(roots)
        while pending:
            while pending and len(seen) < MAX_VALUES:
                value = pending.pop()
                if type(value) not in _ATOMS and id(value) not in seen:
                    seen[id(value)] = value
                    pending.extend(self._watch(value))
            # An object can be passed from one helper to another, so any name that any of them mentions counts.
            pending = [
                value
                for namespace in self._namespaces
                for name in list(namespace)
                if name in self._attributes or _is_operator(name, namespace[name])
                for value in self._watch_name(namespace, name)
            ]

    def hold(self) -> bool:
        for namespace, name, value in self._entries:
            if namespace.get(name, _MISSING) is not value:
                return False
        for function, code, defaults in self._code:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return False
        return not self._checks or all(check() for check in self._checks)

    def _watch_name(self, namespace: Mapping[str, Any], name: str) -> Iterator[Any]:
        if (id(namespace), name) not in self._named:
            self._named.add((id(namespace), name))
            value = namespace.get(name, _MISSING)
            self._entries.append((namespace, name, value))
            yield value

    def _watch(self, value: Any) -> Iterator[Any]:
        """Records what can change in `value`, and yields what it leads to."""
        if isinstance(value, types.FunctionType):
            yield from self._watch_function(value)
        elif isinstance(value, types.ModuleType):
            if not _in_library(value.__name__):
                self._namespaces.append(vars(value))
        elif isinstance(value, type):
            if not _in_library(value.__module__):
                self._watch_attributes(value)
                yield from value.__bases__
        elif isinstance(value, tuple | frozenset):
            yield from value
            yield type(value)
        elif isinstance(value, list | set):
            items = tuple(value)
            self._checks.append(lambda: _same_items(value, items))
            yield from items
        elif isinstance(value, dict):
            keys, values = tuple(value), tuple(value.values())
            self._checks.append(lambda: _same_items(value, keys) and _same_items(value.values(), values))
            yield from values
        elif isinstance(value, np.ndarray):
            if value.nbytes <= MAX_ARRAY_BYTES:
                contents = value.tobytes()
                self._checks.append(lambda: value.tobytes() == contents)
        elif "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            with contextlib.suppress(RuntimeError):  # a tensor made in inference mode counts no versions
                state = (value._version, value.data_ptr())
                self._checks.append(lambda: (value._version, value.data_ptr()) == state)
        else:
            yield from self._watch_object(value)

    def _watch_attributes(self, value: Any) -> None:
        namespace, count = vars(value), len(vars(value))
        self._namespaces.append(namespace)
        self._attributes.update(getattr(value, "__dataclass_fields__", ()))  # a trace takes these apart by itself
        self._checks.append(lambda: len(namespace) == count)  # a new attribute may hide one of its class

    def _watch_function(self, function: types.FunctionType) -> Iterator[Any]:
        if _in_library(function.__globals__.get("__name__")):
            yield getattr(function, "__wrapped__", None)
            return
        read, attributes = _names(function.__code__)
        self._attributes |= attributes
        self._code.append((function, function.__code__, function.__defaults__))
        self._namespaces.append(vars(function))
        for name in read:
            yield from self._watch_name(function.__globals__, name)
        if cells := function.__closure__:
            contents = tuple(map(_cell_value, cells))
            self._checks.append(lambda: all(map(operator.is_, map(_cell_value, cells), contents)))
            yield from contents
        yield from (function.__defaults__, function.__kwdefaults__)

    def _watch_object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, types.SimpleNamespace) or _is_options(value):
            self._watch_attributes(value)
        elif _in_library(type(value).__module__):  # a decorated function leads to the user's own
            yield from (getattr(value, "__dict__", {}).get(name) for name in ("__wrapped__", "function"))
        else:
            yield type(value)
            if hasattr(value, "__dict__"):
                self._watch_attributes(value)
            if slots := _slots(type(value)):
                contents = tuple(getattr(value, name, _MISSING) for name in slots)
                self._checks.append(lambda: _same_items([getattr(value, name, _MISSING) for name in slots], contents))
                yield from contents


def _is_options(value: Any) -> bool:
    return "argparse" in sys.modules and isinstance(value, sys.modules["argparse"].Namespace)


def _is_operator(name: object, value: Any) -> bool:
    return isinstance(name, str) and name.startswith("__") and isinstance(value, types.FunctionType)


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
