"""Elementwise math on scalars and vectors."""

from flydsl.dsl.math import *  # noqa: F403
from flydsl.dsl.math import __all__ as __all__
