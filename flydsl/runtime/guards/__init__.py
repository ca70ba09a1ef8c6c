"""Proves that nothing has changed which a trace read as a constant, or says that it cannot."""

from flydsl.runtime.guards.hint import Hint
from flydsl.runtime.guards.walk import Guards

__all__ = ["Guards", "Hint"]
