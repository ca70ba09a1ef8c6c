"""Run-time branches over explicit values, and the rules by which values from two paths meet.

The blocks of a region are filled first and its operation is made last, once it is known which values pass through.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flydsl.dsl import arithmetic, trace, values
from flydsl.dsl.numeric import Boolean, Numeric, as_numeric
from flydsl.dsl.operand import Operand
from flydsl.dsl.vector import Vector
from flydsl.errors import TraceError

if TYPE_CHECKING:
    from mlir import ir

_MOST_SPECULATED = 12  # operations in a branch that becomes selects


class Flat(NamedTuple):
    """A value as it was at one moment."""

    value: Any
    leaves: list[Any]
    structure: values.Structure

    @classmethod
    def of(cls, value: Any) -> Flat:
        return cls(value, *values.flatten(value, "__fly_carried__"))


def condition_of(condition: Any) -> Any:
    """A Python bool, or a run-time Boolean."""
    if not (isinstance(condition, Operand) or trace.is_ir_value(condition) or hasattr(condition, "__fly_scalar__")):
        return bool(condition)
    truth = arithmetic.truth(condition)
    return bool(truth) if isinstance(truth, Vector) or truth.is_static() else truth


def _signature(leaf: Any) -> Any:
    return leaf.type if trace.is_ir_value(leaf) else (leaf.dtype, getattr(leaf, "numel", None))


def typed(leaf: Any, other: Any = None) -> Any:
    """A Python number takes the type of the scalar that it meets, if that type is of its kind and has room for it.

    So does an MLIR value, if it has the type of the scalar or vector that it meets.
    """
    if trace.is_ir_value(leaf) and isinstance(other, Operand) and str(leaf.type) == other.type_text():
        return other.with_value(leaf)
    if trace.is_ir_value(other) and type(leaf) in values.NUMBERS and "!" not in str(other.type):
        return typed(leaf, arithmetic.as_operand(other)).ir_value()
    if type(leaf) not in values.NUMBERS:
        return leaf
    if type(other) in values.NUMBERS:
        return arithmetic.common_type(leaf, other)(leaf)
    if isinstance(other, Numeric) and (other.is_float or (type(leaf) is not float and other.represent(leaf) == leaf)):
        return other.dtype(leaf)
    return as_numeric(leaf)


def agree(a: Flat, b: Flat) -> bool:
    return a.structure.matches(b.structure) and all(
        _signature(typed(x, y)) == _signature(typed(y, x)) for x, y in zip(a.leaves, b.leaves, strict=True)
    )


def same(a: Any, b: Any) -> bool:
    """Whether two leaves are known to be one value."""
    if a is b:
        return True
    if trace.is_ir_value(a) or trace.is_ir_value(b):
        return trace.is_ir_value(a) and trace.is_ir_value(b) and trace.identity(a) == trace.identity(b)
    if values.is_runtime(a) and values.is_runtime(b):
        return a.dtype is b.dtype and trace.identity(a.value) == trace.identity(b.value)
    return repr(a) == repr(b)  # unlike ==, this tells 0.0 from -0.0 and 1 from 1.0


def zero_like(leaf: Any) -> Any:
    if isinstance(leaf, Vector):
        return leaf.splat(leaf.dtype(0))
    if isinstance(leaf, Numeric):
        return leaf.dtype(0)
    if str(leaf.type).startswith("!llvm"):
        return trace.op("llvm.mlir.zero", leaf.type)
    return trace.constant("0.0" if "f" in str(leaf.type) else "0", str(leaf.type))


def move_regions(source: ir.Operation, scopes: Sequence[trace.Scope], dest: ir.Operation) -> None:
    for scope, region in zip(scopes, dest.regions, strict=True):
        scope.block.append_to(region)
    dest.location = source.location
    source.erase()


class Branch:
    """An `scf.if` under construction. Trace into `arms[0]` and `arms[1]`, then `merge` what they computed."""

    def __init__(self, condition: Boolean) -> None:
        self.condition = condition
        self._holder = trace.create("scf.if", (), [condition.ir_value()], regions=2)
        self.arms = [trace.Scope(trace.current(), region.blocks.append()) for region in self._holder.regions]

    def merge(self, pairs: Sequence[tuple[Flat | None, Flat | None]]) -> list[Any]:
        """Each pair must agree. None stands for an arm whose value nobody will read."""
        plans: list[tuple[Flat, list[Any], list[int]]] = []
        differing: list[tuple[Any, Any]] = []
        for first, second in pairs:
            flat = first or second
            if flat is None:
                raise ValueError("one arm must have a value")
            leaves, positions = list(flat.leaves), []
            for position, leaf in enumerate(leaves):
                a, b = (None if side is None else side.leaves[position] for side in (first, second))
                if a is None or b is None:
                    if not values.is_runtime(leaf):
                        continue
                    a, b = (zero_like(leaf) if side is None else side for side in (a, b))
                elif same(a, b):
                    continue
                positions.append(position)
                differing.append((typed(a, b), typed(b, a)))
            plans.append((flat, leaves, positions))
        results = iter(self._finish(differing))
        for _, leaves, positions in plans:
            for position in positions:
                leaves[position] = next(results)
        return [flat.structure.rebuild(leaves) for flat, leaves, _ in plans]

    def _finish(self, pairs: list[tuple[Any, Any]]) -> list[Any]:
        yielded = []
        for side, arm in enumerate(self.arms):
            with arm:
                yielded.append([values.as_ir_value(pair[side]) for pair in pairs])
        if all(isinstance(a, Operand) for a, _ in pairs) and self._speculate():
            return [self._select(first, second, a, b) for (first, second), a, b in zip(pairs, *yielded, strict=True)]
        for arm, operands in zip(self.arms, yielded, strict=True):
            trace.create("scf.yield", (), operands, point=arm.point)
        if not pairs:
            return []
        real = trace.create("scf.if", [value.type for value in yielded[0]], [self.condition.ir_value()], regions=2)
        move_regions(self._holder, self.arms, real)
        return [values.like(a, result) for (a, _), result in zip(pairs, real.results, strict=True)]

    def _speculate(self) -> bool:
        """Hoists arms of a little plain arithmetic, such as `a and b`, so that threads need not diverge."""
        hoisted: list[Any] = []
        for arm in self.arms:
            for operation in arm.block.operations:
                if len(hoisted) == _MOST_SPECULATED or not operation.operation.name.startswith("arith."):
                    return False
                hoisted.append(operation)
        for operation in hoisted:
            operation.move_before(self._holder)
        self._holder.erase()
        return True

    def _select(self, first: Any, second: Any, a: ir.Value, b: ir.Value) -> Any:
        if isinstance(first, Boolean) and first.is_static() and second.is_static() and first.value != second.value:
            return self.condition if first.value else ~self.condition
        return first.with_value(trace.op("arith.select", a.type, self.condition.ir_value(), a, b))


def disagreement(what: str, a: Flat, b: Flat) -> TraceError | None:
    """The error for values that the two arms of a branch cannot share, if there is one."""
    if agree(a, b):
        return None
    return TraceError(
        f"{what} is {a.value!r} on one side of a run-time branch and {b.value!r} on the other; "
        "types, lengths, keys and constants must agree"
    )


def branch(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] | None = None) -> Any:
    """The result of `then()` where `condition` holds, else of `otherwise()`. A static condition calls only one."""
    condition, functions = condition_of(condition), (then, otherwise or (lambda: None))
    if isinstance(condition, bool):
        return functions[not condition]()
    region, results = Branch(condition), []
    for arm, function in zip(region.arms, functions, strict=True):
        with arm:
            results.append(Flat.of(function()))
    if error := disagreement("the result", *results):
        raise error
    return region.merge([(results[0], results[1])])[0]
