import torch

from examples.add_rmsnorm import two_rows_a_block
from tests.docs.rmsnorm import add_rmsnorm, check, residual, weight, x

model = torch.nn.ReLU()
# block: program = add_rmsnorm.tune
check(*program(x, residual, weight))
