"""Prints the kernels of attention."""

from flydsl.lower.attention.engines import expand

__all__ = ["expand"]
