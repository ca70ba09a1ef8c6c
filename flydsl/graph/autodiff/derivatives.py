"""The derivatives of the scalar functions: `rule(g, y, *operands)` is an operand's cotangent, where y is the result."""

from __future__ import annotations

import math
from collections.abc import Callable

from flydsl.graph.ops.elementwise import apply, isfinite, sign, where
from flydsl.graph.ops.revisions import revised
from flydsl.graph.tracing.tensor import Tensor

Rule = Callable[..., Tensor] | None


def _winner(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return where(ties, g * 0.5, where(wins, g, 0))


@revised("the gradient of pow")
def _power_by_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """0 where b is. The formula stays in use there if it is finite, since its own derivative by b is not 0."""
    flat = (b == 0) & ~isfinite(1 / a)
    return where(flat, 0, g * b * where(flat, 1, a) ** (b - 1))


def _erf_slope(x: Tensor) -> Tensor:
    return apply("exp", -x * x) * (2 / math.sqrt(math.pi))


DERIVATIVES: dict[str, tuple[Rule, ...]] = {
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * sign(x),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "expm1": (lambda g, y, x: g * apply("exp", x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sqrt": (lambda g, y, x: g / (y * 2),),
    "rsqrt": (lambda g, y, x: g * y * y * y * -0.5,),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: -g * apply("sin", x),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    "asin": (lambda g, y, x: g * apply("rsqrt", (1 - x) * (1 + x)),),
    "acos": (lambda g, y, x: -g * apply("rsqrt", (1 - x) * (1 + x)),),
    "atan": (lambda g, y, x: g / (x * x + 1),),
    "sinh": (lambda g, y, x: g * apply("cosh", x),),
    "cosh": (lambda g, y, x: g * apply("sinh", x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g * apply("rsqrt", x * x + 1),),
    "acosh": (lambda g, y, x: g * apply("rsqrt", (x - 1) * (x + 1)),),
    "atanh": (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    "erf": (lambda g, y, x: g * _erf_slope(x),),
    "erfc": (lambda g, y, x: -g * _erf_slope(x),),
    **dict.fromkeys(("floor", "ceil", "trunc", "roundeven", "bitcast"), (None,)),
    "cast": (lambda g, y, x: g,),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * apply("roundeven", (a - y) / b)),
    "pow": (
        _power_by_base,
        lambda g, y, a, b: where((a == 0) & (b >= 0), 0, g * y * apply("log", a)),
    ),
    "atan2": (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    "copysign": (lambda g, y, a, b: g * sign(a) * sign(y), None),
    "maximum": (lambda g, y, a, b: _winner(g, ~(a < b), a == b), lambda g, y, a, b: _winner(g, ~(b < a), a == b)),
    "minimum": (lambda g, y, a, b: _winner(g, ~(a > b), a == b), lambda g, y, a, b: _winner(g, ~(b > a), a == b)),
    "where": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
}
