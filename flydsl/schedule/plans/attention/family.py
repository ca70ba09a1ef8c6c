"""The family's entry in the registry of plans."""

from flydsl.schedule.language.pins import pin_contraction
from flydsl.schedule.plans.attention.pins import pin_attention
from flydsl.schedule.plans.attention.planning import attention_cost, plan_attention
from flydsl.schedule.plans.attention.program import attention_program
from flydsl.schedule.plans.attention.reasons import attention_reasons
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.families import Family

FAMILY = Family(
    records=(FlashAttention,),
    needs="attention",
    constrain=pin_contraction(pin_attention),
    complete=plan_attention,
    cost=attention_cost,
    explain=attention_reasons,
    program=attention_program,
)
