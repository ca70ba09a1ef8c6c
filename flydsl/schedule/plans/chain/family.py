"""The family's entry in the registry of plans."""

from flydsl.schedule.language.pins import pin_contraction
from flydsl.schedule.plans.chain.planning import chain_cost, plan_chain
from flydsl.schedule.plans.chain.program import chain_program
from flydsl.schedule.plans.chain.reasons import chain_reasons
from flydsl.schedule.plans.dot.pins import pin_dot
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.families import Family

FAMILY = Family(
    records=(MmaTile,),
    needs="a matrix product",
    constrain=pin_contraction(pin_dot),
    complete=plan_chain,
    cost=chain_cost,
    explain=chain_reasons,
    program=chain_program,
)
