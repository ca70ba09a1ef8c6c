"""Pictures of layouts as Typst source."""

from flydsl.compat.typst import print_typst
from flydsl.expr.utils import arith

__all__ = ["arith", "print_typst"]
