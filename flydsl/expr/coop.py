"""Reductions and scans across a wave or a block. They load on first use, because they are written with `fx`."""

from flydsl.compat.lazy import names_from

__getattr__ = names_from(__name__, "flydsl.compat.coop")
