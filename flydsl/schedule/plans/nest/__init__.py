"""The plan for pipelines: stencils, filters, pooling and short reductions, as loop nests over tiles on the chip."""

from flydsl.schedule.plans.nest.pins import pin_nest
from flydsl.schedule.plans.nest.planning import nest_cost, plan_nest

__all__ = ["nest_cost", "pin_nest", "plan_nest"]
