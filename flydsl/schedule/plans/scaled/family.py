"""The family's entry in the registry of plans."""

from dataclasses import replace

from flydsl.schedule.plans.dot import family as dot
from flydsl.schedule.plans.scaled.planning import plan_scaled, scaled_cost

FAMILY = replace(dot.FAMILY, needs="a block-scaled product", complete=plan_scaled, cost=scaled_cost)
