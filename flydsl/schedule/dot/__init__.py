"""Plans for regions that hold dots."""

from flydsl.schedule.dot.pins import pin_dot
from flydsl.schedule.dot.planning import dot_cost, plan_dot
from flydsl.schedule.dot.plans import BlockTile, MmaTile

__all__ = ["BlockTile", "MmaTile", "dot_cost", "pin_dot", "plan_dot"]
