"""Another path to the names of `fx.arith`."""

from flydsl.compat.lazy import names_from

__getattr__ = names_from(__name__, "flydsl.compat.raw.arith", "flydsl.expr.arith", "flydsl._mlir.dialects.arith")
