"""Run-time control flow for helpers, as ROCm/FlyDSL spells it."""

from flydsl.compat.rewriter import ASTRewriter, ReplaceIfWithDispatch

__all__ = ["ASTRewriter", "ReplaceIfWithDispatch"]
