"""The family's entry in the registry of plans."""

from flydsl.schedule.plans.families import Family
from flydsl.schedule.plans.records import SWEEPING, Generic
from flydsl.schedule.plans.rows.cost import rows_cost
from flydsl.schedule.plans.rows.pins import pin_rows
from flydsl.schedule.plans.rows.planning import check_rows, plan_rows
from flydsl.schedule.plans.rows.program import rows_program
from flydsl.schedule.plans.rows.reasons import rows_reasons

FAMILY = Family(
    records=(Generic, *SWEEPING),
    needs="a reduction",
    constrain=pin_rows,
    complete=plan_rows,
    cost=rows_cost,
    explain=rows_reasons,
    check=check_rows,
    program=rows_program,
)
