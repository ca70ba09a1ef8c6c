"""`Raw`: an MLIR scalar or vector with operators that are one instruction each.

Unlike `fx` values it never promotes, folds or carries fast-math flags, so an algorithm that counts on each rounding
gets exactly what it wrote. A Python number takes the other operand's type. Integers compare as signed, and `>>`
shifts zeros in.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from flydsl.dsl import trace
from flydsl.dsl.math.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format

if TYPE_CHECKING:
    from mlir import ir

    from flydsl.isa import build
else:
    build = trace.LazyModule("flydsl.isa.build")

NATIVE = {"f16": FLOAT16, "bf16": BFLOAT16, "f32": FLOAT32, "f64": FLOAT64}

# In MLIR's numbering.
FLOAT_PREDICATES = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)
_INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge")


def _binary(on_floats: str | None, on_integers: str | None, swap: bool = False) -> Callable[[Raw, Raw | float], Raw]:
    def method(self: Raw, other: Raw | float) -> Raw:
        operands = (self.like(other), self) if swap else (self, self.like(other))
        return self.apply(f"arith.{on_floats if self.is_float else on_integers}", self.element, *operands)

    return method


def _comparison(on_floats: str, on_integers: str) -> Callable[[Raw, Raw | float], Raw]:
    choices = ("arith.cmpi", _INTEGER_PREDICATES.index(on_integers)), ("arith.cmpf", FLOAT_PREDICATES.index(on_floats))

    def method(self: Raw, other: Raw | float) -> Raw:
        operation, number = choices[self.is_float]
        return self.apply(operation, "i1", self, self.like(other), predicate=trace.parse_attribute(str(number)))

    return method


def _literal(number: float, element: str) -> str | int:
    if element == "f64":
        return f"0x{struct.pack('>d', number).hex()}"
    if element == "f32":
        return f"0x{struct.pack('>f', number).hex()}"
    if element in NATIVE:
        return f"{number:.17e}"
    half = 1 << int(element[1:]) - 1
    return int(number) & 1 if element == "i1" else (int(number) + half) % (2 * half) - half


def _type_text(element: str, count: int | None) -> str:
    return element if count is None else f"vector<{count}x{element}>"


@functools.lru_cache(maxsize=256)
def _parts_of(type: ir.Type) -> tuple[str, int | None]:
    return (str(type.element_type), type.shape[0]) if isinstance(type, trace.ir.VectorType) else (str(type), None)


class Raw:
    """`element` is the MLIR spelling of the element type, and `count` is None for a scalar."""

    def __init__(self, value: ir.Value, element: str, count: int | None) -> None:
        self.value, self.element, self.count = value, element, count

    @staticmethod
    def of(value: ir.Value) -> Raw:
        return Raw(value, *_parts_of(value.type))

    @property
    def is_float(self) -> bool:
        return self.element in NATIVE

    @property
    def format(self) -> Format:
        return NATIVE[self.element]

    @property
    def width(self) -> int:
        return self.format.bits if self.is_float else int(self.element[1:])

    def constant(self, number: float, element: str) -> Raw:
        return Raw(trace.constant(_literal(number, element), _type_text(element, self.count)), element, self.count)

    def like(self, other: Raw | float) -> Raw:
        """`other` with this value's shape, and also its type if it is a Python number."""
        return other.broadcast(self.count) if isinstance(other, Raw) else self.constant(other, self.element)

    def broadcast(self, count: int | None) -> Raw:
        if count is None or self.count is not None:
            return self
        return _make("vector.broadcast", self.element, count, self)

    def apply(self, operation: str, element: str, *operands: Raw, **attributes: ir.Attribute) -> Raw:
        """An operation whose result has this value's shape."""
        return _make(operation, element, self.count, *operands, **attributes)

    def cast(self, operation: str, element: str) -> Raw:
        return self if element == self.element else self.apply(f"arith.{operation}", element, self)

    def resize(self, width: int, signed: bool = False) -> Raw:
        return self.cast("trunci" if width < self.width else "extsi" if signed else "extui", f"i{width}")

    def reshape(self, element: str, count: int) -> Raw:
        """The same bits as another vector."""
        return _make("vector.bitcast", element, count, self)

    @property
    def bits(self) -> Raw:
        return self.cast("bitcast", f"i{self.width}")

    @property
    def as_float(self) -> Raw:
        return self.cast("bitcast", f"f{self.width}")

    def elements(self) -> list[Raw]:
        if self.count is None:
            return [self]
        positions = [trace.parse_attribute(f"array<i64: {position}>") for position in range(self.count)]
        return [_make("vector.extract", self.element, None, self, static_position=position) for position in positions]

    def gather(self, elements: Sequence[Raw]) -> Raw:
        """A value of this shape from its scalars."""
        return elements[0] if self.count is None else from_elements(elements[: self.count])

    def intrinsic(self, name: str, *others: Raw | float) -> Raw:
        """A target-neutral LLVM intrinsic whose result has this value's type."""
        return self._call(name, *(self.like(other).value for other in others))

    def flagged_intrinsic(self, name: str) -> Raw:
        """`abs`, `ctlz` or `cttz`, defined for every operand."""
        return self._call(name, trace.constant(0, "i1"))

    def _call(self, name: str, *others: ir.Value) -> Raw:
        with trace.location():
            (result,) = build.call_intrinsic(f"llvm.{name}", [self.value.type], [self.value, *others])
        return Raw(result, self.element, self.count)

    def hardware(self, name: str) -> Raw:
        """An entry of the instruction table, on each element."""
        return self.gather([Raw.of(trace.instruction(name, x.value)[0]) for x in self.elements()])

    __add__ = _binary("addf", "addi")
    __radd__ = __add__
    __sub__ = _binary("subf", "subi")
    __rsub__ = _binary("subf", "subi", swap=True)
    __mul__ = _binary("mulf", "muli")
    __rmul__ = __mul__
    __truediv__ = _binary("divf", None)
    __rtruediv__ = _binary("divf", None, swap=True)
    __and__ = _binary(None, "andi")
    __or__ = _binary(None, "ori")
    __xor__ = _binary(None, "xori")
    __lshift__ = _binary(None, "shli")
    __rshift__ = _binary(None, "shrui")
    shift_signed = _binary(None, "shrsi")
    # For floats, these two give the other operand when one is NaN.
    at_most = _binary("minnumf", "minsi")
    at_least = _binary("maxnumf", "maxsi")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")
    differs = _comparison("une", "ne")

    def __neg__(self) -> Raw:
        return self.apply("arith.negf", self.element, self) if self.is_float else 0 - self

    def __invert__(self) -> Raw:
        return self ^ -1

    def __abs__(self) -> Raw:
        return self.intrinsic("fabs") if self.is_float else self.flagged_intrinsic("abs")

    def __bool__(self) -> bool:
        raise TypeError("a Raw value is only known at run time")

    @property
    def is_nan(self) -> Raw:
        return self.differs(self)

    @property
    def is_negative(self) -> Raw:
        """Whether the sign bit is set, as it is in -0."""
        return self.bits < 0

    def clamp(self, low: float, high: float) -> Raw:
        """Keeps NaN."""
        return where(self < low, low, where(self > high, high, self))


def has(instruction: str) -> bool:
    """Whether the code being traced may use this entry of the instruction table. Host code may use none."""
    return trace.current().is_kernel and trace.isa.has(instruction, trace.current_target())


def _make(operation: str, element: str, count: int | None, *operands: Raw, **attributes: ir.Attribute) -> Raw:
    type = trace.parse_type(_type_text(element, count))
    return Raw(trace.op(operation, type, *(operand.value for operand in operands), **attributes), element, count)


def from_elements(elements: Sequence[Raw]) -> Raw:
    return _make("vector.from_elements", elements[0].element, len(elements), *elements)


def where(condition: Raw, chosen: Raw | float, otherwise: Raw | float) -> Raw:
    """At least one arm must be a `Raw`, to give the type."""
    model = next(arm for arm in (chosen, otherwise) if isinstance(arm, Raw))
    return model.apply("arith.select", model.element, condition, model.like(chosen), model.like(otherwise))


def fma(a: Raw, b: Raw | float, c: Raw | float) -> Raw:
    return a.intrinsic("fma", b, c)


def copysign(size: Raw, sign: Raw) -> Raw:
    return size.intrinsic("copysign", sign)


def round_away(x: Raw) -> Raw:
    """To the nearest integer, ties away from zero. Adding a whole half would carry the float just below it up to 1."""
    almost_half = x.like(0.5 - 2.0 ** -(x.format.mantissa + 2))
    return (x + copysign(almost_half, x)).intrinsic("trunc")


def polynomial(x: Raw, table: dict[int, tuple[float, ...]]) -> Raw:
    *rest, highest = table[x.width]
    result = x.like(highest)
    for coefficient in reversed(rest):
        result = fma(result, x, coefficient)
    return result


def odd_polynomial(x: Raw, table: dict[int, tuple[float, ...]]) -> Raw:
    """x + x^3 P(x^2). It may lose the sign of a zero."""
    square = x * x
    return fma(polynomial(square, table) * square, x, x)


def power_of_two(exponent: Raw) -> Raw:
    """The float as wide as the integer `exponent`, which has to be that of a normal number."""
    format = NATIVE[f"f{exponent.width}"]
    return ((exponent + format.bias) << format.mantissa).as_float


def _any(condition: Raw) -> ir.Value:
    return functools.reduce(operator.or_, condition.elements()).value


@contextmanager
def _inside(region: ir.Region, types: Sequence[ir.Type] = ()) -> Iterator[list[Raw]]:
    """Traces into a new block of the region, and gives its arguments."""
    block = region.blocks.append(*types, arg_locs=[trace.location()] * len(types))
    with trace.Scope(trace.current(), block):
        yield [Raw.of(argument) for argument in block.arguments]


def _yield(values: Sequence[Raw]) -> None:
    trace.create("scf.yield", (), [x.value for x in values])


def patch(condition: Raw, usual: Sequence[Raw], rare: Callable[[], Sequence[Raw]]) -> list[Raw]:
    """`rare()` where the condition holds and `usual` elsewhere, behind a branch that is seldom taken."""
    branch = trace.create("scf.if", [x.value.type for x in usual], [_any(condition)], regions=2)
    with _inside(branch.regions[0]):
        _yield([where(condition, new, old) for new, old in zip(rare(), usual, strict=True)])
    with _inside(branch.regions[1]):
        _yield(usual)
    return [Raw.of(result) for result in branch.results]


def repeat(start: Sequence[Raw], unfinished: Callable[..., Raw], step: Callable[..., Sequence[Raw]]) -> list[Raw]:
    """Applies `step` to the state while any element is unfinished, so it has to leave finished ones alone."""
    types = [x.value.type for x in start]
    loop = trace.create("scf.while", types, [x.value for x in start], regions=2)
    with _inside(loop.regions[0], types) as state:
        trace.create("scf.condition", (), [_any(unfinished(*state)), *(x.value for x in state)])
    with _inside(loop.regions[1], types) as state:
        _yield(step(*state))
    return [Raw.of(result) for result in loop.results]
