"""The family's entry in the registry of plans."""

from flydsl.schedule.plans.families import Family
from flydsl.schedule.plans.nest.pins import pin_nest
from flydsl.schedule.plans.nest.planning import nest_cost, plan_nest
from flydsl.schedule.plans.nest.program import nest_program
from flydsl.schedule.plans.nest.reasons import nest_reasons
from flydsl.schedule.plans.nest.records import LoopNest

FAMILY = Family(
    records=(LoopNest,),
    needs="windows or short reductions alone",
    constrain=pin_nest,
    complete=plan_nest,
    cost=nest_cost,
    explain=nest_reasons,
    program=nest_program,
)
