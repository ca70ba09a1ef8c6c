from pathlib import Path

import flydsl
from tests.docs.rmsnorm import add_rmsnorm, check, residual, weight, x

program = add_rmsnorm.compile(x, residual, weight)
# block: Path("ejected.py")
check(y, h)

# block: program.save
check(*program(x, residual, weight))
