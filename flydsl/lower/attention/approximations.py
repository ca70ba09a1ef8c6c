"""Which functions of scores may be approximated, because the weights are then rounded to 16 bits."""

from __future__ import annotations

import math

from flydsl import dtypes
from flydsl.graph.ir.functions import PRECISE
from flydsl.lower.scope import Printed, Scope
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, in_order
from flydsl.schedule.plans.attention.exprs import Score
from flydsl.schedule.plans.attention.problem import Problem


def _function(e: Expr) -> str:
    return PRECISE.get(e.function, e.function) if isinstance(e, Apply) and e.dtype == dtypes.float32 else ""


def _affine(e: Expr) -> tuple[Expr, float, float]:
    """(x, scale, shift), where `e` is scale * x + shift."""
    name, numbers = _function(e), [x.value for x in e.operands if isinstance(x, Constant)]
    if name == "neg":
        x, scale, shift = _affine(e.operands[0])
        return x, -scale, -shift
    if name not in ("add", "sub", "mul") or len(numbers) != 1 or not 1e-9 < abs(numbers[0]) < 1e9:
        return e, 1.0, 0.0
    is_first = isinstance(e.operands[0], Constant)
    (x, scale, shift), (number,) = _affine(e.operands[is_first]), numbers
    if name == "mul":
        return x, scale * number, shift * number
    return (
        (x, -scale, number - shift)
        if name == "sub" and is_first
        else (x, scale, shift + (number if name == "add" else -number))
    )


def _is_from_one(e: Expr) -> bool:
    """Whether it is an exponential plus 1, as in a sigmoid."""
    x, scale, shift = _affine(e)
    return _function(x) in ("exp", "exp2") and scale > 0 and shift >= 1


def score_scope(problem: Problem) -> type[Scope]:
    """The kind of scope that prints the problem's weights.

    The error of the hardware's `tanh` is about that of rounding a score, which suits a soft cap. It does not suit a
    weight such as 1 + tanh(x), so without a softmax `tanh` must reach the weight through products alone. So must a
    reciprocal, to be coarser than the hardware's.
    """
    if problem.dtype.bits != 16:
        return Scope
    has_softmax = problem.sums[0].node.attrs.get("softmax", bool(problem.gain) or not problem.is_forward)
    added = set(in_order(e for e in problem.rule_exprs if _function(e) in ("add", "sub", "fma", "exp", "exp2")))

    class ScoreScope(Scope):
        def spell(self, expr: Expr, access: str = "load") -> Printed:
            name = _function(expr)
            if name not in ("exp", "tanh", "reciprocal", "div") or not any(
                isinstance(e, Score) for e in in_order([expr])
            ):
                return super().spell(expr, access)
            is_vector, texts = (
                any(self.known[x].is_vector for x in expr.operands),
                [self.known[x].text for x in expr.operands],
            )
            if name == "exp":
                x, scale, shift = _affine(expr.operands[0])
                return Printed(
                    f"fx.exp2(fx.fma({self.known[x].text}, {scale / math.log(2)}, {shift / math.log(2)}))", is_vector
                )
            is_coarse = not has_softmax and expr not in added and self.module.target.vendor == "nvidia"
            if name == "reciprocal" and is_coarse and _is_from_one(expr.operands[0]):
                return Printed(f"blocks.attention.reciprocal_from_one({texts[0]})", is_vector)
            if isinstance(expr.operands[-1], Constant) or (name == "tanh" and not has_softmax and expr in added):
                return super().spell(expr, access)
            return Printed(f'fx.{"quotient" if name == "div" else name}({", ".join(texts)}, fastmath="afn")', is_vector)

    return ScoreScope
