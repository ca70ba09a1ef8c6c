"""The family's entry in the registry of plans."""

from flydsl.schedule.language.pins import pin_contraction
from flydsl.schedule.plans.dot.pins import pin_dot
from flydsl.schedule.plans.dot.planning import dot_cost, plan_dot
from flydsl.schedule.plans.dot.program import dot_program
from flydsl.schedule.plans.dot.reasons import dot_reasons
from flydsl.schedule.plans.dot.records import BlockTile, MmaTile
from flydsl.schedule.plans.families import Family

FAMILY = Family(
    records=(BlockTile, MmaTile),
    needs="a matrix product",
    constrain=pin_contraction(pin_dot),
    complete=plan_dot,
    cost=dot_cost,
    explain=dot_reasons,
    program=dot_program,
)
