"""How many registers a thread's statements keep in use at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.schedule.ir.recurrence import MultiplyAdd, RoundPair
from flydsl.schedule.ir.scalar import Constant, Expr, IndexValue, Part
from flydsl.schedule.ir.tiles import Fetch, Loop, Statement, Write


def _bytes(expr: Expr) -> int:
    """A vector counts in its parts."""
    is_free = (
        isinstance(expr, Constant | IndexValue | Write | Fetch | MultiplyAdd | RoundPair | Loop)
        or expr.dtype == dtypes.bool_
    )
    return 0 if is_free else expr.dtype.itemsize


def most_registers(body: Sequence[Statement]) -> int:
    flat: list[Expr] = []
    held = 0  # by loads for the next step
    for statement in body:
        if isinstance(statement, Loop) and statement.body and not statement.operands:
            ahead = [e for e in statement.following if isinstance(e, Fetch)]
            held = sum(max(e.width * e.dtype.itemsize, 4) for e in ahead)
            state = statement.carried[: len(statement.carried) - len(ahead)]
            inner = [e for e in statement.body if isinstance(e, Expr)]
            outer = set(flat).intersection(operand for e in inner for operand in e.inputs)
            end = Expr(dtype=dtypes.bool_, operands=(*statement.following, *outer))  # what lasts through a step
            flat += [*state, *inner, end]
        elif isinstance(statement, Expr):
            flat.append(statement)
    born = {expr: k for k, expr in enumerate(flat)}
    changes = [0] * (len(flat) + 1)
    for expr, last in {operand: k for k, e in enumerate(flat) for operand in e.inputs if operand in born}.items():
        source = expr.operands[0] if isinstance(expr, Part) else expr
        if source in born:
            changes[born[source]] += _bytes(expr)
            changes[last] -= _bytes(expr)
    return (max(itertools.accumulate(changes)) + held) // 4
