"""Local rewrites. All are exact, for NaN, infinities and the sign of zero too, unless they note otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.functions import apply_function
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ir.ranges import is_in_range
from flydsl.graph.ir.rounding import holds, is_narrow, round_number, to_number, widened
from flydsl.graph.ops.checks import replaced
from flydsl.graph.passes.rewriter import Rewriter, Rule, constant_of, producer
from flydsl.sizes import same, upper_bound

_LONGEST_FLOAT_PRODUCT = 4  # longer products gather more error than `pow` has
_MOST_PARTS = 64  # of one concat: each may be a parameter of a kernel, and a kernel's parameters are limited


def _empty(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
    if node.op not in ("input", "constant") and all(0 in value.shape for value in node.results):
        return [rewriter.constant(0, value) for value in node.results]
    return None


def _fold(rewriter: Rewriter, node: Node) -> Value | None:
    numbers = [constant_of(operand) for operand in node.operands]
    if None in numbers:
        return None
    (result,), name = node.results, operation(node)
    arrays = [np.asarray(number, x.dtype.numpy) for number, x in zip(numbers, node.operands, strict=True)]
    number = to_number(apply_function(name, arrays, node.operands[-1].dtype, result.dtype), result.dtype)
    if not math.isnan(number):
        return rewriter.constant(number, result)
    # A constant does not keep the sign or payload of a NaN, and these functions must.
    return None if name in ("bitcast", "copysign", "neg") else rewriter.constant(math.nan, result)


def _before_broadcast(rewriter: Rewriter, node: Node) -> Value | None:
    """A function of broadcasts is computed on the smallest shape, and then broadcast."""
    (result,) = node.results
    varying = [operand for operand in node.operands if constant_of(operand) is None]
    if not varying or not all(producer(operand, "broadcast") for operand in varying):
        return None
    sources = {operand: operand.node.operands[0] for operand in varying}
    axes = zip(*(source.shape for source in sources.values()), strict=True)
    shape = tuple(max(extents, key=upper_bound) for extents in axes)
    if same(shape, result.shape):
        return None
    operands = [
        rewriter.emit("broadcast", (sources[x],), shape, x.dtype)
        if x in sources
        else rewriter.emit("constant", (), shape, x.dtype, **x.node.attrs)
        for x in node.operands
    ]
    small = rewriter.apply(operation(node), *operands, dtype=result.dtype)
    return rewriter.emit("broadcast", (small,), result.shape, result.dtype)


def _cast(rewriter: Rewriter, node: Node) -> Value | None:
    (middle,), dest = node.operands, node.results[0].dtype
    if middle.dtype == dest:
        return middle
    if not producer(middle, "cast"):
        return None
    (source,) = middle.node.operands
    if not holds(middle.dtype, source.dtype):
        return None
    # From a float an integer saturates, but from an integer it wraps.
    saturates = not source.dtype.is_float and middle.dtype.is_float and dest.is_integer
    if saturates and not holds(dest, source.dtype):
        return None
    return rewriter.apply("cast", source, dtype=dest)


def _bitcast(rewriter: Rewriter, node: Node) -> Value | None:
    (x,), dest = node.operands, node.results[0].dtype
    if x.dtype == dest:
        return x
    return rewriter.apply("bitcast", x.node.operands[0], dtype=dest) if producer(x, "bitcast") else None


def _involution(rewriter: Rewriter, node: Node) -> Value | None:
    inner = producer(node.operands[0], operation(node))
    return inner.operands[0] if inner else None


def _neutral_operand(rewriter: Rewriter, node: Node) -> Value | None:
    name, (left, right) = operation(node), node.operands
    # x + 0.0 is not x, for x = -0.0.
    neutral = {"add": -0.0, "mul": 1, "div": 1, "floordiv": 1, "truncdiv": 1, "and": -1}.get(name, 0)
    text = repr(round_number(neutral, left.dtype))
    if repr(constant_of(right)) == text:
        return left
    return right if name in ("add", "mul", "and", "or", "xor") and repr(constant_of(left)) == text else None


def _divide_by_power_of_two(rewriter: Rewriter, node: Node) -> Value | None:
    x, divisor = node.operands
    number = constant_of(divisor)
    if number is None or abs(math.frexp(number)[0]) != 0.5:
        return None
    inverse = round_number(1 / number, x.dtype)
    if inverse * number != 1 or abs(inverse) < np.finfo(widened(x.dtype).numpy).tiny:
        return None
    return rewriter.apply("mul", x, rewriter.constant(inverse, x))


def _where(rewriter: Rewriter, node: Node) -> Value | None:
    condition, if_true, if_false = node.operands
    known = constant_of(condition)
    if known is not None or if_true is if_false:
        return if_true if known else if_false
    negation = producer(condition, "not")
    return rewriter.apply("where", negation.operands[0], if_false, if_true) if negation else None


def _small_power(rewriter: Rewriter, node: Node) -> Value | None:
    base, dtype = node.operands[0], node.results[0].dtype
    exponent = constant_of(node.operands[1])
    if exponent is None:
        return None
    if dtype.is_float:
        if exponent not in range(-2, _LONGEST_FLOAT_PRODUCT + 1):
            return None
        if exponent not in (-1, 0, 1, 2):
            rewriter.note("small powers as products")
    if is_narrow(dtype):
        base = rewriter.apply("cast", base, dtype=widened(dtype))
    power = rewriter.constant(1, base)
    for bit in bin(abs(int(exponent)))[2:]:
        power = rewriter.apply("mul", power, power)
        if bit == "1":
            power = rewriter.apply("mul", power, base)
    return rewriter.apply("cast", rewriter.apply("reciprocal", power) if exponent < 0 else power, dtype=dtype)


def _view_of_constant(rewriter: Rewriter, node: Node) -> Value | None:
    number = constant_of(node.operands[0])
    return None if number is None else rewriter.constant(number, node.results[0])


def _gather(rewriter: Rewriter, node: Node) -> Value | None:
    """An index that may be out of range keeps its gather, and so its check."""
    x, *indices = node.operands
    is_safe = constant_of(x) is not None and all(map(is_in_range, indices, x.shape))
    return _view_of_constant(rewriter, node) if is_safe else None


def _reshape_or_broadcast(rewriter: Rewriter, node: Node) -> Value | None:
    (x,), (result,) = node.operands, node.results
    if same(x.shape, result.shape):
        return x
    inner = producer(x, node.op)
    return rewriter.emit(node.op, inner.operands, result.shape, result.dtype) if inner else None


def _transpose(rewriter: Rewriter, node: Node) -> Value | None:
    (x,), (result,), axes = node.operands, node.results, node.attrs["axes"]
    if list(axes) == sorted(axes):
        return x
    inner = producer(x, "transpose")
    if inner is None:
        return None
    combined = tuple(inner.attrs["axes"][axis] for axis in axes)
    return rewriter.emit("transpose", inner.operands, result.shape, result.dtype, axes=combined)


def _slice(rewriter: Rewriter, node: Node) -> Value | None:
    (x,), (result,) = node.operands, node.results
    if same(x.shape, result.shape) and not any(node.attrs["starts"]):
        return x
    inner = producer(x, "slice")
    if inner is None:
        return None
    walks = list(
        zip(inner.attrs["starts"], inner.attrs["steps"], node.attrs["starts"], node.attrs["steps"], strict=True)
    )
    starts = tuple(first + stride * start for first, stride, start, _ in walks)
    steps = tuple(stride * step for _, stride, _, step in walks)
    return rewriter.emit("slice", inner.operands, result.shape, result.dtype, starts=starts, steps=steps)


def _concat(rewriter: Rewriter, node: Node) -> Value | None:
    (result,) = node.results
    parts = [part for part in node.operands if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    if len(parts) == len(node.operands) <= _MOST_PARTS:
        return None
    axis = node.attrs["axis"]

    def joined(group: Sequence[Value]) -> Value:
        shape = replaced(result.shape, axis, sum(part.shape[axis] for part in group))
        return rewriter.emit("concat", group, shape, result.dtype, axis=axis)

    if len(parts) > _MOST_PARTS:
        parts = [joined(parts[start : start + _MOST_PARTS]) for start in range(0, len(parts), _MOST_PARTS)]
    return joined(parts)


def _before_cast(value: Value) -> Value:
    return value.node.operands[0] if producer(value, "cast") else value


def _shifted_scan(rewriter: Rewriter, node: Node) -> Value | None:
    """One identity in front of a scan is an exclusive scan, which needs no second kernel to move it."""
    (result,), scan = node.results, producer(_before_cast(node.operands[-1]), "scan")
    if scan is None or len(scan.operands) > 1 or scan.attrs["exclusive"]:
        return None
    (x,), axis, (identity,) = scan.operands, scan.attrs["axis"], scan.attrs["combiner"].identity
    if node.op == "pad":
        first, is_before = node.attrs["value"], node.attrs["before"][axis] == 1
    else:
        first, is_before = constant_of(node.operands[0]), len(node.operands) == 2
    is_one_longer = same(result.shape, replaced(x.shape, axis, x.shape[axis] + 1))
    if not (is_before and is_one_longer) or repr(first) != repr(identity):
        return None
    # The last element is never used, so whatever lay there before a slice will do.
    cut = producer(_before_cast(x), "slice")
    is_prefix = cut and not any(cut.attrs["starts"]) and {*cut.attrs["steps"]} == {1}
    if cut and is_prefix and same(cut.operands[0].shape, result.shape):
        longer = rewriter.apply("cast", cut.operands[0], dtype=x.dtype)
    else:
        last = rewriter.emit("constant", (), replaced(x.shape, axis, 1), x.dtype, value=identity)
        longer = rewriter.emit("concat", (x, last), result.shape, x.dtype, axis=axis)
    scanned = rewriter.emit("scan", (longer,), result.shape, x.dtype, **scan.attrs | {"exclusive": True})
    scanned.node.revised = "a scan behind its identity"
    return rewriter.apply("cast", scanned, dtype=result.dtype)


def _pad(rewriter: Rewriter, node: Node) -> Value | None:
    (x,), (result,) = node.operands, node.results
    if 0 in x.shape:
        return rewriter.constant(node.attrs["value"], result)
    return x if same(x.shape, result.shape) else None


def _reduce(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
    if not node.attrs["axes"] and node.attrs["combiner"].builtin:  # another's `init` may change a lone element
        return node.operands
    if 0 in node.operands[0].shape:
        identity = node.attrs["combiner"].identity
        return [rewriter.constant(number, value) for number, value in zip(identity, node.results, strict=True)]
    return None


def _dot(rewriter: Rewriter, node: Node) -> Value | None:
    return rewriter.constant(0, node.results[0]) if 0 in node.operands[0].shape else None


def _scatter(rewriter: Rewriter, node: Node) -> Value | None:
    return node.operands[0] if 0 in node.operands[1].shape else None


def _iterate(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
    return None if node.attrs["max_steps"] else node.operands[: len(node.results)]


RULES: dict[str, Sequence[Rule]] = {
    "*": (_empty,),
    "elementwise": (_fold, _before_broadcast),
    "cast": (_cast,),
    "bitcast": (_bitcast,),
    **dict.fromkeys(("neg", "not"), (_involution,)),
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "truncdiv"), (_neutral_operand,)),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr"), (_neutral_operand,)),
    "div": (_neutral_operand, _divide_by_power_of_two),
    "where": (_where,),
    "pow": (_small_power,),
    **dict.fromkeys(("reshape", "broadcast"), (_view_of_constant, _reshape_or_broadcast)),
    "transpose": (_view_of_constant, _transpose),
    "slice": (_view_of_constant, _slice),
    "gather": (_gather,),
    "concat": (_concat, _shifted_scan),
    "pad": (_pad, _shifted_scan),
    "reduce": (_reduce,),
    "dot": (_dot,),
    "scatter": (_scatter,),
    "iterate": (_iterate,),
}
