from tests.docs.rmsnorm import add_rmsnorm, check, residual, weight, x

# block: def two_rows_a_block
check(*program(x, residual, weight))
plan = program.kernels[0].plan

# block: import flydsl.schedule
assert program.kernels[0].plan == plan

# block: from flydsl.schedule import RowPipeline
quoted = add_rmsnorm.compile(x, residual, weight, schedule=schedule).kernels[0].plan
assert (quoted.threads, quoted.rows, quoted.warps) == (plan.threads, plan.rows, plan.warps)
