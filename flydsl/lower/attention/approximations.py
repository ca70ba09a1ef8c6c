"""Which functions of scores may be approximated, because the weights are then rounded to 16 bits."""

from __future__ import annotations

import math

from flydsl import dtypes
from flydsl.graph.ir.functions import PRECISE
from flydsl.lower.scope import Printed, Scope
from flydsl.schedule.ir.index import Variable, variable
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, IndexValue, in_order
from flydsl.schedule.plans.attention.exprs import OTHER, Score
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.sizes import magnitude

_EXACT = 1 << 23  # float32 holds the integers up to here, and their differences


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
        def _of_positions(self, expr: Expr) -> str | None:
            """A distance as one float for all of a thread's scores, plus constants. ALiBi is then one FMA."""
            slopes = [x for x in expr.operands if OTHER not in x.free] if _function(expr) == "mul" else []
            cast = next(x for x in (*expr.operands, expr) if x is not slopes[0]) if len(slopes) == 1 else expr
            (position, *_), is_absolute = cast.operands or (cast,), False
            if isinstance(position, Apply) and position.function == "abs" and not slopes:
                (position,), is_absolute = position.operands, True
            if _function(cast) != "cast" or not isinstance(position, IndexValue):
                return None
            (index,) = position.indices
            scale = next((n for atom, n in index.terms if isinstance(atom, Variable) and atom.name == OTHER), 0)
            rest = index - variable(OTHER, problem.space.others) * scale
            is_plain = isinstance(scale, int) and scale and not any(v.name == OTHER or v.source for v in rest.variables)
            if not is_plain or max(map(magnitude, index.bounds)) >= _EXACT:
                return None
            first = variable("at.base", problem.space.others // self.width) * (self.width * scale)
            base = self.module.index_value(self._place(rest) + first, dtypes.int32) + ".to(fx.Float32)"
            if slopes:
                slope = self.known[slopes[0]].text
                return f"fx.fma(at.distances({scale}), {slope}, {slope} * {base})"
            return f"{'abs' * is_absolute}(at.distances({scale}) + {base})"

        def spell(self, expr: Expr, access: str = "load") -> Printed:
            name = _function(expr)
            if self.module.target.vendor == "nvidia" and (text := self._of_positions(expr)):
                return Printed(text, self.width > 1)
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
