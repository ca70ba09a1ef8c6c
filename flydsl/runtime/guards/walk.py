"""Follows all that a function can read. Whatever is not known to be watched or constant is a doubt."""

from __future__ import annotations

import argparse
import builtins
import collections
import ctypes
import functools
import importlib.util
import logging
import operator
import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from flydsl.runtime.guards.bytecode import Item, Path, reads_of
from flydsl.runtime.guards.libraries import IMPURE, Origin, is_model_config, origin_of, origin_of_module
from flydsl.runtime.guards.snapshot import MISSING, Snapshot, same_items

MAX_VALUES = 20_000
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, object)
_CONTAINERS = (tuple, frozenset, list, set, collections.deque, dict, types.MappingProxyType)
_REFLECTIVE = (getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller)
_PROBES = frozenset({"AttributeError", "getattr", "hasattr"})  # code that mentions one can read an absent attribute
_LAYOUT = frozenset({"device", "dtype", "itemsize", "ndim", "numel", "shape", "size", "stride"})
_READS_CONTENTS = frozenset({"array", "asarray", "bool", "cpu", "float", "int", "item", "numpy", "tolist"})
_READS_FILES = frozenset({"from_json_file", "from_pretrained", "get_config_dict"})
_MOST_TENSOR_BYTES = 1 << 16  # that are compared at each call
# A torch module keeps some attributes in tables, and shares these names of methods with tensors.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_LISTS = ("ModuleDict", "ModuleList", "Sequential")
_MODULE_NAMESAKES = frozenset({"__call__", "__init__", "apply", "compile", "float", "forward", "to", "type"})
# An object that exists already is made again only by code that mentions one of the second set.
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "__setstate__"})
_MAY_CONSTRUCT = _CONSTRUCTORS | {"__class__", "copy", "deepcopy", "replace", "type"}


def _from_torch(name: str) -> Any:
    """A class, or while torch is not loaded a tuple of none."""
    torch = sys.modules.get("torch")
    return operator.attrgetter(name)(torch) if torch else ()


def _is_torch(value: Any, name: str) -> bool:
    return isinstance(value, _from_torch(name))


def _is_own(value: Any) -> bool:
    return str(type(value).__module__).startswith("flydsl.") and origin_of(type(value)) is Origin.PURE


def _undecorated(member: Any) -> Any:
    """The function behind one of flydsl's decorators."""
    while _is_own(member) and hasattr(member, "__wrapped__"):
        member = member.__wrapped__
    return member


class Guards(Snapshot):
    """A snapshot of all that `roots` reach through globals, closures, defaults, imports, containers and attributes.

    Take it after tracing, so that what the trace itself changes (a counter, a memo) does not count as a change.
    With `beyond`, it holds only what these roots add to that snapshot.

    Where code spells out a path such as `self.config.eps`, only that path is watched. Any other object could reach any
    of the functions, so each of its attributes is watched whose name one of them mentions.
    """

    def __init__(self, *roots: Any, beyond: Guards | None = None) -> None:
        super().__init__()
        self._names: set[str] = set(beyond._names) if beyond else set()
        self._any_name: bool = beyond._any_name if beyond else False  # some code computes the name of an attribute
        self._namespaces: list[Mapping[str, Any]] = list(beyond._namespaces) if beyond else []
        self._suspects: list[tuple[frozenset[str], str]] = list(beyond._suspects) if beyond else []
        self._seen: dict[tuple[int, Any], Any] = dict(beyond._seen) if beyond else {}
        self._open: list[Mapping[str, Any]] = []  # the attributes of functions and modules, which may become more
        self._pending: list[tuple[Any, Path]] = []
        self._add(roots)
        while self._pending:
            while self._pending and len(self._seen) < MAX_VALUES:
                value, path = self._pending.pop()
                if type(value) not in _ATOMS and self._is_first(value, path):
                    self._step(value, path) if path else self._whole(value)
            if self._pending:
                self._distrust(f"more than {MAX_VALUES:,} objects")
                break
            for namespace in self._namespaces:
                wanted = [name for name, value in list(namespace.items()) if self._is_wanted(name, value)]
                self._add(self._entry(namespace, name) for name in wanted if self._is_first(namespace, ("entry", name)))
        for namespace in self._open if self._any_name or not _PROBES.isdisjoint(self._names) else ():
            self._count(namespace)
        for names, what in self._suspects:
            if self._any_name or not names.isdisjoint(self._names):
                self._distrust(what)

    def _add(self, values: Iterable[Any], paths: Iterable[Path] = ((),)) -> None:
        self._pending += [(value, path) for value in values for path in paths]

    def _is_first(self, value: Any, use: Any) -> bool:
        known = (id(value), use) in self._seen
        self._seen[id(value), use] = value
        return not known

    def _is_wanted(self, name: Any, value: Any) -> bool:
        if name in _CONSTRUCTORS and self._names.isdisjoint(_MAY_CONSTRUCT):
            return False
        if isinstance(name, str) and name.startswith("__") and name.endswith("__"):  # syntax calls these unnamed
            return isinstance(_undecorated(value), types.FunctionType | staticmethod | classmethod)
        return self._any_name or name in self._names

    def _distrust(self, what: Any) -> None:
        name = what if isinstance(what, str) else getattr(what, "__qualname__", None)
        self.doubt = self.doubt or name or f"a {type(what).__module__}.{type(what).__qualname__}"

    # Paths

    def _step(self, value: Any, path: Path) -> None:
        step, rest = path[0], path[1:]
        if isinstance(step, Item):
            self._add(*self._item(value, step.key, rest))
        elif isinstance(value, types.ModuleType):
            self._module_attribute(value, step, rest)
        elif step in _LAYOUT and (isinstance(value, np.ndarray) or _is_torch(value, "Tensor")):
            self._equal(lambda: found() if callable(found := getattr(value, step, None)) else found)
        elif is_model_config(value):
            self._config_attribute(value, step, rest)
        elif self._has_plain_attributes(value) and step not in ("__dict__", "__class__"):
            self._object_attribute(value, step, rest)
        else:
            self._any_name |= step == "__dict__"
            self._add([value])

    def _item(self, value: Any, key: Any, rest: Path) -> tuple[list[Any], list[Path]]:
        if type(value) in (dict, collections.OrderedDict):
            return [self._entry(value, key)], [rest]
        if type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
            item, least = value[key], max(key + 1, -key)
            if type(value) is list and self._is_new(value, key):
                self._checks.append(lambda: len(value) >= least and value[key] is item)
            return [item], [rest]
        if any(type(value) is _from_torch(f"nn.{name}") for name in _MODULE_LISTS) and str(key) in value._modules:
            return [self._entry(self._attribute(value, "_modules"), str(key))], [rest]
        return [value], [()]

    def _module_attribute(self, module: types.ModuleType, name: str, rest: Path) -> None:
        if origin_of_module(module.__name__) is Origin.PURE:
            self._add([getattr(module, name, None)], [rest])
            return
        found = self._entry(vars(module), name)
        self._add([found], [rest]) if found is not MISSING else self._add([vars(module).get("__getattr__")])

    def _has_plain_attributes(self, value: Any) -> bool:
        if isinstance(value, type):
            return origin_of(value) is Origin.USER and type(value) is type
        special = isinstance(value, (*_CONTAINERS, np.ndarray)) or _is_torch(value, "Tensor") or value is os.environ
        return not special and (origin_of(type(value)) is not Origin.PURE or type(value) is types.SimpleNamespace)

    def _member(self, kind: type, name: str) -> Any:
        """A class's attribute, as it is stored."""
        for base in kind.__mro__:
            mutable = origin_of(base) is Origin.USER and not name.startswith("__")
            if (
                member := self._entry(self._vars(base), name) if mutable else vars(base).get(name, MISSING)
            ) is not MISSING:
                return member
        return MISSING

    def _vars(self, kind: type) -> Mapping[str, Any]:
        """`vars` gives a new view of a class each time."""
        view: Mapping[str, Any] = self._seen.setdefault((id(kind), "vars"), vars(kind))
        return view

    def _object_attribute(self, owner: Any, name: str, rest: Path) -> None:
        is_class = isinstance(owner, type)
        kind = owner if is_class else type(owner)
        member, stored = self._member(kind, name), MISSING
        if not is_class:
            if isinstance(hook := self._member(kind, "__getattribute__"), types.FunctionType):
                self._bound(hook, owner, ())
            if hasattr(owner, "__dict__"):
                stored = self._entry(self._attribute(owner, "__dict__"), name)
        if stored is not MISSING and not hasattr(type(member), "__set__"):
            self._add([stored], [rest])
        elif isinstance(member, classmethod):
            self._bound(member.__func__, kind, rest)
        elif is_class or (member is not MISSING and not hasattr(type(member), "__get__")):
            self._add([member], [rest])
        elif member is not MISSING:
            self._bound(member, owner, rest)
        elif _is_torch(owner, "nn.Module") and origin_of(self._member(kind, "__getattr__")) is not Origin.USER:
            self._add([self._entry(vars(owner).get(table, {}), name) for table in _MODULE_TABLES], [rest])
        elif (hook := self._member(kind, "__getattr__")) is not MISSING:
            self._bound(hook, owner, ())

    def _bound(self, member: Any, owner: Any, rest: Path) -> None:
        """A descriptor of the owner's class, such as a method."""
        getter = member.fget if isinstance(member, property) else _undecorated(member)
        if isinstance(member, types.MemberDescriptorType):
            self._add([self._attribute(owner, member.__name__)], [rest])
        elif (
            isinstance(getter, types.FunctionType) and origin_of(getter) is Origin.USER and getter.__code__.co_argcount
        ):
            self._function(getter)
            self._add([owner], reads_of(getter.__code__).variables.get(getter.__code__.co_varnames[0], ()))
        else:
            self._add([member] if isinstance(member, staticmethod) else [member, owner])

    # Values that may be used in any way

    def _whole(self, value: Any) -> None:
        if value is os.environ or value is os.getenv:
            variables = getattr(os.environ, "_data", os.environ)
            then = dict(variables)
            self._checks.append(lambda: variables == then)
        elif any(value is function for function in _REFLECTIVE):
            self._any_name = True
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._bound(value.__func__, value.__self__, ())
        elif isinstance(value, types.BuiltinFunctionType):
            self._builtin(value)
        elif isinstance(value, types.ModuleType):
            self._module(value)
        elif isinstance(value, type):
            self._class(value)
            self._add(self._member(value, name) for name in _CONSTRUCTORS if origin_of(value) is Origin.USER)
        elif isinstance(value, np.ndarray):
            self._array(value)
            self._add(value.flat if value.dtype == object else ())
        elif _is_torch(value, "Tensor"):
            self._tensor(value)
        elif is_model_config(value):
            self._config(value)
        elif isinstance(value, functools.partial):
            self._add([value.func, value.args, value.keywords])
        elif isinstance(value, functools.cached_property):
            self._add([value.func])
        elif isinstance(value, property | staticmethod | classmethod):
            self._add([value.fget if isinstance(value, property) else value.__func__])
        elif _is_own(value):  # a decorated function, or a record, leads to the user's own
            names = (*getattr(value, "__dataclass_fields__", ()), "__wrapped__", "function")
            self._add(getattr(value, "__dict__", {}).get(name) for name in names)
            self._container(value)
        else:
            self._container(value)
            self._object(value)

    def _function(self, function: types.FunctionType) -> None:
        if not self._is_first(function, "code"):
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if (origin := origin_of(function)) is Origin.OPAQUE:
            self._distrust(f"{function.__module__}.{function.__qualname__}")
        elif origin is Origin.PURE:  # it may hold the user's functions and data, beside its own machinery
            held = [getattr(function, "__wrapped__", None), *map(self._cell, cells.values())]
            self._add(each for each in held if callable(each) or origin_of(type(each)) is not Origin.OPAQUE)
        else:
            reads, scope = reads_of(function.__code__), function.__globals__
            self._names |= reads.attributes
            self._any_name |= "__dict__" in reads.attributes
            self._code.append((function, function.__code__, function.__defaults__))
            self._namespaces.append(vars(function))
            self._open.append(vars(function))
            self._add([function.__defaults__, function.__kwdefaults__])
            for name, paths in reads.globals.items():
                found = self._entry(scope, name)
                self._add([vars(builtins).get(name) if found is MISSING else found], paths)
            for name, cell in cells.items():
                self._add([self._cell(cell)], reads.variables.get(name, ()))
            for module, level, start, name in reads.imports:
                paths = {*reads.variables.get(name, ()), *reads.globals.get(name, ())}
                if (package := scope.get("__package__")) or not level:
                    imported = self._entry(sys.modules, importlib.util.resolve_name("." * level + module, package))
                    self._add([imported], [(*start, *path) for path in paths])

    def _builtin(self, function: Any) -> None:
        if function.__module__ is not None and origin_of(function) is not Origin.PURE:
            self._distrust(f"{function.__module__}.{function.__name__}")
        elif not isinstance(function.__self__, types.ModuleType):
            self._add([function.__self__])

    def _module(self, module: types.ModuleType) -> None:
        if origin_of_module(module.__name__) is not Origin.PURE:
            self._namespaces.append(vars(module))
            self._open.append(vars(module))
        elif impure := IMPURE.get(module.__name__):
            self._suspects.append((impure, f"the module {module.__name__}"))

    def _class(self, kind: type) -> None:
        if not self._is_first(kind, "class"):
            return
        if (origin := origin_of(kind)) is Origin.USER:
            self._all_of(self._vars(kind))
            self._names.update(getattr(kind, "__dataclass_fields__", ()))  # a trace takes these apart by itself
            for other in (*kind.__bases__, type(kind)):
                self._class(other)
        elif kind is _from_torch("nn.Module"):
            self._names.add("forward")
            methods = frozenset(name for name, member in vars(kind).items() if callable(member))
            self._suspects.append((methods - _MODULE_NAMESAKES, "a method of torch.nn.Module"))
        elif origin is Origin.OPAQUE and not issubclass(argparse.Namespace, kind):
            self._distrust(f"{kind.__module__}.{kind.__qualname__}")

    def _all_of(self, namespace: Mapping[str, Any]) -> None:
        self._namespaces.append(namespace)
        self._count(namespace)  # a new attribute may hide one of its class

    def _count(self, namespace: Mapping[str, Any]) -> None:
        count = len(namespace)
        self._checks.append(lambda: len(namespace) == count)

    def _config_attribute(self, config: Any, name: str, rest: Path) -> None:
        stored = config.attribute_map.get(name, name)
        if stored in vars(config) and not hasattr(getattr(type(config), stored, None), "__set__"):
            self._add([self._entry(self._attribute(config, "__dict__"), stored)], [rest])
        else:
            self._add([config])

    def _config(self, config: Any) -> None:
        """All of its data, and of its classes only the user's code."""
        self._add([self._attribute(config, "__dict__")])
        self._suspects.append((_READS_FILES, "a model's configuration file"))
        for kind in (kind for kind in type(config).__mro__[:-1] if self._is_first(kind, "data")):
            members, is_users = self._vars(kind), not kind.__module__.startswith("transformers.")
            names = [name for name, member in members.items() if is_users or not hasattr(type(member), "__get__")]
            self._add(self._entry(members, name) for name in names if name[:2] != "__")
            self._count(members)

    def _tensor(self, tensor: Any) -> None:
        """Its version misses writes through `.data`, through NumPy and by kernels."""
        torch = sys.modules["torch"]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            self._distrust(tensor)
        elif _small_contents(tensor) is not None:
            self._equal(lambda: (tensor.shape, tensor.dtype, _small_contents(tensor)))
        else:
            self._equal(lambda: (tensor.is_inference() or tensor._version, tensor.data_ptr(), tensor.shape))
            self._suspects.append((_READS_CONTENTS, f"the contents of a tensor on {tensor.device}"))

    def _container(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._add(value)
        elif isinstance(value, dict | types.MappingProxyType):
            keys, values = tuple(value), tuple(value.values())
            self._checks.append(lambda: same_items(value, keys) and same_items(value.values(), values))
            self._add([*keys, *values, getattr(value, "default_factory", None)])
        elif isinstance(value, _CONTAINERS):
            items = tuple(value)
            self._checks.append(lambda: same_items(value, items))
            self._add(items)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if origin_of(kind) is not Origin.PURE or kind is types.SimpleNamespace:
            self._class(kind)
            if hasattr(value, "__dict__"):
                self._all_of(self._attribute(value, "__dict__"))
            for table in _MODULE_TABLES if _is_torch(value, "nn.Module") else ():
                self._all_of(vars(value).get(table, {}))
            self._add(self._attribute(value, name) for name in _slots(kind))
        elif hasattr(kind, "__next__") or isinstance(value, memoryview):
            self._distrust(value)
        elif hasattr(value, "__wrapped__"):  # a cache, or a function of NumPy's
            self._add([value.__wrapped__])
        elif isinstance(value, (*_CONTAINERS, logging.Logger, logging.LoggerAdapter)):
            pass
        elif str(kind.__module__).split(".")[0] in ("collections", "functools", "numpy") and hasattr(value, "__dict__"):
            self._add([vars(value)] if not isinstance(value, np.ufunc | np.finfo) else [])
        elif kind.__hash__ is None or isinstance(value, type({}.values())):
            self._distrust(value) if not isinstance(value, slice) else self._add([value.start, value.stop, value.step])


def _small_contents(tensor: Any) -> bytes | None:
    is_quick = tensor.is_cpu and tensor.nbytes <= _MOST_TENSOR_BYTES and tensor.is_contiguous() and tensor.data_ptr()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if is_quick else None


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if origin_of(base) is Origin.USER for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
