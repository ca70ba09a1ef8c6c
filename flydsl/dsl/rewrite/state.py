"""The Python state that the body of a run-time statement can change: variables, and the insides of what they name.

A body is traced once, whether or not it will run, so each place that it changes has to be put back and merged.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from flydsl.dsl.operand import Operand
from flydsl.dsl.rewrite.syntax import FLAG, PREFIX, RESULT
from flydsl.errors import TraceError, _is_user_file

ANY_KEY = ...  # in a path, a subscript that is not a literal
MISSING: Any = type("Missing", (), {"__repr__": lambda self: "unbound"})()
_DEEPEST_OBJECT = 3  # attributes of attributes are followed this far


class Slot:
    """One place that holds a value: a cell (with no key), an item of a list or dict, or an attribute."""

    def __init__(self, name: str, holder: Any, key: Any = None) -> None:
        self.name, self.holder, self.key = name, holder, key
        self.is_written = False  # the source shows a write to it
        self.is_live = True  # it may be read later
        self.is_optional = False  # only a closure might read it, so it is unbound if it cannot be merged
        self.is_shared = False  # a closure that the body can call does read it

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, MISSING)
        if isinstance(self.holder, list):
            return self.holder[self.key]
        try:
            return self.holder.cell_contents if self.key is None else getattr(self.holder, self.key)
        except (ValueError, AttributeError):
            return MISSING

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if isinstance(self.holder, dict | list):
            if value is MISSING:
                del self.holder[self.key]
            else:
                self.holder[self.key] = value
        elif value is MISSING:
            delattr(self.holder, self.key or "cell_contents")
        else:
            setattr(self.holder, self.key or "cell_contents", value)

    @property
    def looks_constant(self) -> bool:
        """Whether this is an attribute that none of its object's methods updates, by reading and then assigning it."""
        is_attribute = self.key is not None and not isinstance(self.holder, dict | list)
        return is_attribute and self.key not in _updated_attributes(self.holder.__class__)

    @property
    def is_flag(self) -> bool:
        return self.name.startswith(FLAG)

    @property
    def is_result(self) -> bool:
        return self.name == RESULT

    def __str__(self) -> str:
        return "the returned value" if self.is_result else f"`{self.name}`"


@functools.lru_cache(maxsize=4096)
def _nonlocal_writes(code: CodeType) -> frozenset[str]:
    if not code.co_freevars:
        return frozenset()
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "STORE_DEREF"}
    nested = [_nonlocal_writes(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(names.union(*nested) & set(code.co_freevars))


@functools.lru_cache(maxsize=1024)
def _updated_attributes(kind: type) -> frozenset[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = [inspect.unwrap(member) for member in members if callable(member)]
    updated = set()
    for function in (function for function in functions if isinstance(function, FunctionType)):
        read = set()
        for instruction in dis.get_instructions(function):
            if instruction.opname == "LOAD_ATTR":
                read.add(instruction.argval)
            elif instruction.opname == "STORE_ATTR" and instruction.argval in read:
                updated.add(instruction.argval)
    return frozenset(updated)


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: type) -> bool:
    """Whether instances hold a program's own changing state, unlike those of libraries and of the DSL itself."""
    if kind is SimpleNamespace:
        return True
    if issubclass(kind, type) or getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return False
    module = kind.__module__ or ""
    if module.startswith("flydsl."):
        return not module.startswith(("flydsl.dsl.", "flydsl.runtime.", "flydsl.compiler."))
    if module.partition(".")[0] in (*sys.stdlib_module_names, "mlir", "numpy", "sympy", "_pytest"):
        return False
    return _is_user_file(getattr(sys.modules.get(module), "__file__", None) or "")


def _keys(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return list(holder)
    if isinstance(holder, list | tuple):
        return list(range(len(holder)))
    declared = [name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ())]
    return [*getattr(holder, "__dict__", ()), *(n for n in declared if not n.startswith("__") and hasattr(holder, n))]


class Variables:
    """What the rewriter knows about one statement. The closure of `cells` holds every variable that it mentions."""

    def __init__(
        self,
        cells: FunctionType,
        assigned: tuple[str, ...],
        live: tuple[str, ...],
        captured: tuple[str, ...],
        paths: tuple[tuple[Any, ...], ...],
    ) -> None:
        self._function = cells
        self.assigned, self.live, self.captured, self.paths = assigned, live, captured, paths

    def slot(self, name: str) -> Slot:
        names, cells = self._function.__code__.co_freevars, self._function.__closure__ or ()
        if name.startswith("__") and name not in names:  # inside a class, Python has put the class's name in front
            name = next((mangled for mangled in names if mangled.startswith("_") and mangled.endswith(name)), name)
        return Slot(name, cells[names.index(name)]) if name in names else Slot(name, self._function.__globals__, name)

    def local_names(self) -> tuple[str, ...]:
        return self._function.__code__.co_freevars


class State:
    """The slots within reach of one run-time statement, and what they held when it began."""

    def __init__(self, variables: Variables) -> None:
        self._slots: dict[tuple[int, Any], Slot] = {}
        self._containers: dict[int, tuple[str, Any, list[Any]]] = {}
        self._visited: set[int] = set()
        self._open_ended: set[int] = set()  # the containers whose items the source writes
        self._arrays: list[tuple[Any, bytes]] = []  # NumPy arrays that the source writes, with what they held
        for name in variables.assigned:
            slot = self._add(variables.slot(name))
            slot.is_written = True
            slot.is_optional = name in variables.captured and name not in variables.live
            slot.is_live = name in variables.live or slot.is_optional
        for name in (*variables.local_names(), *(path[0] for path in variables.paths)):
            if not name.startswith(PREFIX):
                self._visit(name, variables.slot(name).get(), 0)
        for root, *keys in variables.paths:
            self._mark(variables.slot(root).get(), keys)
        self.slots = list(self._slots.values())
        self.initial = self.read()

    def _add(self, slot: Slot) -> Slot:
        return self._slots.setdefault((id(slot.holder), slot.key), slot)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Operand | int | float | str) or id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(f"{name}[{index}]", item, depth)
        elif isinstance(value, MethodType):
            self._visit(f"{name}.__self__", value.__self__, depth)
        elif isinstance(value, FunctionType):
            self._visit_closure(value, depth)
        elif isinstance(value, list | dict) or (depth < _DEEPEST_OBJECT and _is_plain_class(value.__class__)):
            keys, is_container = _keys(value), isinstance(value, list | dict)
            self._containers[id(value)] = (name, value, keys)
            for key in keys:
                slot = self._add(Slot(f"{name}[{key!r}]" if is_container else f"{name}.{key}", value, key))
                self._visit(slot.name, slot.get(), depth + (not is_container))
        elif isinstance(wrapped := getattr(value, "__dict__", {}).get("__wrapped__"), FunctionType):
            self._visit(name, wrapped, depth)

    def _visit_closure(self, function: FunctionType, depth: int) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name.startswith(PREFIX):
                continue
            slot = Slot(name, cell)
            if name in _nonlocal_writes(function.__code__):
                slot = self._add(slot)
                slot.is_written = True
            if known := self._slots.get((id(cell), None)):
                known.is_live = known.is_shared = True
            self._visit(name, slot.get(), depth)

    def _mark(self, holder: Any, keys: list[Any]) -> None:
        if isinstance(holder, np.ndarray):
            self._arrays.append((holder, holder.tobytes()))
        if not isinstance(holder, tuple) and id(holder) not in self._containers:
            return
        if len(keys) == 1:
            self._open_ended.add(id(holder))
        for key in _keys(holder):
            if keys[0] is ANY_KEY or keys[0] == key or (isinstance(holder, tuple) and isinstance(keys[0], str)):
                slot = self._slots.get((id(holder), key))
                if len(keys) > 1:
                    self._mark(slot.get() if slot else holder[key], keys[1:])
                elif slot:
                    slot.is_written = True

    def read(self) -> list[Any]:
        return [slot.get() for slot in self.slots]

    def write(self, values: list[Any]) -> None:
        for slot, value in zip(self.slots, values, strict=True):
            slot.set(value)

    def restore(self) -> None:
        """Undoes a body, along with what its helpers cached in a dict or an object."""
        self.check_sizes("loop")
        for name, holder, keys in self._containers.values():
            for key in set(_keys(holder)) - set(keys):
                Slot(name, holder, key).set(MISSING)
        self.write(self.initial)

    def check_sizes(self, statement: str) -> None:
        """A helper may add to a dict or an object, as a cache does; anything else must keep its keys."""
        if any(array.tobytes() != before for array, before in self._arrays):
            raise TraceError(f"a run-time {statement} cannot change a NumPy array; use a list or a register tensor")
        for identity, (name, holder, keys) in self._containers.items():
            now = _keys(holder)
            may_grow = not isinstance(holder, list) and identity not in self._open_ended
            if now != keys and not (set(keys) <= set(now) if may_grow else set(keys) == set(now)):
                change = f"{len(keys)} items to {len(now)}" if isinstance(holder, list) else f"the keys {keys} to {now}"
                raise TraceError(
                    f"`{name}` goes from {change} in a run-time {statement}, which cannot change a length or a key; "
                    "use fx.range_constexpr or fx.const_expr to run the statement while tracing"
                )

    def clear_flags(self) -> None:
        """Whatever runs has not been jumped over, so there every flag is false and nothing has been returned."""
        for slot in self.slots:
            if slot.is_flag or slot.is_result:
                slot.set(False if slot.is_flag else MISSING)
