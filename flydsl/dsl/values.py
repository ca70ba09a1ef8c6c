"""Takes any value apart into its scalars, vectors and MLIR values, and puts it together again around new ones.

This is how values become kernel arguments and pass through run-time branches and loops. These are taken apart:

- tuples, lists, dicts and `SimpleNamespace`s;
- dataclasses, field by field;
- classes with `__fly_flatten__(self) -> (children, static)` and the classmethod
  `__fly_unflatten__(cls, static, children)`, where `static` is compared with `==`;
- classes with `__extract_to_ir_values__(self)` and the classmethod `__construct_from_ir_values__(cls, values)`.

Anything else is a constant. So is a Python number inside one of the last three, such as a static extent.
A class may define `__fly_carried__(self)`, to give a copy without the facts (an alignment, say) that another
iteration or branch need not keep. With `__fly_settled__(self)` it gives one with no static offset left over.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.numeric import Numeric
from flydsl.dsl.operand import Operand
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir

NUMBERS = (bool, int, float)


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Everything about a value except its leaves. A leaf itself has no `build`."""

    kind: type | None = None
    static: Any = None
    children: tuple[Structure, ...] = ()
    build: Callable[[list[Any]], Any] | None = None
    exemplar: Any = None

    def owners(self, parent: Any = None) -> list[Any]:
        """For each leaf, the object that holds it directly."""
        if self.build is None:
            return [parent]
        return [owner for child in self.children for owner in child.owners(self.exemplar)]

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        return self._rebuild(iter(leaves))

    def _rebuild(self, leaves: Iterator[Any]) -> Any:
        if self.build is None:
            return next(leaves)
        return self.build([child._rebuild(leaves) for child in self.children])

    def matches(self, other: Structure) -> bool:
        return (
            self.kind is other.kind
            and len(self.children) == len(other.children)
            and (self.static is other.static or (self.static == other.static) is True)
            and all(a.matches(b) for a, b in zip(self.children, other.children, strict=True))
        )


_LEAF = Structure()


def _with_fields(exemplar: Any, names: Iterable[str], values: list[Any]) -> Any:
    """Skips `__init__`, which may convert or emit code, and drops cached properties, which may hold old values."""
    result = object.__new__(type(exemplar))
    for name, value in zip(names, values, strict=True):
        object.__setattr__(result, name, value)
    return result


def _construct(exemplar: Any, values: list[Any]) -> Any:
    construct = type(exemplar).__construct_from_ir_values__
    return construct(values, exemplar) if len(inspect.signature(construct).parameters) > 1 else construct(values)


def _split(value: Any) -> tuple[Iterable[Any], Any, Callable[[list[Any]], Any], bool]:
    """The children, the static part, how to join them, and whether Python numbers among the children are leaves."""
    kind = type(value)
    if hasattr(kind, "__fly_flatten__"):
        children, static = value.__fly_flatten__()
        return children, static, lambda parts: kind.__fly_unflatten__(static, parts), False
    if hasattr(kind, "__extract_to_ir_values__"):
        return map(as_ir_value, value.__extract_to_ir_values__()), None, lambda parts: _construct(value, parts), False
    if isinstance(value, tuple | list):
        return value, None, getattr(kind, "_make", kind), True
    if isinstance(value, dict | SimpleNamespace):
        items = value if isinstance(value, dict) else vars(value)
        keys = sorted(items, key=repr)  # two arms may have filled it in different orders
        order = list(items)

        def build(parts: list[Any]) -> Any:
            by_key = dict(zip(keys, parts, strict=True))
            ordered = {key: by_key[key] for key in order}
            return ordered if isinstance(value, dict) else SimpleNamespace(**ordered)

        return [items[key] for key in keys], keys, build, True
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return [getattr(value, name) for name in names], None, lambda parts: _with_fields(value, names, parts), False
    return (), value, lambda parts: value, False


def flatten(value: Any, hook: str | None = None) -> tuple[list[Any], Structure]:
    """The leaves (scalars, vectors, MLIR values and Python numbers) and the rest. `hook` names one to apply first."""
    leaves: list[Any] = []

    def visit(node: Any, numbers_are_leaves: bool) -> Structure:
        if isinstance(node, Operand) or trace.is_ir_value(node) or (numbers_are_leaves and type(node) in NUMBERS):
            leaves.append(node)
            return _LEAF
        if hook and hasattr(type(node), hook):
            node = getattr(node, hook)()
        children, static, build, is_container = _split(node)
        before = len(leaves)
        parts = tuple(visit(child, numbers_are_leaves and is_container) for child in children)
        if len(leaves) == before and not is_container:
            return Structure(type(node), static, parts, lambda _: node)
        return Structure(type(node), static, parts, build, node)

    return leaves, visit(value, True)


def is_runtime(leaf: Any) -> bool:
    return not leaf.is_static() if isinstance(leaf, Operand) else type(leaf) not in NUMBERS


def like(leaf: Any, value: ir.Value) -> Any:
    """`value` as the same kind of leaf."""
    return value if trace.is_ir_value(leaf) else arithmetic.as_operand(leaf).with_value(value)


def extract_to_ir_values(value: Any) -> list[ir.Value]:
    """The MLIR values of all the leaves; static ones become constants."""
    return [as_ir_value(leaf) for leaf in flatten(value, "__fly_settled__")[0]]


def construct_from_ir_values(exemplar: Any, values: Iterable[ir.Value]) -> Any:
    """The inverse of `extract_to_ir_values`: a value like `exemplar`, around other MLIR values."""
    (leaves, structure), values = flatten(exemplar, "__fly_settled__"), list(values)
    if len(values) != len(leaves):
        raise ArgumentError(f"values: {exemplar!r} is made of {len(leaves)} MLIR values, not {len(values)}")
    return structure.rebuild(map(like, leaves, values))


def as_ir_value(value: Any, *, keep_static: bool = False) -> Any:
    """The MLIR value of a number, scalar, vector or one-value object; tuples and lists map item by item."""
    if value is None or trace.is_ir_value(value):
        return value
    if isinstance(value, tuple | list):
        return type(value)(as_ir_value(item, keep_static=keep_static) for item in value)
    if keep_static and type(value) in NUMBERS:
        return value
    if arithmetic.is_operand(value):
        return arithmetic.as_operand(value).ir_value()
    values = extract_to_ir_values(value)
    if not values:
        raise ArgumentError(f"value: {value!r} has no MLIR value")
    return values[0] if len(values) == 1 else values


def as_dsl_value(value: Any, exemplar: Any = None) -> Any:
    """The scalar or vector for a number or an MLIR value. `exemplar`, a value or a scalar class, gives the type."""
    if isinstance(value, tuple | list) and (exemplar is None or isinstance(exemplar, tuple | list)):
        return type(value)(map(as_dsl_value, value, exemplar or [None] * len(value)))
    if isinstance(exemplar, Numeric):
        exemplar = exemplar.dtype
    if callable(exemplar) and hasattr(exemplar, "width"):  # a scalar class or a vector alias
        return exemplar(value)
    if exemplar is not None and (trace.is_ir_value(value) or isinstance(value, tuple | list)):
        return construct_from_ir_values(exemplar, value if isinstance(value, tuple | list) else [value])
    return arithmetic.as_operand(value) if arithmetic.is_operand(value) else value
