"""The logger."""

from flydsl.compat.utils import log

__all__ = ["log"]
