"""Plans for regions that hold dots."""

from flydsl.schedule.plans.dot.pins import pin_dot
from flydsl.schedule.plans.dot.planning import dot_cost, plan_dot
from flydsl.schedule.plans.dot.records import BlockTile, MmaTile

__all__ = ["BlockTile", "MmaTile", "dot_cost", "pin_dot", "plan_dot"]
