"""The family's entry in the registry of plans."""

from dataclasses import replace

from flydsl.schedule.plans.dot import family as dot
from flydsl.schedule.plans.grouped.planning import grouped_cost, plan_grouped

FAMILY = replace(dot.FAMILY, needs="a grouped product", complete=plan_grouped, cost=grouped_cost)
