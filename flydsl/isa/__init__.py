"""The closed table of hardware instructions. `table` says how to define one, `meaning` how to simulate it."""

from flydsl.isa.table import emit, has

__all__ = ["emit", "has"]
