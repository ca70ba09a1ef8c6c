"""Source locations."""

from flydsl.compat.rewriter import dsl_loc_tracing

__all__ = ["dsl_loc_tracing"]
