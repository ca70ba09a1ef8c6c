"""Control flow, checks and printing."""

from flydsl.dsl.control import branch
from flydsl.dsl.gpu import check, device_assert
from flydsl.dsl.loops import loop
from flydsl.dsl.printing import printf
from flydsl.dsl.rewrite.statements import const_expr, range_constexpr
from flydsl.dsl.while_loop import loop_while

__all__ = ["branch", "check", "const_expr", "device_assert", "loop", "loop_while", "printf", "range_constexpr"]
