"""FLIR, and the arithmetic and GPU helpers that its programs import beside it."""

from flydsl.dialects.ext import flir
from flydsl.expr import arith, gpu

__all__ = ["arith", "flir", "gpu"]
