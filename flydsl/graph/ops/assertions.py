"""Conditions on data that a program asserts while it runs."""

from __future__ import annotations

from flydsl import dtypes
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.promotion import astype
from flydsl.graph.tracing.tensor import Tensor


def require(condition: Tensor, x: Tensor, message: str) -> Tensor:
    """`x`. Reading it, or its gradient, where `condition` is false is an error, as a bad index is.

    It is one: a table of one element is read at 0 where the condition holds, and at 1 elsewhere.
    """
    mark = x.graph.mark()
    table, index = x.graph.constant(True, (1,), dtypes.bool_), astype(~condition, dtypes.int32)
    passed = x.graph.emit("gather", (table, index), index.shape, dtypes.bool_, message=message)
    checked = where(passed, x, False)
    x.graph.set_prefix(mark, "check_")
    return checked
