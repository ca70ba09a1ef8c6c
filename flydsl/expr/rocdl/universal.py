"""Another path to the names of `fx.rocdl`."""

from flydsl.compat.lazy import names_from

__getattr__ = names_from(__name__, "flydsl.expr.rocdl")
