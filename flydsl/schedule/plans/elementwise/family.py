"""The family's entry in the registry of plans."""

from flydsl.schedule.plans.elementwise.pins import pin_elementwise
from flydsl.schedule.plans.elementwise.planning import elementwise_cost, plan_elementwise
from flydsl.schedule.plans.elementwise.program import elementwise_program
from flydsl.schedule.plans.elementwise.reasons import elementwise_reasons
from flydsl.schedule.plans.families import Family
from flydsl.schedule.plans.records import ElementwiseRank2, ElementwiseVector, Generic

FAMILY = Family(
    records=(Generic, ElementwiseVector, ElementwiseRank2),
    needs="only elementwise work",
    constrain=pin_elementwise,
    complete=plan_elementwise,
    cost=elementwise_cost,
    explain=elementwise_reasons,
    program=elementwise_program,
)
