"""Counter-based random numbers."""

from flydsl.dsl.random import rand, rand4x, randint, randint4x, randn, randn4x

__all__ = ["rand", "rand4x", "randint", "randint4x", "randn", "randn4x"]
